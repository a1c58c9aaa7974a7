"""`rngparity::philox` as a pointwise expression, which Inductor inlines. Uses private Inductor names."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.lowering import register_lowering
from torch._inductor.utils import sympy_dot
from torch._inductor.virtualized import ops

from rngparity.pinning.inductor_cpp import cpp_unit
from rngparity.pinning.philox_stream import block, numbers_per_block, philox, working_dtype


class _Integer:
    """An int64 of Inductor's that takes Python's ints as operands."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _with(self, op: str, other: "_Integer | int") -> "_Integer":
        operand = other.value if isinstance(other, _Integer) else ops.constant(other, torch.int64)
        return _Integer(getattr(ops, op)(self.value, operand))

    def __add__(self, other: "_Integer | int") -> "_Integer":
        return self._with("add", other)

    def __mul__(self, other: int) -> "_Integer":
        return self._with("mul", other)

    def __and__(self, other: int) -> "_Integer":
        return self._with("bitwise_and", other)

    def __xor__(self, other: "_Integer") -> "_Integer":
        return self._with("bitwise_xor", other)

    def __rshift__(self, other: int) -> "_Integer":
        return self._with("bitwise_right_shift", other)

    def choose(self, if_zero: "_Integer", otherwise: "_Integer") -> "_Integer":
        return _Integer(ops.where(self._with("eq", 0).value, if_zero.value, otherwise.value))


def _rounded(unit: Any, dtype: torch.dtype) -> Any:
    """Inductor keeps 16-bit floats in 32 bits, unrounded. Adding a large number and taking it off rounds."""
    info = torch.finfo(dtype)
    bits = ops.to_dtype_bitcast(unit, torch.int32, torch.float32)
    exponent = ops.bitwise_and(bits, ops.constant(0x7F800000, torch.int32))
    power = ops.to_dtype_bitcast(exponent, torch.float32, torch.int32)
    large = ops.maximum(power, ops.constant(info.tiny, torch.float32))
    large = large * ops.constant(info.eps * 2**23, torch.float32)
    return (unit + large) - large


def _below_one(unit: Any, dtype: torch.dtype) -> Any:
    return ops.where(ops.eq(unit, ops.constant(1, dtype)), ops.constant(0, dtype), unit)


def _portable_unit(key: _Integer, offset: _Integer, position: _Integer, dtype: torch.dtype) -> Any:
    a, b, c, d = block(key, offset, position >> (numbers_per_block(dtype) // 2))
    if dtype == torch.float64:
        even, odd, step = a ^ b * 2**21, c ^ d * 2**21, 2.0**-53
    else:
        even, odd, step = (position & 2).choose(a, c), (position & 2).choose(b, d), 2.0**-32
    word = ops.to_dtype((position & 1).choose(even, odd).value, dtype)
    return word * ops.constant(step, dtype) + ops.constant(step / 2, dtype)


def _writes_cpp(device: torch.device) -> bool:
    return device.type == "cpu" and config.cpu_backend == "cpp"


@register_lowering(philox, type_promotion_kind=None)
def _lower(state: Any, draw: int, shape: Sequence[Any], dtype: torch.dtype, normal: bool) -> Any:
    load, sizes = state.make_loader(), [sympy.sympify(size) for size in shape]
    strides, working = ir.FlexibleLayout.contiguous_strides(sizes), working_dtype(dtype)
    in_cpp = _writes_cpp(state.get_device())

    def unit_at(position: _Integer) -> Any:
        key, first = (_Integer(load([sympy.Integer(i)])) for i in range(2))
        if in_cpp:
            return cpp_unit(key.value, (first + draw).value, position.value, working)
        return _portable_unit(key, first + draw, position, working)

    def element(index: Sequence[Any]) -> Any:
        position = _Integer(ops.index_expr(sympy_dot(index, strides), torch.int64))
        if not normal:
            unit = unit_at(position)
            unit = _below_one(unit if dtype == working else _rounded(unit, dtype), working)
            return unit if dtype == working else ops.to_dtype(unit, dtype)
        radius = ops.sqrt(ops.log(unit_at(position & -2)) * ops.constant(-2, dtype))
        angle = _below_one(unit_at((position & -2) + 1), dtype) * ops.constant(2 * math.pi, dtype)
        return radius * (position & 1).choose(_Integer(ops.sin(angle)), _Integer(ops.cos(angle))).value

    return ir.Pointwise.create(device=state.get_device(), dtype=dtype, inner_fn=element, ranges=sizes)
