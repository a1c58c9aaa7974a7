"""Models of ATen's random CUDA kernels, with an H100's numbers and offsets.

An op that has no model gets its CPU kernel's numbers, seeded from the CUDA generator's seed and offset.
"""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._ops import OpOverload

from rngparity.simulator import philox, toolchain
from rngparity.simulator.eager.generators import host_generator, reserve, reserve_unmodelled
from rngparity.simulator.eager.host import host_view, run_on_host

aten = torch.ops.aten

_INT64 = torch.iinfo(torch.int64)
# Before, a dropout of pairs left half of each block unused, and one of eights reserved too few blocks.
_DROPOUT_USES_WHOLE_BLOCKS = torch.__version__ >= "2.16"


def uniform_(
    tensor: Tensor, low: float = 0.0, high: float = 1.0, *, generator: torch.Generator | None = None
) -> Tensor:
    _check_arguments(Tensor.uniform_, tensor, low, high)
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    # As on CUDA, the bounds and their difference are rounded to the tensor's dtype first.
    start, end = torch.tensor([low, high], dtype=real.dtype, device="cpu")
    values = _scale(_stream(philox.eager_unit, real, generator), (end - start).item(), start.item())
    values = values.to(real.dtype)
    _write_in_memory_order(real, values.masked_fill_(values == end, start))
    return tensor


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: torch.Generator | None = None
) -> Tensor:
    _check_arguments(Tensor.normal_, tensor, mean, std)
    real, std = (torch.view_as_real(tensor), std / math.sqrt(2)) if tensor.is_complex() else (tensor, std)
    _write_in_memory_order(real, _scale(_stream(philox.eager_randn, real, generator), std, mean))
    return tensor


def exponential_(tensor: Tensor, lambd: float = 1.0, *, generator: torch.Generator | None = None) -> Tensor:
    """A GPU's float32 logarithm is approximate, so the last places may differ."""
    _check_arguments(Tensor.exponential_, tensor, lambd)
    if tensor.dtype != torch.float64 and _exponential_has_fine_tails():
        unit = (_bits(tensor, 32, generator) + 0.5) * 2.0**-32
        least = 2.0**-24 if tensor.dtype == torch.float16 else 0.0
        standard = np.maximum(-np.log1p(-unit), least).astype(np.float32)
    else:
        unit = _stream(philox.eager_unit, tensor, generator)
        half_eps = np.finfo(unit.dtype).eps / 2
        standard = np.where(unit >= 1 - half_eps, half_eps, -np.log(unit))
    _write_in_memory_order(tensor, torch.from_numpy(standard * (1 / standard.dtype.type(lambd))))
    return tensor


@functools.cache
def _exponential_has_fine_tails() -> bool:
    """Newer kernels take -log(1 - u) for -log(u). Torch ships their source."""
    header = Path(torch.__file__).parent / "include/ATen/native/cuda/DistributionTemplates.h"
    return "standard_exponential" in header.read_text()


def random_(tensor: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    _check_arguments(Tensor.random_, tensor)
    bits = _bits(tensor, 64 if tensor.itemsize == 8 else 32, generator)
    return _write_integers(tensor, bits % np.uint64(_largest_integer(tensor.dtype) + 1), 0)


def random_from(
    tensor: Tensor, low: int, high: int | None, *, generator: torch.Generator | None = None
) -> Tensor:
    _check_arguments(Tensor.random_, tensor, low, high)
    if high is None and low == _INT64.min:
        return _write_integers(tensor, _bits(tensor, 64, generator), 0)
    if tensor.is_floating_point():
        low = _within_when_rounded(low, 1, tensor.dtype)
        high = None if high is None else _within_when_rounded(high, -1, tensor.dtype)
    count = (_largest_integer(tensor.dtype) + 1 if high is None else high) - low
    return _write_integers(
        tensor, _bits(tensor, 64 if count >= 2**28 else 32, generator) % np.uint64(count), low
    )


def random_to(tensor: Tensor, high: int, *, generator: torch.Generator | None = None) -> Tensor:
    return random_from(tensor, 0, high, generator=generator)


def _largest_integer(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return int(2 / torch.finfo(dtype).eps)
    return 1 if dtype == torch.bool else torch.iinfo(dtype).max


def _within_when_rounded(bound: int, inwards: int, dtype: torch.dtype) -> int:
    """A bound, moved by a step of the dtype if the integer next to it would round to the outside."""
    rounded = int(torch.tensor(bound + inwards, device="cpu").to(dtype))
    if (rounded < bound) if inwards > 0 else (rounded >= bound):
        step = 1 << (abs(bound + inwards).bit_length() - _largest_integer(dtype).bit_length() + 1)
        return rounded + inwards * step
    return bound


def _write_integers(tensor: Tensor, above_low: NDArray[np.uint64], low: int) -> Tensor:
    _write_in_memory_order(tensor, torch.from_numpy((above_low + np.uint64(low % 2**64)).view(np.int64)))
    return tensor


def bernoulli_(tensor: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Tensor:
    _check_arguments(aten.bernoulli_.float, tensor, p)
    unit = _stream(philox.eager_unit, tensor, generator)
    _write_in_memory_order(tensor, torch.from_numpy(unit < unit.dtype.type(p)))
    return tensor


def bernoulli_each(tensor: Tensor, p: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    """`bernoulli_` with a probability for each element."""
    _check_arguments(aten.bernoulli_.float, tensor, 0.5)
    if not p.is_floating_point():
        raise RuntimeError(f"expected probabilities tensor to have floating type, got {p.dtype}")
    chances = host_view(p).to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)
    if not ((chances >= 0) & (chances <= 1)).all():
        raise RuntimeError("bernoulli_ expects all probabilities to be in [0, 1]")
    chances, target = chances.expand(tensor.shape), host_view(tensor)
    # The kernel asks for an offset of ten, which the generator rounds up.
    unit = philox.eager_coin_unit(*reserve(generator, tensor.device, 3), tensor.numel())
    order = _order_of_apply(target, chances)
    chances = chances.permute(order)
    target.permute(order).copy_(torch.from_numpy(unit).view(chances.shape) <= chances)
    return tensor


def bernoulli_out(p: Tensor, *, generator: torch.Generator | None = None, out: Tensor) -> Tensor:
    return bernoulli_each(out.resize_(p.shape), p, generator=generator)


def _order_of_apply(*tensors: Tensor) -> list[int]:
    """The order in which CUDA_tensor_apply walks dimensions: two swap places if no tensor objects."""
    order, shape = list(range(tensors[0].dim())), tensors[0].shape
    for i, j in itertools.combinations(range(len(order)), 2):
        steps = [tensor.stride(order[j]) - tensor.stride(order[i]) for tensor in tensors]
        if shape[order[i]] > 1 and shape[order[j]] > 1 and max(steps) > 0 and min(steps) >= 0:
            order[i], order[j] = order[j], order[i]
    return order


def native_dropout(tensor: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 1:
        mask = torch.full_like(tensor, train is False, dtype=torch.bool)
        return tensor.clone() if train is False else torch.zeros_like(tensor), mask
    return fused_dropout(tensor, 1 - p, mask_dtype=torch.bool)


def fused_dropout(
    tensor: Tensor,
    keep: float,
    generator: torch.Generator | None = None,
    mask_dtype: torch.dtype = torch.uint8,
) -> tuple[Tensor, Tensor]:
    result, mask, count = torch.empty_like(tensor), torch.empty_like(tensor, dtype=mask_dtype), tensor.numel()
    if not count:
        return result, mask
    if not tensor.is_floating_point():
        raise NotImplementedError(f'"fused_dropout" not implemented for {tensor.dtype}')
    width, whole_blocks = _vector_width(tensor, result), _DROPOUT_USES_WHOLE_BLOCKS
    blocks = philox.eager_dropout_blocks_used(count, width if whole_blocks else 4)
    unit = philox.eager_dropout_unit(
        *reserve(generator, tensor.device, blocks), count, width, whole_blocks=whole_blocks
    )
    working = np.float64 if tensor.dtype == torch.float64 else np.float32
    kept = torch.from_numpy(unit.astype(working) < working(keep))
    if width > 1:
        _write_in_memory_order(mask, kept)
    else:
        host_view(mask).copy_(kept.view(mask.shape))
    host_view(result).copy_(host_view(tensor) * host_view(mask) * float(working(1 / float(working(keep)))))
    return result, mask


def _vector_width(tensor: Tensor, dense: Tensor) -> int:
    """The most elements, up to 16 bytes, that the tensor's address and size let a thread load at once."""
    if any(
        size > 1 and own != packed
        for size, own, packed in zip(tensor.shape, tensor.stride(), dense.stride(), strict=True)
    ):
        return 1
    return math.gcd(16 // tensor.itemsize, tensor.data_ptr() // tensor.itemsize, tensor.numel())


def run_unmodelled(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Any op that takes a generator."""
    names = [argument.name for argument in op._schema.arguments]
    position = names.index("generator")
    given = args[position] if position < len(args) else kwargs.get("generator")
    device = next(x.device for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.is_cuda)
    name = op.overloadpacket.__name__
    if name.startswith("rrelu") and not dict(zip(names, args, strict=False)).get("training"):
        generator = torch.Generator()  # it draws only in training
    else:
        generator = host_generator(*reserve_unmodelled(name, given, device))
    return run_on_host(op, *args[:position], **kwargs | {"generator": generator})


def _check_arguments(draw: Callable[..., Tensor], tensor: Tensor, *parameters: float | None) -> None:
    """Raise what torch raises for a wrong dtype, wrong parameters, or a tensor that overlaps itself."""
    shape = [
        min(size, 2) if stride == 0 else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    draw(
        torch.empty((), dtype=tensor.dtype, device="cpu").expand(shape),
        *parameters,
        generator=_spare_generator(),
    )


@functools.cache
def _spare_generator() -> torch.Generator:
    return torch.Generator()


def _bits(tensor: Tensor, bits: int, generator: torch.Generator | None) -> NDArray[np.uint64]:
    blocks = philox.eager_blocks_used(tensor.numel(), f"float{bits}")
    return philox.eager_bits(*reserve(generator, tensor.device, blocks), tensor.numel(), bits)


def _stream(
    model: Callable[..., philox.Floats], tensor: Tensor, generator: torch.Generator | None
) -> philox.Floats:
    dtype = np.float64 if tensor.dtype == torch.float64 else np.float32
    seed, offset = reserve(generator, tensor.device, philox.eager_blocks_used(tensor.numel(), dtype))
    return model(seed, offset, tensor.numel(), dtype)


def _scale(values: philox.Floats, scale: float, shift: float) -> Tensor:
    if (scale, shift) != (1, 0):
        address, count = ctypes.c_void_p(values.ctypes.data), ctypes.c_size_t(values.size)
        _fma_library()[f"fma_{values.dtype}"](address, count, ctypes.c_double(scale), ctypes.c_double(shift))
    return torch.from_numpy(values)


@functools.cache
def _fma_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(toolchain.build("fma.c")))


def _write_in_memory_order(tensor: Tensor, values: Tensor) -> None:
    outermost_first = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    target = host_view(tensor).permute(outermost_first)
    target.copy_(values.view(target.shape))


MODELS: dict[str, Callable[..., Any]] = {
    "uniform_": uniform_,
    "normal_": normal_,
    "exponential_": exponential_,
    "random_": random_,
    "random_.from": random_from,
    "random_.to": random_to,
    "bernoulli_.float": bernoulli_,
    "bernoulli_.Tensor": bernoulli_each,
    "bernoulli.out": bernoulli_out,
    "native_dropout": native_dropout,
    "_fused_dropout": fused_dropout,
}
