"""The eager draws, Triton streams and pinned programs that run on both devices."""

import math
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rngparity.pinning.api import pin
from rngparity.verification.comparing import MeasuredRun, Output

Cases = Iterator[tuple[str, Callable[[], MeasuredRun]]]

SEED = 2**40 + 20  # both words of the key matter
# Absolute tolerances. A GPU's sine, cosine and logarithm are approximate, and it sums in another order.
# Another stream would move every one of these outputs by about 1.
EXACT, NORMAL, ARITHMETIC = 0.0, 1e-4, 1e-3


def _after(lead: int, x: Tensor) -> Tensor:
    """A copy that starts so many elements after an aligned address."""
    return x.new_empty(lead + x.numel())[lead:].view(x.shape).copy_(x)


# Each takes a float32 tensor of ones, which it may overwrite.
_EAGER_DRAWS: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
    "rand": (torch.rand_like, EXACT),
    "rand float64": (partial(torch.rand_like, dtype=torch.float64), EXACT),
    "rand float16": (partial(torch.rand_like, dtype=torch.float16), EXACT),
    "rand bfloat16": (partial(torch.rand_like, dtype=torch.bfloat16), EXACT),
    "uniform_(-0.3, 5)": (lambda x: x.uniform_(-0.3, 5), EXACT),
    "rand_like transposed": (lambda x: torch.rand_like(x.T), EXACT),
    "randn": (torch.randn_like, NORMAL),
    "randn float64": (partial(torch.randn_like, dtype=torch.float64), NORMAL),
    "dropout": (partial(F.dropout, p=0.1), EXACT),
    "dropout float64": (lambda x: F.dropout(x.double(), 0.1), EXACT),
    "dropout bfloat16": (lambda x: F.dropout(x.bfloat16(), 0.1), EXACT),
    "dropout aligned to 4 bytes": (lambda x: F.dropout(_after(1, x)), EXACT),
    "dropout aligned to 8 bytes": (lambda x: F.dropout(_after(2, x)), EXACT),
    "dropout transposed": (lambda x: F.dropout(x.T), EXACT),
    "dropout strided": (lambda x: F.dropout(x[:, ::2]), EXACT),
    "bernoulli_(0.3)": (lambda x: x.bernoulli_(0.3), EXACT),
    "bernoulli of a tensor": (lambda x: (x / 4).bernoulli(), EXACT),
    "bernoulli transposed": (lambda x: (x.T / 4).bernoulli(), EXACT),
    "randint(-5, 100)": (lambda x: x.long().random_(-5, 100), EXACT),
    "randint(2**40)": (lambda x: x.long().random_(2**40), EXACT),
    "random_": (lambda x: x.int().random_(), EXACT),
    "exponential_(2)": (lambda x: x.exponential_(2), NORMAL),
    "exponential_ float64": (lambda x: x.double().exponential_(), NORMAL),
}
# Within one block of threads, over several, and more than one round of the largest grid.
_EAGER_SHAPES = ((3, 5), (100, 102), (1100, 1002))


def _mixed(x: Tensor) -> tuple[Tensor, ...]:
    return torch.rand_like(x), F.dropout(x), torch.randint_like(x, 1000), torch.randn_like(x)


_MIXED_TOLERANCES = EXACT, EXACT, EXACT, NORMAL


def eager_cases() -> Cases:
    for name, (draw, tolerance) in _EAGER_DRAWS.items():
        for shape in _EAGER_SHAPES:
            yield f"eager: {name} {shape}", partial(_eager, draw, shape, tolerance)
    yield (
        "pin: philox streams with no compiler",
        partial(_compiled, partial(pin, executor="eager+pin_philox")),
    )


def triton_cases() -> Cases:
    yield "inductor: Triton's streams", partial(_compiled, torch.compile)
    for streams in "eager", "philox":
        yield f"pin: {streams} streams under Inductor", partial(_compiled, partial(pin, streams=streams))


def run(case: Callable[[], MeasuredRun]) -> MeasuredRun:
    torch.manual_seed(SEED)
    try:
        return case()
    except Exception:
        return MeasuredRun(error=traceback.format_exc())


def _eager(draw: Callable[[Tensor], Tensor], shape: tuple[int, ...], tolerance: float) -> MeasuredRun:
    # Twice, so that the second starts at an offset.
    outputs = tuple(output(draw(torch.ones(shape, device="cuda")), tolerance) for _ in range(2))
    return MeasuredRun(outputs, offset(), eager_size=math.prod(shape))


def _compiled(compile: Callable[..., Any]) -> MeasuredRun:
    compiled, x = compile(_mixed), torch.ones(100, 102, device="cuda")
    return MeasuredRun(tuple(map(output, (*compiled(x), *compiled(x)), _MIXED_TOLERANCES * 2)), offset())


def output(tensor: Tensor, tolerance: float) -> Output:
    tensor = tensor.detach().cpu()
    return Output((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(), tolerance)


def offset() -> int:
    return torch.cuda.default_generators[torch.cuda.current_device()].get_offset()
