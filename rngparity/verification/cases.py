"""The eager draws and nvFuser programs that run on both devices."""

import math
import traceback
from collections.abc import Callable, Iterator
from functools import partial

import thunder
import torch

from rngparity.backends.nvfuser_segments import recording_segments
from rngparity.programs import Program, Step
from rngparity.programs.fusion import lower
from rngparity.verification.comparing import MeasuredRun, Output

SEED = 2**40 + 20  # both words of the key matter
# Absolute tolerances. A GPU's sine, cosine and logarithm are approximate, and it sums in another order.
# Another stream would move every one of these outputs by about 1.
EXACT, NORMAL, ARITHMETIC = 0.0, 1e-4, 1e-3

_EAGER_DRAWS: dict[str, tuple[Callable[..., torch.Tensor], float]] = {
    "rand": (torch.rand, EXACT),
    "rand float64": (partial(torch.rand, dtype=torch.float64), EXACT),
    "rand float16": (partial(torch.rand, dtype=torch.float16), EXACT),
    "rand bfloat16": (partial(torch.rand, dtype=torch.bfloat16), EXACT),
    "uniform_(-0.3, 5)": (lambda shape, device: torch.empty(shape, device=device).uniform_(-0.3, 5), EXACT),
    "rand_like transposed": (
        lambda shape, device: torch.rand_like(torch.empty(shape, device=device).T),
        EXACT,
    ),
    "randn": (torch.randn, NORMAL),
    "randn float64": (partial(torch.randn, dtype=torch.float64), NORMAL),
}
# Within one block of threads, over several, and more than one round of the largest grid.
_EAGER_SHAPES = ((3, 5), (100, 101), (1100, 1001))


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


def run_all() -> dict[str, MeasuredRun]:
    return {name: _run(case) for name, case in _cases()}


def _cases() -> Iterator[tuple[str, Callable[[], MeasuredRun]]]:
    for name, (draw, tolerance) in _EAGER_DRAWS.items():
        for shape in _EAGER_SHAPES:
            yield f"eager: {name} {shape}", partial(_eager, draw, shape, tolerance)
    for name, program in _PROGRAMS.items():
        for offsets in "implicit", "explicit":
            compile = partial(lower, program, offsets=offsets)
            yield f"nvfuser_direct: {name}, {offsets} offsets", partial(_fused, program, compile, False)
    for grad in False, True:
        compile = partial(thunder.jit, _SCALED_NOISE.fn, executors=[thunder.nvfuser_executor])
        yield f"nvfuser: scaled noise, requires_grad={grad}", partial(_fused, _SCALED_NOISE, compile, grad)


def _run(case: Callable[[], MeasuredRun]) -> MeasuredRun:
    torch.cuda.manual_seed(SEED)
    try:
        return case()
    except Exception:
        return MeasuredRun(error=traceback.format_exc())


def _eager(draw: Callable[..., torch.Tensor], shape: tuple[int, ...], tolerance: float) -> MeasuredRun:
    # Twice, so that the second starts at an offset.
    outputs = tuple(_output(draw(shape, device="cuda"), tolerance) for _ in range(2))
    return MeasuredRun(outputs, _offset(), eager_size=math.prod(shape))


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
    return MeasuredRun(tuple(map(_output, results, tolerances * 2)), _offset(), segments)


def _output(tensor: torch.Tensor, tolerance: float) -> Output:
    tensor = tensor.detach().cpu()
    return Output((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(), tolerance)


def _offset() -> int:
    return torch.cuda.default_generators[torch.cuda.current_device()].get_offset()
