"""Philox as one op of Inductor's C++ kernels. Uses private Inductor names.

Spelled out in Inductor's own ops it is several times as slow: their vectors multiply 64-bit integers lane by
lane, and each lane would compute a whole block to use a quarter of it. The op borrows the name
`inline_asm_elementwise`, which every analysis knows and the C++ backend leaves unimplemented.
"""

from string import Template
from typing import Any

import torch
from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides
from torch._inductor.virtualized import V, ops

from rngparity.pinning.philox_stream import KEY_STEPS, MULTIPLIERS, ROUNDS, numbers_per_block

_NAME = "rngparity_philox"
_UNITS = {
    torch.float32: ("float", "float(w[i]) * 0x1p-32f + 0x1p-33f"),
    torch.float64: ("double", "double(w[2 * i] ^ uint64_t(w[2 * i + 1]) << 21) * 0x1p-53 + 0x1p-54"),
}
# Lanes usually hold whole blocks in order, and straight code for that case is twice as fast.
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
  auto unit = [&](int i) { return $unit; };
  int64_t disorder = at[0] % $per_block | $lanes % $per_block;
  for (int lane = 0; lane < $lanes; lane++) disorder |= at[lane] - at[0] - lane;
  if (!disorder) {
    _Pragma("GCC unroll 4")
    for (int lane = 0; lane + $per_block <= $lanes; lane += $per_block) {
      compute(uint64_t(at[0] + lane) / $per_block);
      for (int i = 0; i < $per_block; i++) units[lane + i] = unit(i);
    }
  } else {
    _Pragma("GCC unroll 1")
    for (int lane = 0; lane < $lanes; lane++) {
      const uint64_t position = at[lane], block = position / $per_block;
      if (lane == 0 || block != uint64_t(at[lane - 1]) / $per_block) compute(block);
      units[lane] = unit(position % $per_block);
    }
  }
  return $result;
}()""")


def cpp_unit(key: Any, offset: Any, position: Any, dtype: torch.dtype) -> Any:
    """The number in (0, 1] at a position of the stream. The key and the offset are the same for all lanes."""
    return ops.inline_asm_elementwise(key, offset, position, asm=_NAME, dtype=dtype)


def _generate(key: Any, offset: Any, position: Any, dtype: torch.dtype) -> str:
    kind, unit = _UNITS[dtype]
    if getattr(position, "is_vec", False):
        lanes, store = V.kernel.tiling_factor, f"{position}.store(at)"
        result = f"{V.kernel._get_vec_type(dtype)}::loadu(units)"
    else:
        lanes, store, result = 1, f"at[0] = {position}", "units[0]"
    code = _CODE.substitute(
        {"key": key, "offset": offset, "type": kind, "unit": unit, "per_block": numbers_per_block(dtype)},
        **{"lanes": lanes, "store": store, "result": result, "rounds": ROUNDS},
        **{f"step{i}": step for i, step in enumerate(KEY_STEPS)},
        **{f"multiplier{i}": multiplier for i, multiplier in enumerate(MULTIPLIERS)},
    )
    return " ".join(code.split())


def _teach(overrides: Any) -> None:
    inherited = overrides.inline_asm_elementwise

    def inline_asm_elementwise(self: Any, *inputs: Any, asm: str, **options: Any) -> Any:
        if asm != _NAME:
            return inherited(self, *inputs, asm=asm, **options)
        key, offset, position = inputs
        return _generate(key, offset, position, options["dtype"])

    overrides.inline_asm_elementwise = inline_asm_elementwise


_teach(CppOverrides)
_teach(CppVecOverrides)
