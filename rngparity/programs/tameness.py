"""Decide on a sample whether a program keeps its numbers moderate and its draws visible.

Judging by evaluation needs no rule for each op, and catches cancellation along any path, as in
`(x + u) - u`.
"""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from rngparity.programs.evaluation import coarsest_eps, eager_stream, evaluate
from rngparity.programs.form import Program
from rngparity.programs.inputs import Input, example_inputs
from rngparity.programs.steps import Step, TensorType, generator_kept

LARGEST = 50.0
# A draw is visible when another stream moves enough elements by this share of the output's scale, and by
# this many units of the coarsest dtype's rounding. That leaves room for other seeds than the sample's.
VISIBLE_CHANGE = 0.02
VISIBLE_ROUNDINGS = 16
VISIBLE_SHARE = 0.1
VISIBLE_ELEMENTS = 4

Numbers = NDArray[np.float64]


def is_tame(program: Program) -> bool:
    """No output is large, and each live draw shows in some output. No generator is left changed."""

    def outputs(redrawn: int | None) -> list[Numbers]:
        streams = {draw: _stream(*templates[draw], 2 * draw + (draw == redrawn)) for draw in templates}
        return [each.double().numpy().ravel() for each in evaluate(program, args, streams)]

    steps, args = program.numbered_steps, _args(program.inputs)
    templates = {draw: (steps[draw], program.types[steps[draw].arguments[0]]) for draw in program.live_draws}
    plain = outputs(None)
    if not all(np.abs(output).max() <= LARGEST for output in plain):  # written so that NaN fails
        return False
    visible = max(VISIBLE_CHANGE, VISIBLE_ROUNDINGS * coarsest_eps(program))
    return all(
        any(_differs(a, b, visible) for a, b in zip(plain, outputs(draw), strict=True))
        for draw in reversed(templates)
    )


def _differs(plain: Numbers, other: Numbers, visible: float) -> bool:
    scale = max(1.0, float(plain @ plain / plain.size) ** 0.5)
    change = np.sort(other - plain)
    # A shift of all elements alike is a single number, which two streams may nearly share.
    moved = np.count_nonzero(np.abs(change - change[change.size // 2]) > visible * scale)
    return bool(moved >= max(VISIBLE_ELEMENTS, VISIBLE_SHARE * change.size))


@lru_cache(maxsize=16)
def _args(inputs: tuple[Input, ...]) -> list[torch.Tensor]:
    return [tensor.detach() for tensor in example_inputs(inputs)]


@lru_cache(maxsize=256)
def _stream(step: Step, argument: TensorType, seed: int) -> torch.Tensor:
    with generator_kept() as generator:
        generator.manual_seed(seed)
        return eager_stream(step, argument.ones())
