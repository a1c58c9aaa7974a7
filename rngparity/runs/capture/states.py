"""The generators' states, and their digests in the order of a row's columns. 0 stands for an absent one."""

import ctypes
import random
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from rngparity.generators.cuda import default_generators
from rngparity.generators.kinds import NUMPY_GLOBAL, PYTHON_GLOBAL, peek
from rngparity.runs.format.rows import NUMPY, PRIVATE, PYTHON, TORCH, digest

_digest = lru_cache(8)(digest)  # most states are as they were when last seen


class TorchStates(NamedTuple):
    cpu: bytes
    cuda: list[bytes]

    @classmethod
    def now(cls) -> "TorchStates":
        return cls(peek(torch.default_generator), list(map(peek, default_generators())))

    def moved_since(self, earlier: "TorchStates") -> list[bool]:
        """For the CPU and for CUDA."""
        return [self.cpu != earlier.cpu, bool(self._moved_devices(earlier))]

    def columns(self, other: "TorchStates") -> list[int]:
        """CUDA's is of the devices that moved between the two, so that ranks on other devices compare."""
        devices = self._moved_devices(other) or ([torch.cuda.current_device()] if self.cuda else [])
        return [_digest(self.cpu), sum(digest(self.cuda[device]) for device in devices) % 2**64]

    def _moved_devices(self, other: "TorchStates") -> list[int]:
        return [i for i, (a, b) in enumerate(zip(self.cuda, other.cuda, strict=False)) if a != b]


_TWISTER_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
_twister = (ctypes.c_char * _TWISTER_BYTES).from_address(id(PYTHON_GLOBAL) + object.__basicsize__)


def _python_state() -> int:
    """`getstate` makes 625 integers, so it is called only if the generator's own memory has changed."""
    if _TWISTER_BYTES < 624 * 4:  # this Python keeps the words elsewhere
        return digest(peek(PYTHON_GLOBAL))
    return _python_state_with(_twister.raw, getattr(PYTHON_GLOBAL, "gauss_next", None))


@lru_cache(1)
def _python_state_with(memory: bytes, cached_gaussian: float | None) -> int:
    return digest(peek(PYTHON_GLOBAL))


def other_states(private: Sequence[object]) -> dict[int, int]:
    """Of Python's generator, NumPy's, and the private ones together, by column."""
    own = digest(b"".join(map(peek, private))) if private else 0
    return {PYTHON: _python_state(), NUMPY: _digest(peek(NUMPY_GLOBAL)), PRIVATE: own}


States = tuple[TorchStates, dict[int, int]]
"""Torch's, and those of `other_states`."""


def moved_since(earlier: States, now: States) -> list[bool]:
    return [
        *now[0].moved_since(earlier[0]),
        *(state != earlier[1][column] for column, state in now[1].items()),
    ]


class Seedings(NamedTuple):
    """The states in which generators were left by their last seeding. `others` is by column."""

    torch: TorchStates | None = None
    others: Mapping[int, int] = {}

    @classmethod
    def just_made(cls, column: int) -> "Seedings":
        if column == TORCH:
            return cls(TorchStates.now())
        return cls(None, {column: other_states(())[column]})

    def then(self, later: "Seedings") -> "Seedings":
        return Seedings(later.torch or self.torch, {**self.others, **later.others})

    def over(self, states: States) -> States:
        """The states, with those that were seeded since in their place."""
        return self.torch or states[0], {**states[1], **self.others}


def key_state() -> int:
    """The place that the open `keyed` block has reached. Ranks with other rows of one batch differ in it."""
    blocks = sys.modules.get("rngparity.pinning.common.keyed_blocks")  # unimported, it has no block
    block = blocks and blocks.local.block
    if blocks is None or not isinstance(block, blocks.KeyedBlock):
        return 0
    first_row = getattr(getattr(block, "part", None), "start", 0)
    return digest(repr((block.key, block.draw, first_row)).encode())


SEEDERS = {TORCH: "torch.random:_manual_seed_impl", PYTHON: "random:seed", NUMPY: "numpy.random:seed"}
"""By column, the function through which a script seeds that generator."""
