"""Eager random ops, driven by torch's own CUDA generator objects.

`uniform_` and `normal_`, and so `rand` and `randn`, get an H100's numbers. The others get a CPU kernel's,
seeded from the CUDA generator's seed and offset, and are recorded as unmodelled.
"""

import ctypes
import functools
import math
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from rngparity.simulator import philox, toolchain
from rngparity.simulator.eager.host import host_view, run_on_host, to_device
from rngparity.simulator.errors import UnmodelledDrawWarning

_lock = threading.Lock()
_unmodelled: dict[str, None] = {}
_warned: set[str] = set()


def take_unmodelled() -> list[str]:
    with _lock:
        names = list(_unmodelled)
        _unmodelled.clear()
    return names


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


def native_dropout(tensor: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Its CPU kernel takes no generator, and would draw from the CPU's."""
    if train is False or p == 1 or not tensor.numel():
        mask = torch.full_like(tensor, train is False, dtype=torch.bool)
        return tensor.clone() if train is False else torch.zeros_like(tensor), mask
    host = host_view(tensor)
    generator = _unmodelled_generator("native_dropout", None, tensor.device)
    mask = torch.empty_like(host, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return to_device(host * mask * (1 / (1 - p)), tensor.device), to_device(mask, tensor.device)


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
        generator = _unmodelled_generator(name, given, device)
    return run_on_host(op, *args[:position], **kwargs | {"generator": generator})


def _check_arguments(draw: Callable[..., Tensor], tensor: Tensor, *parameters: float) -> None:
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


def _advance(generator: torch.Generator | None, device: torch.device, blocks: int) -> tuple[int, int]:
    """Reserve Philox blocks, and return the seed and the first of them."""
    generator = generator or torch.cuda.default_generators[device.index]
    if generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")
    with _lock:
        offset = generator.get_offset()
        generator.set_offset((offset + 4 * blocks) % 2**64)
    return generator.initial_seed(), offset // 4


def _stream(
    model: Callable[..., philox.Floats], tensor: Tensor, generator: torch.Generator | None
) -> philox.Floats:
    dtype = np.float64 if tensor.dtype == torch.float64 else np.float32
    seed, offset = _advance(generator, tensor.device, philox.eager_blocks_used(tensor.numel(), dtype))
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


def _unmodelled_generator(name: str, given: torch.Generator | None, device: torch.device) -> torch.Generator:
    seed, offset = _advance(given, device, 1)
    with _lock:
        _unmodelled[name] = None
        is_new = name not in _warned
        _warned.add(name)
    if is_new:
        message = (
            f"on the simulated device, {name} follows the CUDA generator but does not give a GPU's numbers"
        )
        warnings.warn(message, UnmodelledDrawWarning, stacklevel=1)
    # From a subsequence that no kernel reaches, so that it is independent of the modelled draws.
    return torch.Generator().manual_seed(int(philox.block(seed, offset, 2**64 - 1)[0]))
