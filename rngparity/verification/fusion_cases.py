"""The nvFuser programs that run on both devices."""

from collections.abc import Callable
from functools import partial

import thunder
import torch

from rngparity.backends.nvfuser_segments import recording_segments
from rngparity.programs import Program, Step
from rngparity.programs.fusion import lower
from rngparity.verification.cases import ARITHMETIC, EXACT, NORMAL, Cases, offset, output
from rngparity.verification.comparing import MeasuredRun


def _steps(*steps: tuple[str, int] | tuple[str, int, int]) -> tuple[Step, ...]:
    return tuple(Step(step[0], step[1:]) for step in steps)


# (x * b + c) * d
_NOISE = _steps(("uniform", 0), ("uniform", 0), ("uniform", 0), ("mul", 0, 1), ("add", 4, 2), ("mul", 5, 3))
# (x * b).sum(1) and (x * c).sum(0)
_SUMS = _steps(
    ("uniform", 0), ("uniform", 0), ("mul", 0, 1), ("mul", 0, 2), ("inner_sum", 3), ("outer_sum", 4)
)
# x * b, a cut, then + c
_CUT = _steps(("uniform", 0), ("normal", 0), ("mul", 0, 1), ("boundary", 3), ("add", 4, 2))

_SCALED_NOISE = Program(((33, 7),), _NOISE, (6,))
_PROGRAMS = {
    "scaled noise": _SCALED_NOISE,
    "scaled noise, draws returned": _SCALED_NOISE.returning((6, 3, 2, 1)),
    "two reductions": Program(((32, 48),), _SUMS, (5, 6, 1, 2)),
    "two reductions, reordered": Program(((32, 48),), _SUMS, (6, 5, 2, 1)),
    "a forced cut": Program(((256, 512),), _CUT, (5, 1, 2)),
}


def fusion_cases() -> Cases:
    for name, program in _PROGRAMS.items():
        for offsets in "implicit", "explicit":
            compile = partial(lower, program, offsets=offsets)
            yield f"nvfuser_direct: {name}, {offsets} offsets", partial(_fused, program, compile, False)
    for grad in False, True:
        compile = partial(thunder.jit, _SCALED_NOISE.fn, executors=[thunder.nvfuser_executor])
        yield f"nvfuser: scaled noise, requires_grad={grad}", partial(_fused, _SCALED_NOISE, compile, grad)


def _fused(
    program: Program, compile: Callable[[], Callable[..., tuple[torch.Tensor, ...]]], grad: bool
) -> MeasuredRun:
    compiled, args = compile(), [arg.cuda().requires_grad_(grad) for arg in program.args]
    with recording_segments() as fusions:
        results = [*compiled(*args), *compiled(*args)]
    if not fusions:
        return MeasuredRun(error="nvFuser ran no fusion")
    ops = [program.numbered_steps[value].op for value in program.outputs]
    tolerances = [{"uniform": EXACT, "normal": NORMAL}.get(op, ARITHMETIC) for op in ops]
    first_call = fusions[: len(fusions) // 2]
    segments = tuple(str(segment) for fusion in first_call for segment in fusion)
    return MeasuredRun(tuple(map(output, results, tolerances * 2)), offset(), segments)
