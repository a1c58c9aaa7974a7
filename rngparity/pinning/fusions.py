"""A generated program as a raw nvFuser fusion, with pinned draws."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rngparity.pinning.common import keys
from rngparity.programs.form import Program
from rngparity.programs.fusion import lower, shielded
from rngparity.programs.inputs import Input
from rngparity.programs.steps import Step
from rngparity.tracing.kernels import Interceptor


def pinned_fusion(fn: Any, streams: str) -> Callable[..., Any]:
    program: Program = fn.program
    if streams == "philox":
        lowered = lower(shielded(program), offsets="explicit")
        return lambda *tensors: lowered.with_key(
            tensors, keys.take(len(program.draws), [tensors[0].device])[0]
        )
    given = lower(_taking_its_draws(program), offsets="implicit")
    return lambda *tensors: given(*tensors, *_eagers_draws(program, tensors))


def _taking_its_draws(program: Program) -> Program:
    """The program with one more input for each draw: its noise, or what a dropout multiplies by."""
    first, count = len(program.inputs), len(program.draws)

    def moved(value: int) -> int:
        return value if value < first else value + count

    steps = [replace(step, arguments=tuple(map(moved, step.arguments))) for step in program.steps]
    for given, value in enumerate(program.draws, first):
        step = steps[value - first]
        is_noise = step.definition.role == "noise"
        steps[value - first] = (
            Step("scale", (given,), 1.0) if is_noise else Step("mul", (*step.arguments, given))
        )
    draws = [Input(program.types[value].shape, program.types[value].dtype) for value in program.draws]
    inputs = [replace(each, requires_grad=False) for each in program.inputs]
    return Program([*inputs, *draws], steps, map(moved, program.outputs), map(moved, program.cuts))


def _eagers_draws(program: Program, tensors: tuple[Tensor, ...]) -> list[Tensor]:
    """A raw fusion cannot call torch's kernels, so the program is first run in eager, for its draws."""
    streams: list[Any] = []
    with torch.no_grad(), Interceptor(lambda event: streams.append(event.call.stream(event.result))):
        program.fn(*tensors)
    found = []
    for value, stream in zip(program.draws, streams, strict=True):
        step, dtype = program.numbered_steps[value], getattr(torch, program.types[value].dtype)
        scale = 1.0 if step.definition.role == "noise" else 1 / (1 - float(step.parameter))  # type: ignore[arg-type]
        found.append(stream.to(dtype) * scale)
    return found
