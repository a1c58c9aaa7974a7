"""Stream models: the ways in which executors turn a generator's state into a draw's numbers.

They serve only for hypotheses, each of which a replay in eager must confirm.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rngparity.core.verdicts import Cause
from rngparity.simulator import philox
from rngparity.tracing.kernels import KernelCall, default_generator, tensors_in
from rngparity.tracing.recording import RecordedKernel


def take_seed() -> int:
    """One for each draw, from the CPU generator."""
    limits = torch.iinfo(torch.int64)
    return int(torch.randint(limits.min, limits.max, (1,), device="cpu"))


def inductor_numbers(seed: int, count: int, *, normal: bool) -> Tensor:
    """Element i, in memory order, is made from the Philox block at offset i, under the seed's low half."""
    words = philox.block(seed % 2**32, np.arange(count), 0) & np.uint64(2**31 - 1)
    units = torch.from_numpy(words.astype(np.float32) * np.float32(4.6566127342e-10))
    if not normal:
        return units[:, 0].contiguous()
    radius, angle = (-2 * (1 - units[:, 0]).log()).sqrt(), 2 * np.pi * (1 - units[:, 1]).double()
    return (radius * angle.cos()).float()


MOST_ELEMENTS_MODELLED = 2**18
"""Guessing a larger draw of Inductor's would cost more than the compile that exposes it."""

Sampler = Callable[[RecordedKernel], Tensor | None]
"""Makes a draw from the generator's present state. None if the draw cannot take this sample."""


def as_eager(recorded: RecordedKernel) -> Tensor | None:
    call = recorded.kernel.detached()
    return call.stream(call.run())


def _in_memory_order(recorded: RecordedKernel, dims: Sequence[int]) -> Tensor | None:
    """Torch's kernel on an operand whose dimensions lie in memory in this order, outermost first."""
    call = recorded.kernel.detached()
    if not call.args or not isinstance(call.args[0], Tensor) or not 2 <= call.args[0].ndim == len(dims):
        return None
    operand = call.args[0].permute(*dims).contiguous().permute([dims.index(i) for i in range(len(dims))])
    if operand.stride() == call.args[0].stride():
        return None
    kwargs = {name: value for name, value in call.kwargs.items() if name != "memory_format"}
    call = KernelCall(call.op, (operand, *call.args[1:]), kwargs)
    return call.stream(call.run())


def _row_major(recorded: RecordedKernel) -> Tensor | None:
    return _in_memory_order(recorded, range(len(recorded.draw.shape)))


def _column_major(recorded: RecordedKernel) -> Tensor | None:
    return _in_memory_order(recorded, range(len(recorded.draw.shape))[::-1])


def _channels_last(recorded: RecordedKernel) -> Tensor | None:
    return _in_memory_order(recorded, [0, *range(2, len(recorded.draw.shape)), 1])


def _in_one_block(recorded: RecordedKernel) -> Tensor | None:
    """Torch's CPU kernel for normals takes a faster path, with other numbers, if memory looks contiguous."""
    call = recorded.kernel.detached()
    if call.kernel.family != "normal" or not call.args or not isinstance(operand := call.args[0], Tensor):
        return None
    if operand.is_contiguous() or len(tensors_in((call.args, call.kwargs))) > 1:
        return None
    dims = sorted(range(operand.ndim), key=operand.stride, reverse=True)
    drawn: Tensor = KernelCall(call.op, (operand.permute(dims), *call.args[1:]), call.kwargs).run()
    return drawn.permute([dims.index(i) for i in range(len(dims))])


def _from_units(recorded: RecordedKernel, units: Tensor) -> Tensor | None:
    call = recorded.kernel
    if call.kernel.family == "mask":
        return units.to(call.device).lt(call.keep_probability)
    if call.kernel.family == "uniform" and call.kernel.support:
        low, high = call.kernel.support(call.arguments)
        return low + (high - low) * units
    return None


def _from_standard(recorded: RecordedKernel, numbers: Tensor) -> Tensor | None:
    """`numbers` are standard normals for a normal draw, and otherwise uniform on [0, 1)."""
    call = recorded.kernel
    if call.kernel.family != "normal":
        return _from_units(recorded, numbers)
    scaled: Tensor = call.arguments.get("mean", 0) + call.arguments.get("std", 1) * numbers.to(call.device)
    return scaled


def _thresholded(recorded: RecordedKernel) -> Tensor | None:
    if recorded.kernel.kernel.family != "mask":
        return None
    dtype = recorded.draw.dtype if recorded.draw.dtype and recorded.draw.dtype.is_floating_point else None
    return _from_units(recorded, torch.rand(recorded.draw.shape, dtype=dtype, device=recorded.kernel.device))


def _as_nvfuser(recorded: RecordedKernel) -> Tensor | None:
    call, shape = recorded.kernel, torch.Size(recorded.draw.shape)
    if call.device.type != "cuda" or call.kernel.family not in ("uniform", "normal", "mask"):
        return None
    generator = default_generator(call.device)
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + 4)
    model = philox.nvfuser_normal if call.kernel.family == "normal" else philox.nvfuser_uniform
    dtype = "float64" if recorded.draw.dtype == torch.float64 else "float32"
    numbers = torch.from_numpy(model(seed, offset // 4, shape.numel(), dtype)).reshape(shape)
    return _from_standard(recorded, numbers)


def _as_inductor(recorded: RecordedKernel, *, decomposed: bool = False) -> Tensor | None:
    """Its own dropout keeps what lies above the rate. One that came to it `decomposed` keeps the low ones."""
    call, shape, is_dropout = recorded.kernel, torch.Size(recorded.draw.shape), recorded.draw.op == "dropout"
    if call.device.type != "cpu" or call.kernel.family not in ("uniform", "normal", "mask"):
        return None
    if (decomposed and not is_dropout) or shape.numel() > MOST_ELEMENTS_MODELLED:
        return None
    numbers = inductor_numbers(take_seed(), shape.numel(), normal=call.kernel.family == "normal")
    like = call.args[0] if "like" in call.name else torch.empty(shape, device="meta")
    numbers = numbers.as_strided(shape, torch.empty_like(like, device="meta").stride())
    if is_dropout and not decomposed:
        return numbers.gt(1 - call.keep_probability)
    return _from_standard(recorded, numbers)


def _as_inductor_decomposed(recorded: RecordedKernel) -> Tensor | None:
    return _as_inductor(recorded, decomposed=True)


@dataclass(frozen=True)
class StreamModel:
    """One way to make a draw's numbers.

    Attributes:
        cause: Of a difference between two runs, only one of which has this model.
        words: How a finding says it, after "stream 1".
    """

    sample: Sampler
    cause: Cause
    words: str


EAGER = StreamModel(as_eager, Cause.ALGORITHM, "by torch's kernel")
NVFUSER = StreamModel(_as_nvfuser, Cause.ALGORITHM, "by nvFuser")
INDUCTOR = StreamModel(_as_inductor, Cause.ALGORITHM, "by Inductor")
INDUCTOR_DECOMPOSED = StreamModel(_as_inductor_decomposed, Cause.ALGORITHM, "by Inductor, decomposed")


@dataclass(frozen=True)
class Style:
    """How an executor makes all the draws of one call: each by the first model that applies, else as eager.

    Attributes:
        only, never: The ops that the models get, and those that they do not.
    """

    models: tuple[StreamModel, ...]
    only: tuple[str, ...] | None = None
    never: tuple[str, ...] = ()

    def model_of(self, recorded: RecordedKernel) -> StreamModel:
        """Moves the generators."""
        op = recorded.draw.op
        if op in self.never or (self.only is not None and op not in self.only):
            return EAGER
        return next((model for model in self.models if model.sample(recorded) is not None), EAGER)


TORCH_STREAMS = (
    Style((EAGER,)),
    Style((StreamModel(_thresholded, Cause.ALGORITHM, "as a uniform below a threshold"),)),
    Style((StreamModel(_in_one_block, Cause.LAYOUT, "as one contiguous block"),)),
    Style((StreamModel(_row_major, Cause.LAYOUT, "in row-major order"),)),
    Style((StreamModel(_column_major, Cause.LAYOUT, "in column-major order"),)),
    Style((StreamModel(_channels_last, Cause.LAYOUT, "with channels last"),)),
)
"""For an executor that calls torch's own kernels, perhaps on other layouts. The likeliest come first."""

# Thunder keeps `randn_like` from nvFuser, and uniforms from Inductor.
_BY_NVFUSER = (Style((NVFUSER,)), Style((NVFUSER,), never=("randn_like",)))
_BY_INDUCTOR = (
    Style((INDUCTOR,)),
    Style((INDUCTOR,), only=("dropout", "randn_like", "randn")),
    Style((INDUCTOR_DECOMPOSED, INDUCTOR)),
)
NVFUSER_STREAMS = (*_BY_NVFUSER, *TORCH_STREAMS)
INDUCTOR_STREAMS = (TORCH_STREAMS[0], *_BY_INDUCTOR, *TORCH_STREAMS[1:])
ANY_STREAMS = (*_BY_NVFUSER, *INDUCTOR_STREAMS)
