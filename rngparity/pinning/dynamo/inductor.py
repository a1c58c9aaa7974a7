"""`rngparity::philox` as a pointwise expression, which Inductor inlines.

In C++ kernels Philox is one op. Spelled out in Inductor's own ops it is several times as slow: their vectors
multiply 64-bit integers lane by lane, and each lane would compute a whole block to use a quarter of it. The
op borrows the name `inline_asm_elementwise`, which every analysis knows and the C++ backend leaves
unimplemented.
"""

import math
from collections.abc import Callable, Sequence
from functools import partialmethod
from string import Template
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides
from torch._inductor.lowering import register_lowering
from torch._inductor.utils import sympy_dot
from torch._inductor.virtualized import V, ops

from rngparity.compat.patches import patch_for_good
from rngparity.pinning.common.philox_stream import (
    KEY_STEPS,
    MULTIPLIERS,
    ROUNDS,
    WORD,
    block,
    numbers_per_block,
    philox,
    philox_at,
    signed_product,
    working_dtype,
)

_ASM_NAME = "rngparity_philox"
_UNITS = {
    torch.float32: ("float", "float(w[i]) * 0x1p-32f + 0x1p-33f"),
    torch.float64: ("double", "double(w[2 * i] ^ uint64_t(w[2 * i + 1]) << 21) * 0x1p-53 + 0x1p-54"),
}
# Lanes usually hold whole blocks in order, and straight code for that case is far faster. The masked lanes
# of a padded draw may have negative positions.
_CODE = Template("""[&]() {
  int64_t at[$lanes]; $type units[$lanes]; uint32_t w[4] = {};
  $store;
  auto compute = [&](int64_t block) {
    uint32_t a = $offset, b = $offset >> 32, c = block, d = block >> 32, k0 = $key, k1 = $key >> 32;
    _Pragma("GCC unroll $rounds")
    for (int round = 0; round < $rounds; round++, k0 += ${step0}u, k1 += ${step1}u) {
      const uint64_t p = a * ${multiplier0}ull, q = c * ${multiplier1}ull;
      a = uint32_t(q >> 32) ^ b ^ k0, b = q, c = uint32_t(p >> 32) ^ d ^ k1, d = p;
    }
    w[0] = a, w[1] = b, w[2] = c, w[3] = d;
  };
  auto unit = [](const uint32_t* w, int i) { return $unit; };
  int64_t disorder = (at[0] < 0) | at[0] % $per_block | $lanes % $per_block;
  for (int lane = 0; lane < $lanes; lane++) disorder |= at[lane] - at[0] - lane;
  if (!disorder) {
    $in_order
  } else {
    _Pragma("GCC unroll 1")
    for (int lane = 0; lane < $lanes; lane++) {
      const uint64_t position = at[lane], block = position / $per_block;
      if (lane == 0 || block != uint64_t(at[lane - 1]) / $per_block) compute(block);
      units[lane] = unit(w, position % $per_block);
    }
  }
  return $result;
}()""")
_IN_ORDER = Template("""
    _Pragma("GCC unroll 4")
    for (int lane = 0; lane + $per_block <= $lanes; lane += $per_block) {
      compute(uint64_t(at[0] + lane) / $per_block);
      for (int i = 0; i < $per_block; i++) units[lane + i] = unit(w, i);
    }
""")
# As in philox_lanes.c, each half of a register is a block.
_IN_ORDER_WITH_AVX2 = Template("""
    uint32_t words[$lanes / $per_block * 4];
    auto in_each_block = [](int a, int c) { return _mm256_setr_epi32(a, 0, c, 0, a, 0, c, 0); };
    const __m256i multipliers = in_each_block(${multiplier0}u, ${multiplier1}u);
    _Pragma("GCC unroll 8")
    for (int pair = 0; pair < $lanes / $per_block / 2; pair++) {
      const int64_t block = uint64_t(at[0]) / $per_block + 2 * pair;
      __m256i x = _mm256_setr_epi64x($offset, block, $offset, block + 1);
      __m256i key = in_each_block($key, $key >> 32);
      _Pragma("GCC unroll $rounds")
      for (int round = 0; round < $rounds; round++) {
        const __m256i reversed = _mm256_shuffle_epi32(_mm256_mul_epu32(x, multipliers), 0x1B);
        x = _mm256_xor_si256(reversed, _mm256_xor_si256(_mm256_srli_epi64(x, 32), key));
        key = _mm256_add_epi32(key, in_each_block(${step0}u, ${step1}u));
      }
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(words) + pair, x);
    }
    for (int lane = 0; lane < $lanes; lane++) units[lane] = unit(words, lane);
""")


def cpp_unit(key: Any, offset: Any, position: Any, dtype: torch.dtype) -> Any:
    """The number in (0, 1] at a position of the stream. The key and the offset are the same for all lanes."""
    return ops.inline_asm_elementwise(key, offset, position, asm=_ASM_NAME, dtype=dtype)


def _generate(key: Any, offset: Any, position: Any, dtype: torch.dtype) -> str:
    kind, unit = _UNITS[dtype]
    if getattr(position, "is_vec", False):
        lanes, store = V.kernel.tiling_factor, f"{position}.store(at)"
        result = f"{V.kernel._get_vec_type(dtype)}::loadu(units)"
    else:
        lanes, store, result = 1, f"at[0] = {position}", "units[0]"
    per_block = numbers_per_block(dtype)
    values = {
        **{"key": key, "offset": offset, "type": kind, "unit": unit, "per_block": per_block},
        **{"lanes": lanes, "store": store, "result": result, "rounds": ROUNDS},
        **{f"step{i}": step for i, step in enumerate(KEY_STEPS)},
        **{f"multiplier{i}": multiplier for i, multiplier in enumerate(MULTIPLIERS)},
    }
    has_avx2 = lanes % (2 * per_block) == 0 and str(V.kernel.vec_isa).startswith(("avx2", "avx512"))
    in_order = _IN_ORDER_WITH_AVX2 if has_avx2 else _IN_ORDER
    code = _CODE.substitute(values, in_order=in_order.substitute(values))
    return " ".join(code.split())


def _inline_asm(inherited: Any, overrides: Any, *inputs: Any, asm: str, **options: Any) -> Any:
    if asm != _ASM_NAME:
        return inherited(overrides, *inputs, asm=asm, **options)
    key, offset, position = inputs
    return _generate(key, offset, position, options["dtype"])


patch_for_good(CppOverrides, "inline_asm_elementwise", _inline_asm)
patch_for_good(CppVecOverrides, "inline_asm_elementwise", _inline_asm)


class _Integer:
    """An int64 of Inductor's that takes Python's ints as operands."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _with(self, op: str, other: "_Integer | int") -> "_Integer":
        operand = other.value if isinstance(other, _Integer) else ops.constant(other, torch.int64)
        return _Integer(getattr(ops, op)(self.value, operand))

    __add__ = partialmethod(_with, "add")
    __mul__ = partialmethod(_with, "mul")
    __floordiv__ = partialmethod(_with, "truncdiv")  # no position is negative
    __and__ = partialmethod(_with, "bitwise_and")
    __xor__ = partialmethod(_with, "bitwise_xor")
    __rshift__ = partialmethod(_with, "bitwise_right_shift")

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


def _wrapping_product(word: _Integer, multiplier: int) -> tuple[_Integer, _Integer]:
    """Triton's integers wrap, and it makes one instruction of this."""
    product = (word & WORD) * multiplier
    return (product >> 32) & WORD, product & WORD


def _portable_unit(
    key: _Integer, offset: _Integer, position: _Integer, dtype: torch.dtype, wraps: bool
) -> Any:
    product = _wrapping_product if wraps else signed_product
    # From a division, unlike a shift, Triton learns that neighbours share a block, and computes it once.
    a, b, c, d = block(key, offset, position // numbers_per_block(dtype), product)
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
    sizes = [sympy.sympify(size) for size in shape]
    strides = ir.FlexibleLayout.contiguous_strides(sizes)
    return _pointwise(
        state, draw, sizes, lambda at: ops.index_expr(sympy_dot(at, strides), torch.int64), dtype, normal
    )


@register_lowering(philox_at, type_promotion_kind=None)
def _lower_at(state: Any, draw: int, positions: Any, dtype: torch.dtype, normal: bool) -> Any:
    return _pointwise(state, draw, positions.get_size(), positions.make_loader(), dtype, normal)


def _pointwise(
    state: Any,
    draw: int,
    sizes: Sequence[Any],
    position_of: Callable[[Any], Any],
    dtype: torch.dtype,
    normal: bool,
) -> Any:
    load, working = state.make_loader(), working_dtype(dtype)
    in_cpp = _writes_cpp(state.get_device())
    wraps = state.get_device().type == "cuda" and config.cuda_backend == "triton"

    def unit_at(position: _Integer) -> Any:
        key, first = (_Integer(load([sympy.Integer(i)])) for i in range(2))
        if in_cpp:
            return cpp_unit(key.value, (first + draw).value, position.value, working)
        return _portable_unit(key, first + draw, position, working, wraps)

    def element(index: Sequence[Any]) -> Any:
        position = _Integer(position_of(index))
        if not normal:
            unit = unit_at(position)
            unit = _below_one(unit if dtype == working else _rounded(unit, dtype), working)
            return unit if dtype == working else ops.to_dtype(unit, dtype)
        radius = ops.sqrt(ops.log(unit_at(position & -2)) * ops.constant(-2, dtype))
        angle = _below_one(unit_at((position & -2) + 1), dtype) * ops.constant(2 * math.pi, dtype)
        return radius * (position & 1).choose(_Integer(ops.sin(angle)), _Integer(ops.cos(angle))).value

    numbers = ir.Pointwise.create(device=state.get_device(), dtype=dtype, inner_fn=element, ranges=sizes)
    if in_cpp and not sizes:  # Inductor would inline a CPU scalar, C++ and all, into a Triton kernel
        numbers.realize()
    return numbers
