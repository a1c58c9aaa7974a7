"""Run a program on given streams, on the CPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from rngparity.programs.form import Program
from rngparity.programs.steps import Step, function_of

Streams = Mapping[int, Tensor]
"""By draw. A mask's stream is ones and zeros. Each is laid out like the draw's result, for `view` to work."""


def evaluate(
    program: Program, args: Sequence[Tensor], streams: Streams, *, rounding: bool = True
) -> list[Tensor]:
    """The outputs. Given float64 tensors and no `rounding`, all of it is computed in float64."""
    values = dict(enumerate(args))
    for value, step in program.numbered_steps.items():
        if value in program.live:
            operands = [values[operand] for operand in step.operands]
            values[value] = _function(step, rounding)(*operands, s=streams.get(value))
    return [values[output] for output in program.outputs]


def eager_stream(step: Step, ones: Tensor) -> Tensor:
    """What the draw gets from the default generator of the device, as it is now."""
    return shown_stream(step, function_of(step.expression("a"))(ones))


def shown_stream(step: Step, result: Tensor) -> Tensor:
    """A dropout of zero does not show its mask, which there counts as zero."""
    return result.ne(0).to(result.dtype) if step.definition.role == "mask" else result


def coarsest_eps(program: Program) -> float:
    return max(
        torch.finfo(getattr(torch, name)).eps for name in {program.types[v].dtype for v in program.live}
    )


@lru_cache(maxsize=2**12)
def _function(step: Step, rounding: bool) -> Callable[..., Tensor]:
    return function_of(step.on_stream("ab", "s", rounding=rounding))
