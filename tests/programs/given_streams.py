"""An oracle for the fusion lowering: nvFuser's Philox streams in NumPy, and a function run on them."""

import math

import numpy as np
import torch
from torch.overrides import TorchFunctionMode


def philox(key, offset, subsequences):
    """Philox4x32-10: four words for each subsequence."""
    low, shift = np.uint64(0xFFFFFFFF), np.uint64(32)
    subsequences = np.asarray(subsequences, np.uint64)
    offsets = np.full_like(subsequences, offset)
    a, b, c, d = offsets & low, offsets >> shift, subsequences & low, subsequences >> shift
    for turn in range(10):
        k0 = np.uint64((key + turn * 0x9E3779B9) % 2**32)
        k1 = np.uint64(((key >> 32) + turn * 0xBB67AE85) % 2**32)
        p, q = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (q >> shift) ^ b ^ k0, q & low, (p >> shift) ^ d ^ k1, p & low
    return np.stack([a, b, c, d], -1)


def _units(seed, offset, shape):
    words = philox(seed, offset, range(math.ceil(math.prod(shape) / 4)))
    return torch.from_numpy(words.astype(np.float32)) * 2.0**-32 + 2.0**-33


def uniform(seed, offset, shape):
    return (_units(seed, offset, shape) % 1).flatten()[: math.prod(shape)].reshape(shape)


def normal(seed, offset, shape):
    first, second = _units(seed, offset, shape).reshape(-1, 2).unbind(1)
    radius, angle = (-2 * first.log()).sqrt(), 2 * math.pi * second
    pairs = torch.stack([radius * angle.sin(), radius * angle.cos()], 1)
    return pairs.flatten()[: math.prod(shape)].reshape(shape)


class _Streams(TorchFunctionMode):
    def __init__(self, seed, offsets):
        super().__init__()
        self.seed, self.offsets = seed, list(offsets)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.rand_like:
            return uniform(self.seed, self.offsets.pop(0), args[0].shape)
        if func is torch.randn_like:
            return normal(self.seed, self.offsets.pop(0), args[0].shape)
        if func is torch.nn.functional.dropout:
            keep = 1 - kwargs["p"]
            return args[0] * (uniform(self.seed, self.offsets.pop(0), args[0].shape) < keep) / keep
        return func(*args, **(kwargs or {}))


def run_on_streams(program, seed, offsets):
    """The outputs of `program.fn` when its k-th draw gets nvFuser's stream at `offsets[k]`."""
    args = program.args
    with _Streams(seed, offsets) as streams:
        outputs = program.fn(*args)
    assert not streams.offsets, "the function made fewer draws than the program lists"
    return outputs


def agree(first, second):
    """Far looser than rounding in sums of 16 numbers, and far tighter than another stream."""
    return all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-4)
        for a, b in zip(first, second, strict=True)
    )
