"""Successive calls get new numbers exactly where eager's do."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from rngparity.compare.dependence import agreement, eager_streams, is_the_programs_own
from rngparity.compare.distance import identical_in
from rngparity.compare.streams import Verdict, stream_comparator
from rngparity.core.draws import Draw
from rngparity.core.verdicts import Cause
from rngparity.diagnosis.schedules import schedulable
from rngparity.diagnosis.stream_recovery import UNESTABLISHED, StreamHypothesis, recover_streams
from rngparity.judging.flaws import enter_flaws, power_against_reuse, self_repeating
from rngparity.judging.property import Property, needs_draws, needs_random_output
from rngparity.judging.result import PropertyResult, Topic
from rngparity.report.findings import Explanation
from rngparity.running.subject import Run
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant
from rngparity.tracing.kernels import state_bytes

FEW_CALLS, MANY_CALLS = 8, 96
"""A few show a freeze after warming up. It takes many to tell a frozen coin from a run of heads."""
_REUSES = "a draw reuses numbers in successive calls"
_SIGMAS = 5.3  # a false alarm in about a million


def check(trial: Trial, result: PropertyResult) -> None:
    for grad in trial.modes:
        with result.attempt():
            if not _outputs_are_fresh(trial, result, Variant(grad)):
                continue
            if grad is not Grad.NO_GRAD:
                _check_each_draw(trial, result, Variant(grad))
            enter_flaws(trial, result, grad, _REUSES, lambda f: bool(f.calls_apart), power_against_reuse)


def _repeats(runs: Sequence[Run], name: str, back: int) -> list[bool]:
    """For each call after the first, whether it gave what one of so many calls before it gave."""
    values = [run.values for run in runs]
    return [
        any(identical_in(values[n], old, name) for old in values[:n][-back:]) for n in range(1, len(values))
    ]


def _outputs_are_fresh(trial: Trial, result: PropertyResult, variant: Variant) -> bool:
    reference, seed = trial.reference, trial.reference.seed
    recording, comparator = reference.recording(variant.grad), stream_comparator(reference, variant.grad)

    def both(count: int) -> tuple[list[Run], list[Run]]:
        return reference.in_a_row(variant.grad, seed, count), trial.in_a_row(variant, seed, count)

    eager, own = both(FEW_CALLS)
    # An output with few possible values always repeats within many calls, so the nearest are tried alone.
    for name, back in itertools.product(recording.random_values, (2, FEW_CALLS - 1)):
        involved = tuple(d for d in recording.draws if d.index in recording.sources[name] or not d.is_torchs)
        if _repeats(eager, name, back) == _repeats(own, name, back):
            continue
        if not any(name in run.values for run in own):
            result.doubts(f"{name} is missing, so its numbers cannot be judged")
            continue
        if all(_repeats(eager, name, back)) and recording.reseeded:
            comparison = comparator.compare(own[0].values, own[-1].values, seed, [name])
            if comparison.verdict is Verdict.DIFFERENT:
                headline = f"successive calls get new numbers where eager's repeat ({variant})"
                result.fails(headline, Explanation(Cause.REDRAWN, involved), comparison.details)
                return False
            continue
        expected, observed = (sum(_repeats(runs, name, back)) for runs in both(MANY_CALLS))
        if observed - expected > _SIGMAS * math.sqrt(max(1, min(observed + expected, MANY_CALLS / 2))):
            details = [
                f"{name} repeats in {observed} of {MANY_CALLS - 1} later calls, and in eager in {expected}"
            ]
            result.fails(
                f"successive calls repeat their numbers ({variant})",
                Explanation(Cause.FROZEN, involved),
                details,
            )
            return False
        if observed > expected + 2 and (expected == 0 or (observed == MANY_CALLS - 1 and back == 2)):
            result.doubts(
                f"{name} repeats in {observed} of {MANY_CALLS - 1} calls, which chance could explain"
            )
    if eager[1].moved("python") and not own[1].moved("python") and "python" not in recording.reseeded:
        draws = tuple(draw for draw in recording.draws if draw.generator == "python")
        details = ["Python's generator does not move in the second call"]
        result.fails(
            f"successive calls repeat their numbers ({variant})", Explanation(Cause.FROZEN, draws), details
        )
        return False
    result.holds()
    return True


def _check_each_draw(trial: Trial, result: PropertyResult, variant: Variant) -> None:
    """New outputs do not show that every draw behind them is new."""
    reference, seed = trial.reference, trial.reference.seed
    recording = reference.recording(variant.grad)
    if not recording.live().intersection(schedulable(recording)):
        return
    hypothesis = recover_streams(trial, variant)
    if hypothesis is None and len(recording.draws) == 1:
        return  # the outputs have shown it
    if hypothesis is None or hypothesis.streams(seed, 1) is None:
        result.doubts(f"{variant}: the outputs are new, but {UNESTABLISHED}")
    elif not _moves_on(hypothesis):
        _test_statistically(trial, result, hypothesis)


def _moves_on(hypothesis: StreamHypothesis) -> bool:
    """Whether the second call is known to start beyond all that the first took from the generator."""
    reference, seed = hypothesis.trial.reference, hypothesis.trial.reference.seed
    first, recording = hypothesis.observed(seed), hypothesis.recording(seed)
    if hypothesis.is_eagers and first.after == reference.run(hypothesis.variant.grad, seed).after:
        return True
    if hypothesis.schedule is None:
        return False
    with reference.subject.starting(first.start):
        _, used = hypothesis.schedule.draw(recording, first.evidence.graph_safe)
    with reference.subject.starting(hypothesis.observed(seed, 1).start):
        generators = [recording.kernels[index].kernel.generator for index, _ in hypothesis.schedule.slots]
        return used.isdisjoint(map(state_bytes, generators))


def _of_two_calls(
    streams: Callable[[int, int], Mapping[int, Tensor] | None],
) -> Callable[[int], dict[tuple[int, int], Tensor] | None]:
    def at(seed: int) -> dict[tuple[int, int], Tensor] | None:
        calls = [streams(seed, nth) for nth in (0, 1)]
        if calls[0] is None or calls[1] is None:
            return None
        return {
            (nth, draw): stream for nth, each in enumerate(calls) for draw, stream in (each or {}).items()
        }

    return at


def _test_statistically(trial: Trial, result: PropertyResult, hypothesis: StreamHypothesis) -> None:
    reference, grad = trial.reference, hypothesis.variant.grad
    own = agreement(reference, _of_two_calls(hypothesis.streams))
    if own is None:
        result.doubts(f"{grad.value}: the outputs are new, but {UNESTABLISHED}")
        return
    misleading = self_repeating(trial, grad)
    pairs = [(a, b) for a, b in own.dependent_pairs() if a[0] != b[0] and not {a[1], b[1]} & misleading]
    constant = [key for key in own.keys if not own.changes(key)]
    if not pairs and not constant:
        return
    eagers = agreement(reference, _of_two_calls(lambda seed, nth: eager_streams(reference, grad, seed, nth)))
    draws: list[Draw] = hypothesis.recording(reference.seed).draws
    stale = {
        b[1]: f"related to draw {a[1]} of the call before (agreement {own.share(a, b):+.2f})"
        for a, b in pairs
        if not is_the_programs_own(own, eagers, a, b)
    }
    stale |= {key[1]: "the same for every seed" for key in constant if eagers and eagers.is_telling(key)}
    if stale:
        fates = tuple((fate,) for fate in stale.values())
        explanation = Explanation(Cause.FROZEN, tuple(draws[index] for index in stale), fates)
        result.fails(f"{_REUSES} ({hypothesis.variant})", explanation)


PROPERTY = Property("fresh", check, Topic.STREAMS, needs=(needs_draws, needs_random_output))
