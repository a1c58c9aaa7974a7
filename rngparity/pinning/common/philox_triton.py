"""An uncompiled draw of the Philox stream on a GPU, as one Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

_ELEMENTS = 512  # of one program: four for each thread, which then share a block


@triton.jit  # type: ignore[untyped-decorator]
def _unit(key: tl.tensor, offset: tl.tensor, position: tl.tensor, is_double: tl.constexpr) -> tl.tensor:
    block = position >> (1 if is_double else 2)
    offset = offset + tl.zeros_like(block)
    low, high = offset.to(tl.uint32), (offset >> 32).to(tl.uint32)
    a, b, c, d = tl.philox(key, low, high, block.to(tl.uint32), (block >> 32).to(tl.uint32))
    is_even = (position & 1) == 0
    if is_double:
        bits = tl.where(is_even, a, c).to(tl.uint64) ^ (tl.where(is_even, b, d).to(tl.uint64) << 21)
        return (bits.to(tl.float64) + 0.5) * 2.0**-53
    else:
        word = tl.where((position & 2) == 0, tl.where(is_even, a, b), tl.where(is_even, c, d))
        return word.to(tl.float32) * 2.0**-32 + 2.0**-33


@triton.jit(do_not_specialize=["draw", "count"])  # type: ignore[untyped-decorator]
def _draw(
    out: tl.tensor,
    state: tl.tensor,
    positions: tl.tensor,
    draw: tl.tensor,
    count: tl.tensor,
    normal: tl.constexpr,
    elements: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * elements + tl.arange(0, elements)
    position = index if positions is None else tl.load(positions + index, index < count, 0)
    key, offset = tl.load(state), tl.load(state + 1) + draw
    is_double: tl.constexpr = out.dtype.element_ty == tl.float64
    if normal:
        radius = libdevice.sqrt(-2 * libdevice.log(_unit(key, offset, position & -2, is_double)))
        turn = _unit(key, offset, position | 1, is_double)
        angle = tl.where(turn == 1, 0, turn) * tl.full((), 6.283185307179586, turn.dtype)
        number = radius * tl.where((position & 1) == 0, libdevice.sin(angle), libdevice.cos(angle))
    else:
        unit = _unit(key, offset, position, is_double).to(out.dtype.element_ty)
        number = tl.where(unit == 1, 0, unit)
    tl.store(out + index, number, index < count)


def write_numbers(out: Tensor, state: Tensor, draw: int, positions: Tensor | None, normal: bool) -> None:
    """Fill `out` with the first numbers of a draw, or with those at `positions`. All are contiguous."""
    with torch.cuda.device(out.device):
        programs = triton.cdiv(out.numel(), _ELEMENTS)
        _draw[programs,](out, state, positions, draw, out.numel(), normal, _ELEMENTS)
