"""Decide on a sample whether a step keeps its numbers moderate and its draws visible.

Judging by evaluation needs no rule for each op, and catches cancellation along any path, as in
`(x + u) - u`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch

from rngparity.programs.form import Step
from rngparity.programs.ops import OPS

LARGEST = 50.0
# A draw is visible when another stream moves enough elements by this share of the value's scale: about
# 100,000 times float32's rounding, which leaves room for other seeds than the sample's.
VISIBLE_CHANGE = 0.02
VISIBLE_SHARE = 0.1
VISIBLE_ELEMENTS = 4

_NO_DRAW = -1


@dataclass(frozen=True)
class Sample:
    """The numbers of one value in one run."""

    numbers: torch.Tensor
    redrawn: dict[int, torch.Tensor] = field(default_factory=dict)
    """For each draw that the value depends on, its numbers had that draw alone got another stream."""

    def is_tame(self) -> bool:
        if not self.numbers.abs().max() <= LARGEST:  # written so that NaN fails
            return False
        return all(map(self._differs_visibly, self.redrawn.values()))

    def _differs_visibly(self, other: torch.Tensor) -> bool:
        scale = max(1.0, float(self.numbers.square().mean().sqrt()))
        change = other - self.numbers
        # A shift of all elements alike is a single number, which two streams may nearly share.
        moved = (change - change.median()).abs() > VISIBLE_CHANGE * scale
        return int(moved.sum()) >= max(VISIBLE_ELEMENTS, VISIBLE_SHARE * moved.numel())


def sample_step(step: Step, samples: Sequence[Sample]) -> Sample:
    """The sample of the next value, given those of all earlier ones. No generator is left changed."""
    value, function = len(samples), _function(step.expression("ab"))
    arguments = [samples[argument] for argument in step.arguments]

    def run(redraw: int) -> torch.Tensor:
        torch.default_generator.manual_seed(2 * value + (redraw == value))
        return function(*(each.redrawn.get(redraw, each.numbers) for each in arguments))

    draws = {draw for operand in step.operands for draw in samples[operand].redrawn}
    if OPS[step.op].is_draw:
        draws.add(value)
    # `rand_like` and `dropout` take no generator.
    with torch.random.fork_rng(devices=[]):
        return Sample(run(_NO_DRAW), {draw: run(draw) for draw in draws})


@cache
def _function(expression: str) -> Callable[..., torch.Tensor]:
    function: Callable[..., torch.Tensor] = eval(f"lambda a, b=None: {expression}", {"torch": torch})
    return function
