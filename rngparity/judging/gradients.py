"""Whether an executor's backward pass draws numbers that it should have reused."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rngparity.compare.distance import distance
from rngparity.compare.streams import Verdict, redraw, stream_comparator
from rngparity.core.draws import Draw
from rngparity.core.verdicts import Cause
from rngparity.diagnosis.schedules import same_stream
from rngparity.diagnosis.stream_recovery import StreamHypothesis
from rngparity.generators.cuda import default_generators
from rngparity.judging.result import PropertyResult
from rngparity.report.findings import Explanation, ReceivedStream
from rngparity.running.subject import Conditions, Values
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant
from rngparity.tracing.kernels import Interceptor, KernelDraw, every_op
from rngparity.tracing.replay import Replay

WITH_GRAD = Variant(Grad.ON)
NOT_FORWARDS = "the gradient is not that of the forward pass that ran"
REDRAWS = "backward draws new random numbers"
PLAIN = Conditions(Grad.ON, backward=nullcontext)
_LIKE = 1.25
"""Distances within this factor of each other count as alike."""


@contextmanager
def after_other_draws() -> Iterator[None]:
    """A block before which every generator has moved, as when other code draws after forward."""
    torch.rand(7, device="cpu")
    for generator in default_generators():
        generator.set_offset(generator.get_offset() + 4)  # a draw would take memory on every GPU
    with after_python_draws():
        yield


@contextmanager
def after_python_draws() -> Iterator[None]:
    random.random(), np.random.random()
    yield


def ignores_generators(trial: Trial, result: PropertyResult, seed: int) -> bool:
    """Whether the gradient is the same after other draws between the passes. If not, that is entered."""
    plain = trial.run_again(WITH_GRAD, seed, PLAIN)
    disturbed = trial.run_again(WITH_GRAD, seed, Conditions(Grad.ON, backward=after_other_draws))
    comparator = stream_comparator(trial.reference, Grad.ON, gradients=True)
    comparison = comparator.compare(plain.gradients, disturbed.gradients, seed, plain.gradients)
    if comparison.verdict is not Verdict.DIFFERENT:
        return True
    forward = stream_comparator(trial.reference, Grad.ON).compare(
        plain.values, disturbed.values, seed, plain.values
    )
    if forward.verdict is Verdict.DIFFERENT:
        result.doubts("one seed does not repeat the forward pass, so its gradient cannot be judged")
    else:
        details = ["a draw between forward and backward changes the gradient", *comparison.details]
        result.fails(REDRAWS, _redrawn(trial, seed), details, seed)
    return False


def _redrawn(trial: Trial, seed: int) -> Explanation:
    """Name the draws by the kernels that run in backward, and by what eager recomputes there."""
    reference = trial.reference
    recording = reference.recording(Grad.ON, 0, seed)
    in_backward = Counter(event.shape for event, _ in drawn_in_backward(trial, seed))
    recomputed = reference.replay(seed, PLAIN, recording, {})[1].recomputed
    live = [draw for draw in recording.draws if draw.index in recording.live() or not draw.is_torchs]

    fates: dict[Draw, bool] = {}
    for shape, count in in_backward.items():
        alike = [draw for draw in live if draw.shape == shape]
        checkpointed = [draw for draw in alike if draw.index in recomputed]
        alike = checkpointed if len(alike) > count <= len(checkpointed) else alike
        fates |= dict.fromkeys(alike, len(alike) <= count)
    fates = fates or dict.fromkeys(live, len(live) == 1)  # a fused kernel shows no draw of its own
    return _explanation(fates)


def drawn_again(draws: Iterable[Draw]) -> Explanation:
    return _explanation(dict.fromkeys(draws, True))


def _explanation(fates: Mapping[Draw, bool]) -> Explanation:
    """`fates` says of each draw whether it is certain to have been drawn again."""
    draws = sorted(fates, key=lambda draw: draw.index)
    words = {True: "drawn again", False: "perhaps drawn again"}
    rows = (
        (ReceivedStream.numbered("forward", draw.index), ReceivedStream("backward", words[fates[draw]]))
        for draw in draws
    )
    return Explanation(Cause.REDRAWN, tuple(draws), tuple(rows))


DrawLog = list[tuple[KernelDraw, Tensor | None]]
"""Draws, each with a copy of its stream."""


@contextmanager
def logging_draws(log: DrawLog) -> Iterator[None]:
    def note(event: KernelDraw) -> None:
        stream = event.call.stream(event.result)
        log.append((event, None if stream is None else stream.clone()))

    with Interceptor(note, every_op):
        yield


def drawn_in_backward(trial: Trial, seed: int) -> DrawLog:
    """The draws that the executor's backward pass leaves to torch's kernels."""
    log: DrawLog = []
    trial.run_again(WITH_GRAD, seed, Conditions(Grad.ON, backward=lambda: logging_draws(log)))
    return log


def recomputed_otherwise(hypothesis: StreamHypothesis, seed: int, own: Values) -> Explanation | None:
    """The checkpointed draws, if the gradient is as eager's would be with any other numbers in backward.

    A fused kernel shows no draw of its own. But such a gradient lies as far from the right one, and from
    others of its kind, as those lie from each other.
    """
    reference, recording = hypothesis.trial.reference, hypothesis.recording(seed)
    suspects = [recorded for recorded in recording.kernels.values() if recorded.is_checkpointed]
    if not suspects:
        return None

    def gradients(salt: int | None) -> Values:
        replay = Replay(recording, hypothesis.sources(seed) or {})
        backward = replay.backward if salt is None else partial(_redrawing, salt)
        return reference.run_under(seed, Conditions(Grad.ON, backward=backward), replay.forward).gradients

    def apart(a: Values, b: Values) -> float:
        return math.hypot(*(distance(value, b.get(name)).rms for name, value in a.items()))

    right, one, other = map(gradients, (None, 1, 2))
    pairs = (apart(own, right), apart(one, right)), (apart(own, one), apart(other, one))
    if all(0 < expected / _LIKE <= observed <= expected * _LIKE for observed, expected in pairs):
        return _explanation({each.draw: len(suspects) == 1 for each in suspects})
    return None


def _redrawing(salt: int) -> Interceptor:
    def overwrite(event: KernelDraw) -> None:
        if (numbers := redraw(salt, event)) is not None:
            event.call.overwrite(event.result, numbers, event.operand)

    return Interceptor(overwrite)


def rerun_with_other_numbers(trial: Trial, seed: int, streams: Mapping[int, Tensor]) -> list[Draw]:
    """The draws that the executor's backward makes again, without getting these streams of its forward.

    A checkpoint that rewinds the generator does so if forward was compiled and its rerun is not.
    """
    kernels = trial.reference.recording(Grad.ON, 0, seed).kernels
    found, faithful = set[int](), set[int]()
    for event, stream in drawn_in_backward(trial, seed):
        kind = (event.call.kernel.family, event.shape)
        alike = [i for i in streams if (kernels[i].kernel.kernel.family, kernels[i].draw.shape) == kind]
        same = [i for i in alike if stream is not None and same_stream(streams[i], stream)]
        faithful.update(same)
        found.update(() if same else alike)
    return [kernels[index].draw for index in sorted(found - faithful)]
