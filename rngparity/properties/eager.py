"""Streams and the final generator states equal eager's.

An executor with numbers of its own is excused for torch's default generators, and for no other.
"""

from rngparity.explaining.accounts import account_for, exposure_of
from rngparity.explaining.causes import Side, explain_generators
from rngparity.explaining.schedules import schedulable
from rngparity.numerics.yardstick import Verdict, yardstick
from rngparity.properties import pinned_eager
from rngparity.properties.contrast import contrast, judge
from rngparity.properties.tally import Tally
from rngparity.running.trial import Trial
from rngparity.running.variants import Variant

HEADLINE = "the random numbers are not eager's"


def check(trial: Trial, tally: Tally) -> None:
    reference = trial.reference
    if trial.executor.traits.family == "eager":
        tally.skips("it is the reference")
        return
    if trial.executor.traits.pinned == "philox":
        pinned_eager.check(trial, tally)
        return
    if not trial.held_to_eager and all(draw.is_torchs for draw in reference.recording(reference.base).draws):
        tally.skips("it has numbers of its own; require_eager=True holds it to eager's")
        return
    for grad in trial.modes:
        for call in range(len(reference.subject.inputs)):
            with tally.attempt():
                eager, own = (
                    Side("eager", Variant(grad), eager=True),
                    Side(trial.executor.name, Variant(grad)),
                )
                if _compare_values(trial, tally, eager, own, call):
                    _compare_generators(trial, tally, eager, own, call)


def _compare_values(trial: Trial, tally: Tally, eager: Side, own: Side, call: int) -> bool:
    recording = trial.reference.recording(own.variant.grad, call)
    excused = set() if trial.held_to_eager else set(schedulable(recording))
    names = [name for name in recording.random_values if excused.isdisjoint(recording.sources[name])]
    found = contrast(trial, eager, own, call, names)
    if names:
        judge(trial, tally, found, f"{HEADLINE} ({own.variant})")
    if found.differs or names == recording.random_values:
        return not found.differs

    # The other values mix both kinds of draw. Given the executor's own streams, eager must give them too.
    if account_for(trial, own.variant, call) is not None:
        return True
    exposed = exposure_of(trial, own.variant, call)
    for seed in trial.reference.seeds:
        if exposed and exposed.is_faithful(seed) and exposed.replayed(seed)[0] is Verdict.DIFFERENT:
            details = ["given the executor's own streams for torch's draws, eager still gives other outputs"]
            tally.fails(
                f"{HEADLINE} ({own.variant})",
                explain_generators(trial, eager, own, seed, call),
                details,
                seed,
            )
            return False
    tally.doubts("the outputs also depend on torch's draws, whose streams could not be established")
    return True


def _compare_generators(trial: Trial, tally: Tally, eager: Side, own: Side, call: int) -> None:
    for seed in trial.reference.seeds:
        expected, observed = eager.run(trial, seed, call), own.run(trial, seed, call)
        names = observed.ends_unlike(expected)
        names = [name for name in names if trial.held_to_eager or not name.startswith(("torch", "cuda"))]
        if not names:
            tally.holds()
        elif yardstick(trial.reference, own.variant.grad, call).rounding_moves_generators(seed):
            tally.holds(
                "a generator ends elsewhere, as it does in eager when a draw's parameters round otherwise"
            )
        else:
            details = [f"the {name} generator does not end where eager leaves it" for name in names]
            explanation = explain_generators(trial, eager, own, seed, call)
            tally.fails(
                f"the draws that follow the call are not eager's ({own.variant})", explanation, details, seed
            )
            return
