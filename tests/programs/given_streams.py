"""Example programs, and what they give on nvFuser's Philox streams."""

import numpy as np
import torch

from rngparity.fuzzing.generating import ProgramSource
from rngparity.fuzzing.screening import tolerance_of
from rngparity.programs.evaluation import error, evaluate, laid_out
from rngparity.simulator import philox

NOISES = 4
"""Times the error of PyTorch's own kernels in the program's dtypes, which shows any cancellation."""


def examples(strategy, count, seed=0):
    source = ProgramSource(strategy, seed, steer_to_cuts=False)
    return [source.program(number) for number in range(count)]


def _stream(program, draw, seed, offset):
    step, result = program.numbered_steps[draw], program.types[draw]
    kind = step.definition.stream
    dtype = "float32" if kind == "coins" else result.dtype
    model = philox.nvfuser_normal if kind == "normal" else philox.nvfuser_uniform
    numbers = model(seed, offset, result.size, np.float64 if dtype == "float64" else np.float32)
    numbers = torch.from_numpy(numbers).to(getattr(torch, dtype))
    if kind != "normal":
        numbers = numbers % 1  # what rounds up to 1 becomes 0
    if kind == "coins":
        numbers = numbers < 1 - step.parameter
    return laid_out(program, draw, numbers.view(result.shape))


def streams_at(program, seed, offsets):
    """The k-th draw gets the stream at `offsets[k]`."""
    return {draw: _stream(program, draw, seed, at) for draw, at in zip(program.draws, offsets, strict=True)}


def run_on_streams(program, seed, offsets):
    args = [arg.detach().double() for arg in program.args]
    return evaluate(program, args, streams_at(program, seed, offsets), rounding=False)


def is_given_by(program, seed, offsets, outputs):
    expected, streams = run_on_streams(program, seed, offsets), streams_at(program, seed, offsets)
    narrowed = {draw: each.to(getattr(torch, program.types[draw].dtype)) for draw, each in streams.items()}
    rounded = evaluate(program, [arg.detach() for arg in program.args], narrowed)
    return all(
        error(wide, output) <= tolerance_of(program) + NOISES * error(wide, narrow)
        for wide, narrow, output in zip(expected, rounded, outputs, strict=True)
    )
