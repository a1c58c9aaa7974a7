"""Comparing two sides that must have the same streams, over enough seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

from rngparity.explaining.causes import Side, explain
from rngparity.numerics.yardstick import Comparison, Verdict, yardstick
from rngparity.properties.tally import Tally
from rngparity.running.evidence import Cuts
from rngparity.running.trial import Trial

NO_RANDOM_OUTPUT = "no draw reaches an output"


@dataclass(frozen=True)
class Contrast:
    first: Side
    second: Side
    call: int
    names: Sequence[str]
    comparison: Comparison
    seed: int

    @property
    def differs(self) -> bool:
        return self.comparison.verdict is Verdict.DIFFERENT

    def segments(self, trial: Trial) -> dict[str, Cuts]:
        cuts = {
            str(s.variant): s.run(trial, self.seed, self.call).evidence.cuts
            for s in (self.first, self.second)
        }
        return {variant: fusions for variant, fusions in cuts.items() if fusions}


def contrast(
    trial: Trial, first: Side, second: Side, call: int = 0, names: Sequence[str] | None = None
) -> Contrast:
    """Compare the random values that both return, or those of them in `names`."""
    reference = trial.reference
    wanted = _comparable(trial, first, second, call) if names is None else names
    stick = yardstick(reference, second.variant.grad, call)
    worst = Contrast(first, second, call, wanted, Comparison(), reference.seed)
    for seed in reference.seeds:
        a, b = first.run(trial, seed, call).values, second.run(trial, seed, call).values
        comparison = stick.compare(a, b, seed, wanted)
        if comparison.verdict > worst.comparison.verdict:
            worst = Contrast(first, second, call, wanted, comparison, seed)
        if worst.differs:
            break
    return worst


def _comparable(trial: Trial, first: Side, second: Side, call: int) -> list[str]:
    reference, (a, b) = trial.reference, (first.variant, second.variant)
    names = reference.recording(b.grad, call).random_values
    for chosen in filter(None, (a.outputs, b.outputs)):
        names = [name for name in names if name in chosen or name not in reference.paths]
    if a.grad is b.grad:
        return names
    # A program may ask for the grad mode, and do something else. That is not the executor's doing.
    stick = yardstick(reference, b.grad, call)
    for seed in reference.seeds:
        one, other = reference.run(a.grad, seed, call).values, reference.run(b.grad, seed, call).values
        names = [n for n in names if stick.compare(one, other, seed, [n], quick=True).verdict is Verdict.SAME]
    return names


def judge(trial: Trial, tally: Tally, found: Contrast, headline: str) -> None:
    """Enter a contrast in the tally, with its explanation if it is a finding."""
    if found.differs:
        key = (explain, found.first, found.second, found.seed, found.call)
        explanation = trial.remember(key, lambda: explain(trial, *key[1:]))
        details = [*found.comparison.details, *[f"with the inputs of call {found.call}"] * (found.call > 0)]
        tally.fails(headline, explanation, details, found.seed, found.segments(trial))
    elif found.comparison.verdict is Verdict.UNDECIDED:
        tally.doubts(
            f"{found.second.label}: {found.comparison.details[0]}; "
            "rounding could do that, and so could another stream"
        )
    elif not found.names:
        tally.skips(NO_RANDOM_OUTPUT)
    elif not _shows_draws(trial, found):
        tally.doubts("other numbers for the draws do not change the outputs, so a fault could not show")
    else:
        tally.holds(None if found.comparison.exact else "the outputs differ, by rounding only")


def _shows_draws(trial: Trial, found: Contrast) -> bool:
    grad = found.second.variant.grad
    recording = trial.reference.recording(grad, found.call)
    if recording.reseeded and len(recording.draws) > len(recording.kernels):
        return True  # no other numbers can be tried on a Python draw that the program seeds itself
    return any(map(yardstick(trial.reference, grad, found.call).responds, found.names))
