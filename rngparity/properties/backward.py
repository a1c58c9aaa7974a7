"""The gradient is that of the forward pass that ran: backward redraws nothing.

Every gradient here is the unaltered program's. Three tests, each for what the one before cannot see:
1. The gradient must not depend on the generators' state at the time of the backward pass.
2. It must equal eager's, when eager replays the streams that forward is confirmed to have used.
3. Where those streams are unknown, it must match finite differences of the executor's own forward.

Where eager's own backward pass draws, `judging/drawing_backward.py` takes their place.
"""

import math
from functools import partial

from rngparity.compare.finite_differences import SlopeTest
from rngparity.compare.streams import StreamComparison, Verdict, stream_comparator
from rngparity.core.verdicts import Cause
from rngparity.diagnosis.stream_recovery import StreamHypothesis, exposed_streams, recover_streams
from rngparity.judging.drawing_backward import judge_drawing_backward, judge_redrawing_step
from rngparity.judging.eager_backward import (
    eager_backward,
    no_gradient,
    seeds_for_gradients,
    slope_limit,
)
from rngparity.judging.gradients import (
    NOT_FORWARDS,
    PLAIN,
    REDRAWS,
    WITH_GRAD,
    drawn_again,
    ignores_generators,
    recomputed_otherwise,
    rerun_with_other_numbers,
)
from rngparity.judging.property import Property, needs_autograd, needs_draws
from rngparity.judging.result import PropertyResult, Topic
from rngparity.report.findings import Explanation
from rngparity.running.subject import Conditions, Values
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad

_ANOTHER_GRADIENT = "eager, given the streams of that forward pass, has another gradient"


def needs_grad_mode(trial: Trial) -> str | None:
    return trial.reference.refusals.get(Grad.ON) or needs_autograd(trial)


def check(trial: Trial, result: PropertyResult) -> None:
    reference = trial.reference
    if absent := no_gradient(reference):
        with result.attempt():
            trial.run(WITH_GRAD, reference.seed)
            if reference.recording(Grad.ON).from_backward:
                _check_own_backward(trial, result)
                return
        if absent.is_ours:
            result.doubts(absent.reason)
        else:
            result.skips(absent.reason)
        return
    if doubt := eager_backward(reference).doubt:
        result.doubts(doubt)
    if eager_backward(reference).draws:
        judge_drawing_backward(trial, result)
    else:
        with result.attempt():
            seeds = seeds_for_gradients(reference)
            if not all(ignores_generators(trial, result, seed) for seed in seeds):
                return
            if not stream_comparator(reference, Grad.ON, gradients=True).responds_anywhere:
                result.holds("no gradient depends on a draw")
                return
            hypothesis = recover_streams(trial, WITH_GRAD)
            if hypothesis is None or not all(
                _matches_replay(trial, result, hypothesis, seed) for seed in seeds
            ):
                _test_slopes(trial, result)


def _check_own_backward(trial: Trial, result: PropertyResult) -> None:
    """A training step runs backward itself, so its gradients, or the update, are among its values."""
    reference = trial.reference
    if doubt := eager_backward(reference).doubt:
        result.doubts(doubt)
    if eager_backward(reference).redrawn:
        judge_redrawing_step(trial, result)
        return
    if recover_streams(trial, WITH_GRAD) is not None:
        result.holds()
        return
    exposed, comparator = exposed_streams(trial, WITH_GRAD), stream_comparator(reference, Grad.ON)
    for seed in reference.seeds:
        sources = exposed.sources(seed) if exposed and exposed.is_faithful(seed) else None
        if sources is None:
            break
        recording, own = reference.recording(Grad.ON, 0, seed), trial.run(WITH_GRAD, seed)
        expected = reference.replay(own.start, Conditions(Grad.ON), recording, sources)[0].values
        forward = [name for name in recording.random_values if name not in recording.from_backward]
        if comparator.compare(expected, own.values, seed, forward).verdict is not Verdict.SAME:
            break
        comparison = comparator.compare(expected, own.values, seed, recording.from_backward)
        if comparison.verdict is Verdict.DIFFERENT:
            draws = tuple(recording.draws[index] for index in sorted(recording.live(comparison.names)))
            result.fails(
                NOT_FORWARDS,
                Explanation(Cause.UNKNOWN, draws),
                [_ANOTHER_GRADIENT, *comparison.details],
                seed,
            )
            return
    result.doubts(
        "the function runs backward itself, and the streams of its forward could not be established"
    )


def _matches_replay(trial: Trial, result: PropertyResult, hypothesis: StreamHypothesis, seed: int) -> bool:
    """False if this test cannot decide."""
    reference, comparator = trial.reference, stream_comparator(trial.reference, Grad.ON, gradients=True)
    streams, sources = hypothesis.streams(seed), hypothesis.sources(seed)
    if streams is None or sources is None:
        return False
    own = trial.run_again(WITH_GRAD, seed, PLAIN)

    def replayed(fill: float) -> Values:
        return reference.replay(own.start, PLAIN, hypothesis.recording(seed), sources, fill)[0].gradients

    expected = replayed(1.0)
    if not own.gradients:
        result.fails(
            NOT_FORWARDS, Explanation(Cause.MISCOMPILED), ["no output requires grad, unlike eager's"], seed
        )
        return True
    comparison: StreamComparison = comparator.compare(expected, own.gradients, seed, expected)
    if comparison.verdict is not Verdict.SAME:  # a gradient that no draw affects is not about streams
        comparison = comparator.compare(expected, own.gradients, seed, filter(comparator.responds, expected))
    if comparison.verdict is Verdict.SAME:
        result.holds()
        return True
    # Where a dropout's input is zero, its output does not tell the mask, yet the gradient depends on it.
    untold = any(stream.isnan().any() for stream in streams.values())
    if comparison.verdict is Verdict.UNDECIDED or (
        untold
        and comparator.compare(expected, replayed(0.0), seed, comparison.names).verdict is not Verdict.SAME
    ):
        return False
    details = [_ANOTHER_GRADIENT, *comparison.details]
    if redrawn := rerun_with_other_numbers(trial, seed, streams):
        result.fails(REDRAWS, drawn_again(redrawn), details, seed)
        return True
    if explanation := recomputed_otherwise(hypothesis, seed, own.gradients):
        result.fails(REDRAWS, explanation, details, seed)
        return True
    recording = hypothesis.recording(seed)
    result.fails(
        NOT_FORWARDS,
        Explanation(Cause.UNKNOWN, tuple(recording.draws[i] for i in sorted(streams))),
        details,
        seed,
    )
    return True


def _test_slopes(trial: Trial, result: PropertyResult) -> None:
    reference = trial.reference
    eager = SlopeTest(reference.subject, reference.run_under)
    own = SlopeTest(reference.subject, partial(trial.run_again, WITH_GRAD))
    limit, floor, misses = slope_limit(reference), max(eager.misses(reference)), own.misses(reference)
    if floor <= limit and max(misses) <= limit:
        result.holds("judged by finite differences, as the streams could not be established in full")
    elif floor <= limit and max(2 * limit, 8 * floor) < min(misses) < math.inf:
        details = [f"finite differences miss it by {min(misses):.0%} of what new numbers for all draws would"]
        result.fails(NOT_FORWARDS, Explanation(Cause.UNKNOWN), details)
    elif not result.has_failed:
        result.doubts("the streams could not be established in full, and finite differences do not decide")


PROPERTY = Property("backward", check, Topic.RECOMPUTATION, needs=(needs_draws, needs_grad_mode))
