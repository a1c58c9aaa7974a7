"""The published Philox stream, as the op `rngparity::philox`. Its numbers must never change.

tests/pinning/test_philox_stream.py holds the golden values.
"""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

WORD = 0xFFFFFFFF
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
ROUNDS = 10

_BLOCKS_AT_ONCE_ON_A_CPU = 2**14  # the words of so many blocks stay in the cache
_BLOCKS_AT_ONCE_ON_A_GPU = 2**20


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def numbers_per_block(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.float64 else 4


def block(key: Any, offset: Any, subsequence: Any) -> tuple[Any, Any, Any, Any]:
    """Philox4x32-10, in signed 64-bit arithmetic that never overflows: ints, arrays or tensors will do."""
    a, b, c, d = offset & WORD, offset >> 32, subsequence & WORD, subsequence >> 32
    key0, key1 = key & WORD, key >> 32
    for _ in range(ROUNDS):
        # Both multipliers exceed 2**31. Less 2**32, they give the same low word and a high one less `a`.
        p, q = a * (MULTIPLIERS[0] - 2**32), c * (MULTIPLIERS[1] - 2**32)
        a, b, c, d = ((q >> 32) + c) ^ b ^ key0, q & WORD, ((p >> 32) + a) ^ d ^ key1, p & WORD
        key0, key1 = (key0 + KEY_STEPS[0]) & WORD, (key1 + KEY_STEPS[1]) & WORD
    return a, b, c, d


def _words_on_cpu(key: int, offset: int, start: int, stop: int) -> Tensor:
    return torch.from_numpy(np.stack(block(key, offset, np.arange(start, stop, dtype=np.int64)), -1))


def _numbers(words: Tensor, dtype: torch.dtype, normal: bool) -> Tensor:
    if dtype == torch.float64:
        units = (words[:, 0::2] ^ (words[:, 1::2] << 21)).double().mul_(2.0**-53).add_(2.0**-54)
    else:
        units = words.float().mul_(2.0**-32).add_(2.0**-33)
    if not normal:
        return units.to(dtype).frac_()  # 1 becomes 0
    radius, angle = units[:, 0::2].log().mul_(-2).sqrt_(), units[:, 1::2].frac() * (2 * math.pi)
    return torch.stack([radius * angle.sin(), radius * angle.cos()], -1)


def _philox(state: Tensor, draw: int, shape: Sequence[int], dtype: torch.dtype, normal: bool) -> Tensor:
    result = state.new_empty(shape, dtype=dtype)
    flat, per_block = result.view(-1), numbers_per_block(dtype)
    key, first = state.tolist() if state.is_cpu else state.unbind()
    blocks = -(-len(flat) // per_block)
    step = _BLOCKS_AT_ONCE_ON_A_CPU if state.is_cpu else _BLOCKS_AT_ONCE_ON_A_GPU
    for start in range(0, blocks, step):
        stop = min(start + step, blocks)
        if state.is_cpu:
            words = _words_on_cpu(int(key), int(first) + draw, start, stop)
        else:
            words = torch.stack(block(key, first + draw, torch.arange(start, stop, device=state.device)), -1)
        part = flat[start * per_block : stop * per_block]
        part.copy_(_numbers(words, dtype, normal).view(-1)[: len(part)])
    return result


def _philox_at(state: Tensor, draw: int, positions: Tensor, dtype: torch.dtype, normal: bool) -> Tensor:
    result = state.new_empty(positions.shape, dtype=dtype)
    key, first = state.tolist() if state.is_cpu else state.unbind()
    per_block, step = (
        numbers_per_block(dtype),
        _BLOCKS_AT_ONCE_ON_A_CPU if state.is_cpu else _BLOCKS_AT_ONCE_ON_A_GPU,
    )
    for part, at in zip(result.view(-1).split(step), positions.reshape(-1).split(step), strict=True):
        words = torch.stack(block(key, first + draw, at // per_block), -1)
        numbers = _numbers(words, dtype, normal).view(len(at), per_block)
        part.copy_(numbers.gather(1, (at % per_block)[:, None])[:, 0])
    return result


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
