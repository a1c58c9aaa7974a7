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


def laid_out(program: Program, draw: int, numbers: Tensor) -> Tensor:
    """The numbers as a stream for `evaluate`, in float64."""
    result = program.types[draw]
    return torch.empty_strided(result.shape, result.strides, dtype=torch.float64).copy_(numbers)


def error(expected: Tensor, observed: Tensor) -> float:
    """The root mean square error, as a share of the expected values' or of 1. It is 10 at most, NaN too."""
    a, b = expected.double().numpy().ravel(), observed.double().numpy().ravel()
    difference = a - b
    share = float(difference @ difference / max(a.size, a @ a)) ** 0.5
    return share if share < 10 else 10.0


def eager_stream(step: Step, ones: Tensor) -> Tensor:
    """What the draw gets from the default generator of the device, as it is now."""
    result = function_of(step.expression("a"))(ones)
    return result.ne(0).to(result.dtype) if step.definition.role == "mask" else result


def coarsest_eps(program: Program) -> float:
    return max(
        torch.finfo(getattr(torch, name)).eps for name in {program.types[v].dtype for v in program.live}
    )


@lru_cache(maxsize=2**12)
def _function(step: Step, rounding: bool) -> Callable[..., Tensor]:
    return function_of(step.on_stream("ab", "s", rounding=rounding))
