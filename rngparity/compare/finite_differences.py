"""Holding a gradient against finite differences of the very function that gave it."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from torch import Tensor, strided

from rngparity.running.reference import Reference
from rngparity.running.subject import Conditions, Run, Subject, cotangent, gradient_name
from rngparity.running.variants import Grad
from rngparity.tracing.flow import local_of

_STEPS = (1e-1, 1e-2, 1e-3)


def _rms(tensor: Tensor) -> float:
    return float(tensor.detach().abs().double().square().mean().sqrt()) if tensor.numel() else 0.0


def _dot(a: Tensor, b: Tensor) -> float:
    return float((a.conj() * b).real.double().sum()) if a.is_complex() else float((a.double() * b).sum())


@dataclass(frozen=True)
class SlopeTest:
    """The direction is the gradient's change from one seed to another.

    A backward pass with wrong numbers overstates the slope along it in every element, so that the errors
    add up. Along a random direction they would cancel.
    """

    subject: Subject
    run: Callable[[int, Conditions], Run]

    def misses(self, reference: Reference) -> list[float]:
        return [self.miss(reference.nth_seed(2 * n), reference.nth_seed(2 * n + 1)) for n in range(3)]

    def miss(self, seed: int, other_seed: int) -> float:
        """The gradient's error, as a share of the error that new numbers for every draw would cause."""
        own, other = (self.run(s, Conditions(Grad.ON, backward=nullcontext)) for s in (seed, other_seed))
        direction, slope, scale = {}, 0.0, 0.0
        self.subject.captured.reset()
        for name, tensor in self.subject.differentiable(0).items():
            gradient = own.gradients.get(gradient_name(name))
            if gradient is not None and tensor.layout == strided:  # a sparse input cannot be shifted
                change = gradient - other.gradients[gradient_name(name)]
                if _rms(change) > 1e-3 * _rms(gradient) > 0:
                    direction[name] = change * ((_rms(local_of(tensor)) or 1.0) / _rms(change))
                    slope += _dot(gradient, direction[name])
                    scale += _dot(change, direction[name]) / 2
        if not scale or not math.isfinite(slope + scale):
            return math.inf
        return min(abs(self._difference_quotient(seed, direction, step) - slope) for step in _STEPS) / scale

    def _difference_quotient(self, seed: int, direction: dict[str, Tensor], step: float) -> float:
        def loss(shift: float) -> float:
            shifts = {name: shift * change for name, change in direction.items()}
            run = self.run(seed, Conditions(Grad.ON, shifts=shifts))
            outputs = {name: run.values[name] for name in run.returned}
            return sum(_dot(cotangent(name, t), t) for name, t in outputs.items() if t.is_floating_point())

        quotient = (loss(step) - loss(-step)) / (2 * step)
        return quotient if math.isfinite(quotient) else math.inf
