"""NumPy models of the Philox4x32-10 streams of nvFuser and of eager CUDA.

Every `offset` here counts blocks of four words: it is a torch generator's offset / 4.
Uniforms are exact. Normals use NumPy's log, sin and cos, so they match a GPU's only to a tolerance.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Floats = NDArray[np.floating[Any]]

# The most blocks that eager launches for a draw: SMs * (threads per SM / 256).
H100_MAX_GRID = 132 * 8
A100_MAX_GRID = 108 * 8

_EAGER_BLOCK_SIZE = 256
_LOW, _32 = np.uint64(0xFFFFFFFF), np.uint64(32)
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def block(seed: int, offset: ArrayLike, subsequence: ArrayLike) -> NDArray[np.uint64]:
    """The four 32-bit words at each counter, along a new last axis. The arguments broadcast."""
    low, high = np.broadcast_arrays(np.asarray(offset, np.uint64), np.asarray(subsequence, np.uint64))
    a, b, c, d = low & _LOW, low >> _32, high & _LOW, high >> _32
    for step in range(10):
        key0 = np.uint64((seed + step * _KEY_STEPS[0]) % 2**32)
        key1 = np.uint64(((seed >> 32) + step * _KEY_STEPS[1]) % 2**32)
        p, q = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (q >> _32) ^ b ^ key0, q & _LOW, (p >> _32) ^ d ^ key1, p & _LOW
    return np.stack([a, b, c, d], -1)


def nvfuser_uniform(seed: int, offset: int, n: int, dtype: DTypeLike = np.float32) -> Floats:
    """The stream of one of nvFuser's draws from [0, 1), in row-major order."""
    return _below_one(_nvfuser_units(seed, offset, n, dtype)).ravel()[:n]


def nvfuser_normal(seed: int, offset: int, n: int, dtype: DTypeLike = np.float32) -> Floats:
    """The stream of one of nvFuser's standard normal draws, in row-major order."""
    return _box_muller(_below_one(_nvfuser_units(seed, offset, n, dtype))).ravel()[:n]


def eager_unit(
    seed: int, offset: int, n: int, dtype: DTypeLike = np.float32, max_grid: int = H100_MAX_GRID
) -> Floats:
    """The numbers in (0, 1] from which eager CUDA makes a uniform draw, in memory order."""
    return _eager_order(_eager_units(seed, offset, n, dtype, max_grid), n)


def eager_rand(
    seed: int, offset: int, n: int, dtype: DTypeLike = np.float32, max_grid: int = H100_MAX_GRID
) -> Floats:
    """`torch.rand(n, device="cuda")`."""
    return _below_one(eager_unit(seed, offset, n, dtype, max_grid))


def eager_randn(
    seed: int, offset: int, n: int, dtype: DTypeLike = np.float32, max_grid: int = H100_MAX_GRID
) -> Floats:
    """`torch.randn(n, device="cuda")`."""
    return _eager_order(_box_muller(_eager_units(seed, offset, n, dtype, max_grid)), n)


def eager_blocks_used(n: int, dtype: DTypeLike = np.float32, max_grid: int = H100_MAX_GRID) -> int:
    """How far an eager draw of `n` numbers moves the offset."""
    return -(-n // (_eager_threads(n, max_grid) * _numbers_per_block(dtype)))


def _nvfuser_units(seed: int, offset: int, n: int, dtype: DTypeLike) -> Floats:
    return _units(block(seed, offset, np.arange(-(-n // _numbers_per_block(dtype)))), dtype)


def _eager_threads(n: int, max_grid: int) -> int:
    return _EAGER_BLOCK_SIZE * min(max(-(-n // _EAGER_BLOCK_SIZE), 1), max_grid)


def _eager_units(seed: int, offset: int, n: int, dtype: DTypeLike, max_grid: int) -> Floats:
    """By round, thread and component: each thread has a subsequence, and takes a block each round."""
    offsets = np.uint64(offset) + np.arange(eager_blocks_used(n, dtype, max_grid), dtype=np.uint64)
    return _units(block(seed, offsets[:, None], np.arange(min(n, _eager_threads(n, max_grid)))), dtype)


def _eager_order(values: Floats, n: int) -> Floats:
    return values.transpose(0, 2, 1).ravel()[:n]


def _numbers_per_block(dtype: DTypeLike) -> int:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"Philox streams are modelled for float32 and float64, not {np.dtype(dtype)}")
    return 16 // np.dtype(dtype).itemsize


def _units(words: NDArray[np.uint64], dtype: DTypeLike) -> Floats:
    """Numbers in (0, 1]: a float32 from each word, or a float64 from each pair."""
    if np.dtype(dtype) == np.float32:
        return words.astype(np.float32) * np.float32(2.0**-32) + np.float32(2.0**-33)
    return (words[..., 0::2] ^ (words[..., 1::2] << np.uint64(21))).astype(np.float64) * 2.0**-53 + 2.0**-54


def _below_one(units: Floats) -> Floats:
    return np.where(units == 1, units.dtype.type(0), units)


def _box_muller(units: Floats) -> Floats:
    """Each pair of components gives a radius and an angle: the sine comes first, then the cosine."""
    number = units.dtype.type
    with np.errstate(divide="ignore"):  # nvFuser can take the logarithm of 0
        radius = np.sqrt(number(-2) * np.log(units[..., 0::2]))
    angle = units[..., 1::2] * number(2 * np.pi)
    return np.stack([radius * np.sin(angle), radius * np.cos(angle)], -1).reshape(units.shape)
