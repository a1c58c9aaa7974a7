"""How Inductor's CPU kernels make numbers of a seed. That is private to torch, and known only here.

It serves only for guesses, each of which a replay must confirm.
"""

import numpy as np
import torch
from torch import Tensor

from rngparity.simulator import philox


def take_seed() -> int:
    """One for each draw, from the CPU generator."""
    limits = torch.iinfo(torch.int64)
    return int(torch.randint(limits.min, limits.max, (1,), device="cpu"))


def inductor_numbers(seed: int, count: int, *, normal: bool) -> Tensor:
    """Element i, in memory order, is made from the Philox block at offset i, under the seed's low half."""
    words = philox.block(seed % 2**32, np.arange(count), 0) & np.uint64(2**31 - 1)
    units = torch.from_numpy(words.astype(np.float32) * np.float32(4.6566127342e-10))
    if not normal:
        return units[:, 0].contiguous()
    radius, angle = (-2 * (1 - units[:, 0]).log()).sqrt(), 2 * np.pi * (1 - units[:, 1]).double()
    return (radius * angle.cos()).float()
