"""Streams and the final generator states equal eager's.

An executor with numbers of its own is excused for torch's default generators, and for no other.
"""

from rngparity.backends.executor import Executor
from rngparity.compare.streams import Verdict, stream_comparator
from rngparity.core.draws import is_torchs_default
from rngparity.core.verdicts import Cause
from rngparity.diagnosis.causes import LabelledVariant, explain_generators
from rngparity.diagnosis.schedules import schedulable
from rngparity.diagnosis.stream_recovery import exposed_streams, recover_streams
from rngparity.judging.contrasts import contrast, judge
from rngparity.judging.property import NO_RANDOM_OUTPUT, Property, needs_compiler, needs_draws
from rngparity.judging.result import PropertyResult, Topic
from rngparity.report.findings import Explanation
from rngparity.running.trial import Trial
from rngparity.running.variants import Variant

HEADLINE = "the random numbers are not eager's"


def check(trial: Trial, result: PropertyResult) -> None:
    reference = trial.reference
    if trial.executor.standard is not None:
        _check_against_standard(trial, result, trial.executor.standard)
        return
    if not trial.held_to_eager and all(draw.is_torchs for draw in reference.recording(reference.base).draws):
        result.skips("it has numbers of its own; require_eager=True holds it to eager's")
        return
    for grad in trial.modes:
        for call in range(len(reference.subject.inputs)):
            with result.attempt():
                eager, own = (
                    LabelledVariant("eager", Variant(grad), eager=True),
                    LabelledVariant(trial.executor.name, Variant(grad)),
                )
                if _compare_values(trial, result, eager, own, call):
                    _compare_generators(trial, result, eager, own, call)


def _compare_values(
    trial: Trial, result: PropertyResult, eager: LabelledVariant, own: LabelledVariant, call: int
) -> bool:
    recording = trial.reference.recording(own.variant.grad, call)
    excused = set() if trial.held_to_eager else set(schedulable(recording))
    names = [name for name in recording.random_values if excused.isdisjoint(recording.sources[name])]
    found = contrast(trial, eager, own, call, names)
    if names:
        judge(trial, result, found, f"{HEADLINE} ({own.variant})")
    if found.differs or names == recording.random_values:
        return not found.differs

    # The other values mix both kinds of draw. Given the executor's own streams, eager must give them too.
    if recover_streams(trial, own.variant, call) is not None:
        return True
    exposed = exposed_streams(trial, own.variant, call)
    for seed in trial.reference.seeds:
        if exposed and exposed.is_faithful(seed) and exposed.replayed(seed)[0] is Verdict.DIFFERENT:
            details = ["given the executor's own streams for torch's draws, eager still gives other outputs"]
            result.fails(
                f"{HEADLINE} ({own.variant})",
                explain_generators(trial, eager, own, seed, call),
                details,
                seed,
            )
            return False
    result.doubts("the outputs also depend on torch's draws, whose streams could not be established")
    return True


def _compare_generators(
    trial: Trial, result: PropertyResult, eager: LabelledVariant, own: LabelledVariant, call: int
) -> None:
    for seed in trial.reference.seeds:
        expected, observed = eager.run(trial, seed, call), own.run(trial, seed, call)
        names = observed.ends_unlike(expected)
        names = [name for name in names if trial.held_to_eager or not is_torchs_default(name)]
        if not names:
            result.holds()
        elif stream_comparator(trial.reference, own.variant.grad, call).rounding_moves_generators(seed):
            result.holds(
                "a generator ends elsewhere, as it does in eager when a draw's parameters round otherwise"
            )
        else:
            details = [f"the {name} generator does not end where eager leaves it" for name in names]
            explanation = explain_generators(trial, eager, own, seed, call)
            result.fails(
                f"the draws that follow the call are not eager's ({own.variant})", explanation, details, seed
            )
            return


def _check_against_standard(trial: Trial, result: PropertyResult, standard: Executor) -> None:
    """For an executor whose numbers are to be another's than plain eager's, as a Philox pin's are."""
    expected = Trial(trial.reference, standard)
    for grad in trial.modes:
        for call in range(len(trial.reference.subject.inputs)):
            with result.attempt():
                _compare_with_standard(trial, expected, result, Variant(grad), call)


def _compare_with_standard(
    trial: Trial, standard: Trial, result: PropertyResult, variant: Variant, call: int
) -> None:
    reference = trial.reference
    recording, comparator = (
        reference.recording(variant.grad, call),
        stream_comparator(reference, variant.grad, call),
    )
    headline = f"the random numbers are not those of pinned eager ({variant})"
    explanation = Explanation(Cause.UNKNOWN, tuple(recording.draws))
    for seed in reference.seeds:
        expected, observed = standard.run(variant, seed, call), trial.run(variant, seed, call)
        comparison = comparator.compare(expected.values, observed.values, seed, recording.random_values)
        diverged = observed.ends_unlike(expected)
        if comparison.verdict is Verdict.DIFFERENT or diverged:
            ends = [f"the {name} generator does not end where pinned eager leaves it" for name in diverged]
            result.fails(headline, explanation, [*comparison.details, *ends], seed)
            return
        if comparison.verdict is Verdict.UNDECIDED:
            result.doubts(f"{comparison.details[0]}; rounding could do that, and so could another stream")
            return
    if not recording.random_values:
        result.skips(NO_RANDOM_OUTPUT)
    else:
        result.holds("held to eager pinned to the same Philox streams")


PROPERTY = Property("eager", check, Topic.EAGERS_STREAMS, needs=(needs_draws, needs_compiler))
