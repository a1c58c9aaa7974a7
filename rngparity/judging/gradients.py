"""Whether a backward pass draws numbers that it should have reused."""

import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from rngparity.compare.streams import Verdict, stream_comparator
from rngparity.core.blame import Raised
from rngparity.core.draws import Draw
from rngparity.core.verdicts import Cause
from rngparity.generators.cuda import default_generators
from rngparity.judging.result import PropertyResult
from rngparity.report.findings import Explanation, ReceivedStream
from rngparity.running.reference import Reference
from rngparity.running.subject import Conditions
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant
from rngparity.tracing.kernels import Interceptor, KernelDraw

WITH_GRAD = Variant(Grad.ON)
PLAIN = Conditions(Grad.ON, backward=nullcontext)


@contextmanager
def after_other_draws() -> Iterator[None]:
    """A block before which every generator has moved, as when other code draws after forward."""
    for generator in (torch.default_generator, *default_generators()):
        torch.rand(7, device=generator.device)
    random.random(), np.random.random()
    yield


@dataclass(frozen=True)
class NoGradient:
    """Why eager has no gradient to compare with. If `is_certain`, an executor must have none either."""

    reason: str
    is_certain: bool = False


def no_gradient(reference: Reference) -> NoGradient | None:
    return reference.memo(no_gradient, lambda: _look_for_gradient(reference))


def _look_for_gradient(reference: Reference) -> NoGradient | None:
    try:
        gradients = reference.run_under(reference.seed, PLAIN).gradients
    except Raised as error:
        return NoGradient(f"eager cannot run the backward pass: {error}")
    if not gradients:
        return NoGradient("no output requires grad", is_certain=True)
    disturbed = reference.run_under(reference.seed, Conditions(Grad.ON, backward=after_other_draws)).gradients
    comparator = stream_comparator(reference, Grad.ON, gradients=True)
    if (
        comparator.compare(gradients, disturbed, reference.seed, gradients, quick=True).verdict
        is not Verdict.SAME
    ):
        return NoGradient("the program's own backward pass draws new numbers, in eager too")
    return None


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
        result.fails("backward draws new random numbers", _redrawn(trial, seed), details, seed)
    return False


def _redrawn(trial: Trial, seed: int) -> Explanation:
    """Name the draws by the kernels that run in backward, and by what eager recomputes there."""
    reference = trial.reference
    recording = reference.recording(Grad.ON, 0, seed)
    seen: list[KernelDraw] = []
    trial.run_again(WITH_GRAD, seed, Conditions(Grad.ON, backward=partial(Interceptor, seen.append)))
    in_backward = Counter(event.shape for event in seen)
    recomputed = reference.replay(seed, PLAIN, recording, {})[1].recomputed
    live = [draw for draw in recording.draws if draw.index in recording.live() or not draw.is_torchs]

    fates: dict[Draw, bool] = {}
    for shape, count in in_backward.items():
        alike = [draw for draw in live if draw.shape == shape]
        checkpointed = [draw for draw in alike if draw.index in recomputed]
        alike = checkpointed if len(alike) > count <= len(checkpointed) else alike
        fates |= dict.fromkeys(alike, len(alike) <= count)
    fates = fates or dict.fromkeys(live, len(live) == 1)  # a fused kernel shows no draw of its own
    draws = sorted(fates, key=lambda draw: draw.index)
    words = {True: "drawn again", False: "perhaps drawn again"}
    rows = (
        (ReceivedStream.numbered("forward", draw.index), ReceivedStream("backward", words[fates[draw]]))
        for draw in draws
    )
    return Explanation(Cause.REDRAWN, tuple(draws), tuple(rows))
