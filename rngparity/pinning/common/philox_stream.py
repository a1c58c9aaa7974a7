"""The published Philox stream, as the op `rngparity::philox`. Its numbers must never change.

tests/pinning/test_philox_stream.py holds the golden values.
"""

import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._triton import has_triton

from rngparity.pinning.common import philox_lanes

WORD = 0xFFFFFFFF
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
ROUNDS = 10

_NUMBERS_AT_ONCE_ON_A_CPU = 2**16  # the words of so many stay in the cache
_NUMBERS_AT_ONCE_ON_A_GPU = 2**22


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def numbers_per_block(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.float64 else 4


def signed_product(word: Any, multiplier: int) -> tuple[Any, Any]:
    """Its high and its low word, in signed 64-bit arithmetic that never overflows."""
    # The multiplier exceeds 2**31. Less 2**32, it gives the same low word, and the high one less `word`.
    product = word * (multiplier - 2**32)
    return (product >> 32) + word, product & WORD


def block(
    key: Any, offset: Any, subsequence: Any, product: Callable[[Any, int], tuple[Any, Any]] = signed_product
) -> tuple[Any, Any, Any, Any]:
    """Philox4x32-10. Ints, arrays or tensors will do."""
    a, b, c, d = offset & WORD, offset >> 32, subsequence & WORD, subsequence >> 32
    key0, key1 = key & WORD, key >> 32
    for _ in range(ROUNDS):
        (high0, low0), (high1, low1) = product(a, MULTIPLIERS[0]), product(c, MULTIPLIERS[1])
        a, b, c, d = high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0
        key0, key1 = (key0 + KEY_STEPS[0]) & WORD, (key1 + KEY_STEPS[1]) & WORD
    return a, b, c, d


def _units_of(words: Tensor, dtype: torch.dtype) -> Tensor:
    """Numbers in (0, 1]: a row of them for each block's row of words."""
    if dtype == torch.float64:
        return (words[:, 0::2] ^ (words[:, 1::2] << 21)).double().mul_(2.0**-53).add_(2.0**-54)
    return words.float().mul_(2.0**-32).add_(2.0**-33)


def _words(key: Any, offset: Any, blocks: Tensor) -> Tensor:
    if blocks.is_cpu:  # NumPy's ops are the quicker
        return torch.from_numpy(np.stack(block(key, offset, blocks.numpy()), -1))
    return torch.stack(block(key, offset, blocks), -1)


def _units(state: Tensor, draw: int, where: range | Tensor, dtype: torch.dtype) -> Tensor:
    """Those of a range of positions that starts a block, or those at any positions, in a flat tensor."""
    key, first = state.tolist() if state.is_cpu else state.unbind()
    per_block = numbers_per_block(dtype)
    if state.is_cpu and philox_lanes.library():
        units = state.new_empty(len(where), dtype=working_dtype(dtype))
        place = where.start // per_block if isinstance(where, range) else where
        philox_lanes.write_units(units, int(key), int(first) + draw, place, one=1)
        return units
    if isinstance(where, range):
        blocks = torch.arange(where.start // per_block, -(-where.stop // per_block), device=state.device)
        return _units_of(_words(key, first + draw, blocks), dtype).view(-1)[: len(where)]
    units = _units_of(_words(key, first + draw, where // per_block), dtype)
    return units.gather(1, (where % per_block)[:, None])[:, 0]


def _normal_pairs(units: Tensor) -> Tensor:
    radius, angle = units[0::2].log().mul_(-2).sqrt_(), units[1::2].frac() * (2 * math.pi)
    return torch.stack([radius * angle.sin(), radius * angle.cos()], -1)


def _numbers(state: Tensor, draw: int, where: range | Tensor, dtype: torch.dtype, normal: bool) -> Tensor:
    if not normal:
        return _units(state, draw, where, dtype).to(dtype).frac_()  # 1 becomes 0
    if isinstance(where, range):
        pairs = range(where.start, where.stop + where.stop % 2)
        return _normal_pairs(_units(state, draw, pairs, dtype)).view(-1)[: len(where)]
    normals = _normal_pairs(_units(state, draw, torch.stack([where & -2, where | 1], -1).view(-1), dtype))
    return normals.gather(1, (where & 1)[:, None])[:, 0]


def uniforms_in_pieces(state: Tensor, draw: int, count: int) -> Iterator[tuple[slice, Tensor]]:
    """A draw's float32 uniforms on the CPU, in pieces that stay in the threads' caches."""
    step = _NUMBERS_AT_ONCE_ON_A_CPU * torch.get_num_threads()
    for start in range(0, count, step):
        stop = min(start + step, count)
        yield slice(start, stop), _units(state, draw, range(start, stop), torch.float32).frac_()


@cache
def _triton_writer() -> Callable[..., None] | None:
    """Triton builds its launchers with a C compiler."""
    if not (has_triton() and any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))):
        return None
    from rngparity.pinning.common.philox_triton import write_numbers

    return write_numbers


def _filled(result: Tensor, state: Tensor, draw: int, positions: Tensor | None, normal: bool) -> Tensor:
    dtype, count = result.dtype, result.numel()
    if state.is_cuda and count and (write_numbers := _triton_writer()):
        write_numbers(result, state.contiguous(), draw, positions, normal)
    elif state.is_cpu and not normal and dtype == working_dtype(dtype) and philox_lanes.library():
        key, first = state.tolist()
        philox_lanes.write_units(result, key, first + draw, 0 if positions is None else positions, one=0)
    else:
        step = _NUMBERS_AT_ONCE_ON_A_CPU if state.is_cpu else _NUMBERS_AT_ONCE_ON_A_GPU
        for start in range(0, count, step):
            stop = min(start + step, count)
            where = range(start, stop) if positions is None else positions.view(-1)[start:stop]
            result.view(-1)[start:stop] = _numbers(state, draw, where, dtype, normal)
    return result


def _philox(state: Tensor, draw: int, shape: Sequence[int], dtype: torch.dtype, normal: bool) -> Tensor:
    return _filled(state.new_empty(shape, dtype=dtype), state, draw, None, normal)


def _philox_at(state: Tensor, draw: int, positions: Tensor, dtype: torch.dtype, normal: bool) -> Tensor:
    at = positions.to(state.device, torch.int64).contiguous()
    return _filled(state.new_empty(positions.shape, dtype=dtype), state, draw, at, normal)


# Inductor's caches know an op by its name alone, so the name changes with the code that lowers it.
_LOWERING = (Path(__file__).parents[1] / "dynamo" / "inductor.py").read_bytes()
_OVERLOAD = f"r{zlib.crc32(_LOWERING):08x}"
_NAME = f"rngparity::philox.{_OVERLOAD}"

torch.library.define(
    _NAME, "(Tensor state, int draw, SymInt[] shape, ScalarType dtype, bool normal) -> Tensor"
)
torch.library.impl(_NAME, "default", torch.compiler.disable(_philox))
torch.library.register_fake(
    _NAME, lambda state, draw, shape, dtype, normal: state.new_empty(shape, dtype=dtype)
)

philox = getattr(torch.ops.rngparity.philox, _OVERLOAD)
"""Uniforms on [0, 1), or standard normals in float32 or float64, on the device of `state`.

`state` holds the key and the offset of draw 0, as two int64s.
"""

_NAME_AT = f"rngparity::philox_at.{_OVERLOAD}"
torch.library.define(
    _NAME_AT, "(Tensor state, int draw, Tensor positions, ScalarType dtype, bool normal) -> Tensor"
)
torch.library.impl(_NAME_AT, "default", torch.compiler.disable(_philox_at))
torch.library.register_fake(
    _NAME_AT, lambda state, draw, positions, dtype, normal: state.new_empty(positions.shape, dtype=dtype)
)

philox_at = getattr(torch.ops.rngparity.philox_at, _OVERLOAD)
"""The same numbers, at these row-major positions of the draw."""
