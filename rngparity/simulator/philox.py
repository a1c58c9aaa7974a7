"""NumPy models of the Philox4x32-10 streams of nvFuser, Triton and eager CUDA.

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


def eager_bits(
    seed: int, offset: int, n: int, bits: int, max_grid: int = H100_MAX_GRID
) -> NDArray[np.uint64]:
    """The 32 or 64 bits from which eager CUDA makes each integer, in memory order."""
    words = _eager_words(seed, offset, n, eager_blocks_used(n, f"float{bits}", max_grid), max_grid)
    return _eager_order(words if bits == 32 else words[..., 0::2] << _32 | words[..., 1::2], n)


def eager_dropout_unit(
    seed: int, offset: int, n: int, width: int, max_grid: int = H100_MAX_GRID, *, whole_blocks: bool = True
) -> Floats:
    """The float32 numbers in (0, 1] that eager CUDA's dropout holds against its keep probability.

    Args:
        width: How many neighbours a thread takes at once. Above 1 the result is in memory order, and
            otherwise in row-major order.
        whole_blocks: With a width of 2, a block serves two turns of a thread. Otherwise half goes unused.
    """
    threads = _eager_threads(n, max_grid)
    turns, per_block = -(-n // (threads * width)), 2 if width == 2 and not whole_blocks else 4
    words = _eager_words(seed, offset, -(-n // width), -(-turns * width // per_block), max_grid, threads)
    by_thread = _units(words[..., :per_block], np.float32).transpose(1, 0, 2).reshape(words.shape[1], -1)
    return by_thread[:, : turns * width].reshape(-1, turns, width).transpose(1, 0, 2).ravel()[:n]


def eager_dropout_blocks_used(n: int, width: int, max_grid: int = H100_MAX_GRID) -> int:
    per_turn = max(width, 4)
    return -(-n // (_eager_threads(n, max_grid) * per_turn)) * per_turn // 4


def eager_coin_unit(seed: int, offset: int, n: int) -> Floats:
    """The numbers in (0, 1] that eager CUDA holds against a tensor of probabilities."""
    return _nvfuser_units(seed, offset, n, np.float32).ravel()[:n]


def triton_rand(seed: int, n: int, *, whole_blocks: bool = False) -> Floats:
    """`tl.rand(seed, tl.arange(0, n))` or, with `whole_blocks`, the four results of `tl.rand4x` in turn."""
    words = block(seed, np.arange(-(-n // 4) if whole_blocks else n), 0)
    return _triton_units(words.ravel()[:n] if whole_blocks else words[:, 0])


def triton_randn(seed: int, n: int, *, whole_blocks: bool = False) -> Floats:
    """The same for `tl.randn` and `tl.randn4x`."""
    units = _triton_units(block(seed, np.arange(-(-n // 4) if whole_blocks else n), 0))
    units[:, 0::2] = np.maximum(units[:, 0::2], np.float32(1e-7))
    normals = _box_muller(units)[:, [1, 0, 3, 2]]  # here the cosine comes first
    return normals.ravel()[:n] if whole_blocks else normals[:, 0].copy()


def triton_bits(seed: int, n: int) -> NDArray[np.uint64]:
    """The 64 bits from which Inductor's Triton kernels make each integer."""
    words = block(seed, np.arange(n), 0)
    return words[:, 0] | words[:, 1] << _32


def _triton_units(words: NDArray[np.uint64]) -> Floats:
    magnitudes = np.where(words >> np.uint64(31), ~words & _LOW, words)
    return magnitudes.astype(np.float32) * np.float32(4.6566127342e-10)


def eager_blocks_used(n: int, dtype: DTypeLike = np.float32, max_grid: int = H100_MAX_GRID) -> int:
    """How far an eager draw of `n` numbers moves the offset."""
    return -(-n // (_eager_threads(n, max_grid) * _numbers_per_block(dtype)))


def _nvfuser_units(seed: int, offset: int, n: int, dtype: DTypeLike) -> Floats:
    return _units(block(seed, offset, np.arange(-(-n // _numbers_per_block(dtype)))), dtype)


def _eager_threads(n: int, max_grid: int) -> int:
    return _EAGER_BLOCK_SIZE * min(max(-(-n // _EAGER_BLOCK_SIZE), 1), max_grid)


def _eager_words(
    seed: int, offset: int, n: int, rounds: int, max_grid: int, threads: int | None = None
) -> NDArray[np.uint64]:
    """By round, thread and component: each thread has a subsequence, and takes a block each round."""
    offsets = np.uint64(offset) + np.arange(rounds, dtype=np.uint64)
    return block(seed, offsets[:, None], np.arange(min(n, threads or _eager_threads(n, max_grid))))


def _eager_units(seed: int, offset: int, n: int, dtype: DTypeLike, max_grid: int) -> Floats:
    return _units(_eager_words(seed, offset, n, eager_blocks_used(n, dtype, max_grid), max_grid), dtype)


def _eager_order(values: NDArray[Any], n: int) -> NDArray[Any]:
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
