"""Contrasts: two variants that must have the same streams, compared over enough seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rngparity.compare.streams import StreamComparison, Verdict, stream_comparator
from rngparity.core.draws import Exposure
from rngparity.core.evidence import Cuts
from rngparity.diagnosis.causes import LabelledVariant, explain
from rngparity.diagnosis.schedules import schedulable
from rngparity.judging.property import NO_RANDOM_OUTPUT
from rngparity.judging.result import PropertyResult
from rngparity.running.trial import Crash, Trial
from rngparity.running.variants import Grad, Variant


@dataclass(frozen=True)
class Contrast:
    first: LabelledVariant
    second: LabelledVariant
    call: int
    names: Sequence[str]
    comparison: StreamComparison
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
    trial: Trial,
    first: LabelledVariant,
    second: LabelledVariant,
    call: int = 0,
    names: Sequence[str] | None = None,
) -> Contrast:
    """Compare the random values that both return, or those of them in `names`."""
    reference = trial.reference
    wanted = _comparable(trial, first, second, call) if names is None else names
    comparator = stream_comparator(reference, second.variant.grad, call)
    worst = Contrast(first, second, call, wanted, StreamComparison(), reference.seed)
    for seed in reference.seeds:
        a, b = first.run(trial, seed, call).values, second.run(trial, seed, call).values
        comparison = comparator.compare(a, b, seed, wanted)
        if comparison.verdict > worst.comparison.verdict:
            worst = Contrast(first, second, call, wanted, comparison, seed)
        if worst.differs:
            break
    return worst


def _comparable(trial: Trial, first: LabelledVariant, second: LabelledVariant, call: int) -> list[str]:
    reference, (a, b) = trial.reference, (first.variant, second.variant)
    names = reference.recording(b.grad, call).random_values
    for chosen in filter(None, (a.outputs, b.outputs)):
        names = [name for name in names if name in chosen or name not in reference.paths]
    if a.grad is b.grad:
        return names
    # A program may ask for the grad mode, and do something else. That is not the executor's doing.
    comparator = stream_comparator(reference, b.grad, call)
    for seed in reference.seeds:
        one, other = reference.run(a.grad, seed, call).values, reference.run(b.grad, seed, call).values
        names = [
            n for n in names if comparator.compare(one, other, seed, [n], quick=True).verdict is Verdict.SAME
        ]
    return names


def judge(trial: Trial, result: PropertyResult, found: Contrast, headline: str) -> None:
    """Enter a contrast in the result, with its causes if it is a finding."""
    if found.differs:
        key = (explain, found.first, found.second, found.seed, found.call)
        details = list(found.comparison.details)
        if found.call:
            details.append(f"with the inputs of call {found.call}")
        explanations = trial.memo(key, lambda: explain(trial, *key[1:]))
        for explanation in explanations:
            fault = explanation if len(explanations) > 1 else None
            result.fails(headline, explanation, details, found.seed, found.segments(trial), key=fault)
    elif found.comparison.verdict is Verdict.UNDECIDED:
        result.doubts(
            f"{found.second.label}: {found.comparison.details[0]}; "
            "rounding could do that, and so could another stream"
        )
    elif not found.names:
        result.skips(NO_RANDOM_OUTPUT)
    elif not _shows_draws(trial, found):
        result.doubts("other numbers for the draws do not change the outputs, so a fault could not show")
    else:
        result.holds(None if found.comparison.exact else "the outputs differ, by rounding only")


def _shows_draws(trial: Trial, found: Contrast) -> bool:
    grad = found.second.variant.grad
    recording = trial.reference.recording(grad, found.call)
    if recording.reseeded and len(recording.draws) > len(recording.kernels):
        return True  # no other numbers can be tried on a Python draw that the program seeds itself
    return any(map(stream_comparator(trial.reference, grad, found.call).responds, found.names))


MAX_SELECTIONS = 6


def output_contrasts(trial: Trial, result: PropertyResult) -> Iterator[Contrast]:
    for selection in output_selections(trial):
        with result.attempt():
            other = LabelledVariant(
                f"returning {', '.join(selection)}", replace(trial.baseline, outputs=selection)
            )
            yield contrast(trial, LabelledVariant("as written", trial.baseline), other)
    for variant in exposed_variants(trial):
        with result.attempt():
            base = LabelledVariant("as written", Variant(variant.grad))
            base.run(trial, trial.reference.seed)
            try:
                found = _with_extras(trial, base, variant)
            except Crash as crash:  # of a program that the user did not write
                result.doubts(f"could not be run {crash}")
                continue
            if found is not None:
                yield found
            elif variant.exposure and variant.exposure.draws == "live":
                result.skips("no draw can be returned as an extra output under this executor")


def _with_extras(trial: Trial, base: LabelledVariant, variant: Variant) -> Contrast | None:
    def compare(other: Variant) -> Contrast:
        return contrast(trial, base, LabelledVariant(", ".join(other.changes()), other))

    evidence = trial.run(variant, trial.reference.seed).evidence
    if not evidence.extras:
        return None
    found = compare(variant)
    # Spelling out a composite may itself change its numbers. Only returning more is this property's matter.
    if found.differs and variant.exposure and any(site.decomposed for site, _ in evidence.observed_draws):
        return compare(replace(variant, exposure=replace(variant.exposure, decomposed=False)))
    return found


def output_selections(trial: Trial) -> list[tuple[str, ...]]:
    """Another order, then the subsets that leave different draws unused."""
    recording, names = trial.reference.recording(trial.baseline.grad), tuple(trial.reference.paths)
    random = [name for name in names if name in recording.random_values]
    if len(names) < 2 or not random:
        return []
    candidates = [
        (random[-1],),
        (random[0],),
        *((name,) for name in random[1:-1][: 4 * MAX_SELECTIONS]),
        names[1:],
        names[1::2],
        names[:-1],
    ]
    useful = [s for s in dict.fromkeys(candidates) if not set(s).isdisjoint(random)]
    by_live_draws = {recording.live(selection): selection for selection in reversed(useful)}
    useful.sort(key=lambda selection: selection not in by_live_draws.values())
    return [names[::-1], *useful][:MAX_SELECTIONS]


def exposed_variants(trial: Trial) -> list[Variant]:
    recording = trial.reference.recording(trial.baseline.grad)
    draws = set(schedulable(recording))
    if not draws:
        return []
    base, live = trial.baseline.grad, Exposure("live", decomposed=True)
    has_grad = Grad.ON in trial.modes[1:] and trial.reference.subject.differentiable(0)
    modes = [base, Grad.ON] if has_grad else [base]
    variants = [Variant(grad, exposure=live) for grad in modes]
    variants.append(Variant(base, exposure=Exposure("none", intermediates=True)))
    if not draws <= recording.live():
        variants.append(Variant(base, exposure=Exposure("all", decomposed=True)))
    if trial.executor.record_segments and len(draws) > 1:  # where one more output can reorder a kernel
        variants += [Variant(grad, exposure=Exposure("last")) for grad in modes]
    return variants


def grad_mode_pairs(trial: Trial) -> list[tuple[LabelledVariant, LabelledVariant]]:
    if not trial.reference.subject.differentiable(0):
        return []
    base = LabelledVariant(trial.baseline.grad.value, trial.baseline)
    return [(base, LabelledVariant(grad.value, Variant(grad))) for grad in trial.modes[1:]]
