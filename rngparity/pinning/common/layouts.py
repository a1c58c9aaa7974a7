"""How a tensor lies in memory, as far as eager's numbers depend on it, and whatever its sizes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes


class Layout(NamedTuple):
    """How a tensor lies in memory.

    Attributes:
        order: The dimensions, outermost first.
        dense: It has neither gaps nor overlaps.
    """

    order: Sequence[int]
    dense: bool = True


def _hint(size: Any) -> int:
    """The present value of a symbolic size, with no guard on it. An unknown one stands for any above 1."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    known = size.node.hint
    return int(known if known is not None else expression.subs(dict.fromkeys(expression.free_symbols, 2)))


def layout_of(tensor: Tensor) -> Layout:
    return _layout(tuple(map(_hint, tensor.shape)), tuple(map(_hint, tensor.stride())))


@lru_cache(1024)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    if 0 in shape:
        return Layout(tuple(range(len(shape))))
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        packed = torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()
    dense = all(size == 1 or own == tight for size, own, tight in zip(shape, strides, packed, strict=True))
    # A dimension of size one stays in its place, so that equal layouts compare equal.
    long = iter(sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: -packed[dim]))
    return Layout(tuple(next(long) if size > 1 else dim for dim, size in enumerate(shape)), dense)


def empty_in(layout: Layout, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    strides, step = [0] * len(shape), 1 if layout.dense else 2
    for dim in reversed(layout.order):
        strides[dim], step = step, step * shape[dim]
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor itself if it has this layout, or else a copy that has."""
    if layout_of(tensor) == layout:
        return tensor
    return empty_in(layout, tensor.shape, tensor.dtype, tensor.device).copy_(tensor)
