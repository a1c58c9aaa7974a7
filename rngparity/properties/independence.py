"""Distinct draws get distinct, uncorrelated streams, in every grad mode."""

from functools import partial

from rngparity.compare.dependence import agreement, eager_streams, is_the_programs_own
from rngparity.core.verdicts import Cause
from rngparity.diagnosis.schedules import schedulable
from rngparity.diagnosis.stream_recovery import UNESTABLISHED, StreamHypothesis, recover_streams
from rngparity.judging.property import Property, needs_draws
from rngparity.judging.result import PropertyResult, Topic
from rngparity.report.findings import Explanation, ReceivedStream
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant


def needs_two_draws(trial: Trial) -> str | None:
    recording = trial.reference.recording(trial.baseline.grad)
    live = recording.live().intersection(schedulable(recording))
    return None if len(live) >= 2 else "fewer than two of torch's draws reach an output"


def check(trial: Trial, result: PropertyResult) -> None:
    for grad in trial.modes:
        with result.attempt():
            hypothesis = _recovered(trial, grad)
            if hypothesis is None:
                result.doubts(f"{grad.value}: {UNESTABLISHED}")
            elif hypothesis.exposed is not None:
                _test_statistically(trial, result, hypothesis)
            elif hypothesis.schedule is None or not hypothesis.schedule.merged:
                result.holds()  # each draw has a stretch of the generator to itself
            else:
                for copy, original in hypothesis.schedule.merged:
                    _report(result, hypothesis, Cause.MERGED, original, copy, "got the same numbers")


def _recovered(trial: Trial, grad: Grad) -> StreamHypothesis | None:
    if grad is Grad.NO_GRAD and grad is not trial.baseline.grad:
        # Usually the same program as the baseline's, whose exposure is compiled already.
        base = recover_streams(trial, trial.baseline)
        if base and base.exposed:
            borrowed = StreamHypothesis(trial, Variant(grad), exposed=base.exposed)
            if borrowed.holds():
                return borrowed
    return recover_streams(trial, Variant(grad))


def _test_statistically(trial: Trial, result: PropertyResult, hypothesis: StreamHypothesis) -> None:
    reference, grad = trial.reference, hypothesis.variant.grad
    own = agreement(reference, hypothesis.streams)
    if own is None:
        result.doubts(f"{grad.value}: {UNESTABLISHED}")
        return
    pairs, unsure = own.dependent_pairs(), [draw for draw in own.keys if not own.is_telling(draw)]
    eagers = agreement(reference, partial(eager_streams, reference, grad)) if pairs or unsure else None
    for a, b in pairs:
        if not is_the_programs_own(own, eagers, a, b):
            merged = own.share(a, b) > 0.99
            what = "got the same numbers" if merged else f"are correlated (agreement {own.share(a, b):+.2f})"
            _report(result, hypothesis, Cause.MERGED if merged else Cause.UNKNOWN, a, b, what)
    for draw in unsure:
        if eagers is not None and eagers.changes(draw) and not hypothesis.recording(reference.seed).reseeded:
            result.doubts(f"draw {draw} changed too seldom between seeds for a test")
    result.holds()


def _report(
    result: PropertyResult, hypothesis: StreamHypothesis, cause: Cause, a: int, b: int, what: str
) -> None:
    draws = hypothesis.recording(hypothesis.trial.reference.seed).draws
    headline = f"two draws are not independent ({hypothesis.variant})"
    first = ReceivedStream.numbered(str(hypothesis.variant), a)
    second = (
        first
        if cause is Cause.MERGED
        else ReceivedStream.numbered(str(hypothesis.variant), b, f", related to {a}")
    )
    fates = ((first,), (second,))
    explanation = Explanation(cause, (draws[a], draws[b]), fates)
    key = explanation if hypothesis.trial.every_cause else None
    result.fails(headline, explanation, [f"draws {a} and {b} {what}"], key=key)


PROPERTY = Property("independence", check, Topic.STREAMS, needs=(needs_draws, needs_two_draws))
