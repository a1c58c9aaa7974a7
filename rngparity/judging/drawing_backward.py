"""Judging a gradient where eager's own backward pass draws, or gives sparse tensors.

The standard is eager with the executor's forward streams, in which each rerun gets forward's numbers. Both
backward passes start from one seed, so that they add the same noise if they make it in the same way.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from rngparity.compare.metadata import Discrepancy
from rngparity.compare.streams import StreamComparison, Verdict, stream_comparator
from rngparity.core.draws import is_torchs_default
from rngparity.core.verdicts import Cause
from rngparity.diagnosis.schedules import same_stream
from rngparity.diagnosis.stream_recovery import (
    UNESTABLISHED,
    StreamHypothesis,
    has_eagers_outputs,
    recover_streams,
)
from rngparity.generators import fingerprints
from rngparity.judging.eager_backward import (
    eager_backward,
    miss_when_mended,
    replay_of,
    replayed,
    reseeded,
    slope_limit,
)
from rngparity.judging.gradients import (
    NOT_FORWARDS,
    REDRAWS,
    WITH_GRAD,
    DrawLog,
    drawn_again,
    logging_draws,
)
from rngparity.judging.result import PropertyResult
from rngparity.report.findings import Explanation
from rngparity.running.reference import Context
from rngparity.running.subject import Conditions, Values
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad

_IN_EAGER_TOO = "it does so in eager too: the fault is the program's, and not the executor's"
_ONLY_EAGER = "the gradient is right, but eager's is not: there backward draws new numbers for "
_WRONG = "the gradient is not eager's, apart from the noise that backward adds"
ROUNDS, LOPSIDED = 48, 44
"""A fair coin falls one way in 44 of 48 rounds less than twice in 10**9 times."""


def judge_drawing_backward(trial: Trial, result: PropertyResult) -> None:
    reference, eagers = trial.reference, eager_backward(trial.reference)
    hypothesis = recover_streams(trial, WITH_GRAD)
    in_python = any(draw.dtype is None for draw in eagers.redrawn)  # such a rerun cannot be mended
    if hypothesis is None or in_python:
        suspect: int | None = reference.seed
    else:
        differing = (s for s in reference.seeds if _compare(hypothesis, s).verdict is not Verdict.SAME)
        suspect = next(differing, None)
    if suspect is None:
        places = ", ".join(dict.fromkeys(draw.place for draw in eagers.redrawn))
        result.holds(_ONLY_EAGER + places if places else "backward adds noise, and it is the same as eager's")
    elif eagers.redrawn:
        _judge_rerun(trial, result, hypothesis, suspect)
    elif hypothesis is None:
        result.doubts("backward adds noise, and the streams of forward could not be established")
    else:
        _judge_noise(hypothesis, result, suspect)


def judge_redrawing_step(trial: Trial, result: PropertyResult) -> None:
    """A training step whose own backward pass, in eager, reruns draws with other numbers."""
    reference, eagers = trial.reference, eager_backward(trial.reference)
    comparator = stream_comparator(reference, Grad.ON)

    def is_mended(seed: int) -> bool:
        right = replayed(reference, seed, Conditions(Grad.ON), watcher=eagers.mender()).values
        own = trial.run(WITH_GRAD, seed).values
        return comparator.compare(right, own, seed, right).verdict is Verdict.SAME

    if all(map(is_mended, reference.seeds)):
        result.holds(_ONLY_EAGER + ", ".join(dict.fromkeys(draw.place for draw in eagers.redrawn)))
    elif has_eagers_outputs(trial, WITH_GRAD):
        result.fails(REDRAWS, drawn_again(eagers.redrawn), [_IN_EAGER_TOO])
    else:
        result.doubts("in eager the function's own backward pass redraws, and the executor has other streams")


def judge_sparse_gradients(trial: Trial, result: PropertyResult) -> None:
    """They have no float64 reference, so they are held to eager's by the rounding that eager shows."""
    hypothesis = recover_streams(trial, WITH_GRAD)
    if hypothesis is None:
        result.doubts(f"the gradients are sparse, and {UNESTABLISHED}")
        return
    for seed in trial.reference.seeds:
        comparison = _compare(hypothesis, seed)
        if comparison.verdict is Verdict.DIFFERENT and _is_told(hypothesis, seed):
            result.fails(Discrepancy.WRONG.value, Explanation(Cause.MISCOMPILED), comparison.details, seed)
            return
        if comparison.verdict is not Verdict.SAME:
            result.doubts("the gradients are sparse, and rounding or an unknown mask may explain their error")
            return
    result.holds("the gradients are sparse, and were held against eager's with no float64 reference")


def _own(trial: Trial, seed: int, noise: int) -> Values:
    return trial.run_again(WITH_GRAD, seed, Conditions(Grad.ON, backward=partial(reseeded, noise))).gradients


def _eagers(
    hypothesis: StreamHypothesis, seed: int, backward: Context, *, mended: bool = True, fill: float = 1.0
) -> Values:
    reference = hypothesis.trial.reference
    eagers, replay = (
        eager_backward(reference),
        replay_of(reference, seed, hypothesis.sources(seed) or {}, fill),
    )
    watcher = eagers.mender() if mended and eagers.redrawn else None
    return replayed(reference, seed, Conditions(Grad.ON, backward=backward), replay, watcher).gradients


def _compare(hypothesis: StreamHypothesis, seed: int, *, mended: bool = True) -> StreamComparison:
    trial = hypothesis.trial
    comparator = stream_comparator(trial.reference, Grad.ON, gradients=True)
    expected = _eagers(hypothesis, seed, partial(reseeded, seed), mended=mended)
    return comparator.compare(expected, _own(trial, seed, seed), seed, expected)


def _judge_rerun(
    trial: Trial, result: PropertyResult, hypothesis: StreamHypothesis | None, seed: int
) -> None:
    reference, eagers = trial.reference, eager_backward(trial.reference)
    comparator = stream_comparator(reference, Grad.ON, gradients=True)

    def moves_with_generators(seed: int) -> bool:
        first, again, other = (_own(trial, seed, noise) for noise in (seed, seed, seed + 1))
        verdicts = [comparator.compare(first, each, seed, first).verdict for each in (again, other)]
        return verdicts == [Verdict.SAME, Verdict.DIFFERENT]

    is_eagers = hypothesis is not None and all(
        _compare(hypothesis, each, mended=False).verdict is Verdict.SAME for each in reference.seeds
    )
    if is_eagers or (not eagers.adds_noise and any(map(moves_with_generators, reference.seeds))):
        result.fails(REDRAWS, drawn_again(eagers.redrawn), [_IN_EAGER_TOO], seed)
        if hypothesis is not None and not is_eagers:  # the executor may have a fault of its own besides
            _judge_noise(hypothesis, result, seed, mended=False)
    elif hypothesis is not None and (wrong := _unlike_the_derivative(hypothesis, seed)):
        details = ["eager, given the streams of forward in both passes, has another", *wrong]
        result.fails(NOT_FORWARDS, Explanation(Cause.UNKNOWN), details, seed)
    else:
        result.doubts(
            f"in eager, backward draws new numbers for {eagers.redrawn[0].place}; the executor's gradient "
            "is not that one, and could not be shown to be the right one"
        )


def _unlike_the_derivative(hypothesis: StreamHypothesis, seed: int) -> Sequence[str]:
    """How the gradient differs from mended eager's, if finite differences vouch for that one."""
    reference = hypothesis.trial.reference
    eagers, comparison = eager_backward(reference), _compare(hypothesis, seed)
    if eagers.adds_noise or comparison.verdict is not Verdict.DIFFERENT or not _is_told(hypothesis, seed):
        return ()
    is_right = miss_when_mended(reference, eagers.imitation) <= slope_limit(reference)
    return comparison.details if is_right else ()


def _judge_noise(
    hypothesis: StreamHypothesis, result: PropertyResult, seed: int, *, mended: bool = True
) -> None:
    """The gradient differs from eager's, as it may if the executor makes its noise in its own way."""
    comparison = _compare(hypothesis, seed, mended=mended)
    if comparison.verdict is Verdict.DIFFERENT and _is_told(hypothesis, seed):
        if _has_eagers_noise(hypothesis, seed, mended):
            details = ["with the same streams and the same noise, eager has another", *comparison.details]
            result.fails(_WRONG, Explanation(Cause.MISCOMPILED), details, seed)
            return
        if outliers := _outliers(hypothesis, comparison.names, mended):
            details = [f"{name} lies outside what eager's noise makes of it" for name in outliers[:3]]
            result.fails(_WRONG, Explanation(Cause.UNKNOWN), details, seed)
            return
    result.doubts("backward adds other noise than eager's, under which only a gross error would show")


def _is_told(hypothesis: StreamHypothesis, seed: int) -> bool:
    """Whether forward's streams are known wherever the gradient depends on them."""
    if hypothesis.streams(seed) is None:
        return False
    ones, zeros = (_eagers(hypothesis, seed, partial(reseeded, seed), fill=fill) for fill in (1.0, 0.0))
    comparator = stream_comparator(hypothesis.trial.reference, Grad.ON, gradients=True)
    return comparator.compare(ones, zeros, seed, ones).verdict is Verdict.SAME


class _NoiseOfBackward:
    """The numbers that one backward pass takes: torch's by their streams, the others by their generators."""

    def __init__(self, trial: Trial, seed: int) -> None:
        self.log: DrawLog = []
        self.ends: dict[str, bytes] = {}
        self._generators, self._seed = trial.reference.subject.captured.generators, seed

    @contextmanager
    def noting(self) -> Iterator[None]:
        with reseeded(self._seed), logging_draws(self.log):
            before = fingerprints(self._generators)
            yield
            after = fingerprints(self._generators)
        self.ends = {name: end for name, end in after.items() if end != before.get(name)}


def _has_eagers_noise(hypothesis: StreamHypothesis, seed: int, mended: bool) -> bool:
    """Whether both backward passes are seen to draw the same numbers, and no two draws can have swapped."""
    own, eagers = (_NoiseOfBackward(hypothesis.trial, seed) for _ in range(2))
    hypothesis.trial.run_again(WITH_GRAD, seed, Conditions(Grad.ON, backward=own.noting))
    _eagers(hypothesis, seed, eagers.noting, mended=mended)
    if not own.ends or own.ends != eagers.ends or len(own.log) != len(eagers.log):
        return False
    if not own.log:
        return not any(map(is_torchs_default, own.ends))
    pairs = ((a, b) for (_, a), (_, b) in zip(own.log, eagers.log, strict=True))
    may_swap = len({event.shape for event, _ in own.log}) < len(own.log)
    return not may_swap and all(a is not None and b is not None and same_stream(a, b) for a, b in pairs)


def _outliers(hypothesis: StreamHypothesis, names: Sequence[str], mended: bool) -> list[str]:
    """The gradients that cannot be eager's under other noise, by a sign test.

    Each round takes three gradients of one forward pass, each with its own noise: the executor's, and a
    rival and a pivot from eager. If the executor is right, it is a coin's toss which of the first two lies
    further from the pivot, and which reaches further along it.
    """
    trial = hypothesis.trial
    wins = {name: torch.zeros(2, 2, device="cpu") for name in names}
    for seed in map(trial.reference.nth_seed, range(ROUNDS)):
        if not _is_told(hypothesis, seed):
            continue
        own = _own(trial, seed, 3 * seed)
        rival, pivot = (
            _eagers(hypothesis, seed, partial(reseeded, 3 * seed + n), mended=mended) for n in (1, 2)
        )
        for name in wins.keys() & own.keys() & rival.keys():
            lead = _measures(own[name], pivot[name]) - _measures(rival[name], pivot[name])
            wins[name] += torch.stack([lead > 0, lead < 0])
    return [name for name, counts in wins.items() if counts.max() >= LOPSIDED]


def _measures(gradient: Tensor, pivot: Tensor) -> Tensor:
    gradient, pivot = gradient.to(torch.complex128), pivot.to(torch.complex128)
    return torch.stack([(gradient - pivot).abs().square().sum(), (gradient * pivot.conj()).real.sum()])
