"""Digests of the generators' states, in the order of a row's columns. 0 stands for one that is absent."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

from rngparity.generators.cuda import default_generators
from rngparity.generators.kinds import NUMPY_GLOBAL, PYTHON_GLOBAL, peek
from rngparity.runs.format.rows import digest


class TorchStates(NamedTuple):
    cpu: int
    cuda: list[int]

    @classmethod
    def now(cls) -> "TorchStates":
        return cls(digest(peek(torch.default_generator)), [digest(peek(g)) for g in default_generators()])

    def moved_since(self, earlier: "TorchStates") -> list[bool]:
        """For the CPU and for CUDA."""
        return [self.cpu != earlier.cpu, bool(self._moved_devices(earlier))]

    def columns(self, other: "TorchStates") -> list[int]:
        """CUDA's is of the devices that moved between the two, so that ranks on other devices compare."""
        devices = self._moved_devices(other) or ([torch.cuda.current_device()] if self.cuda else [])
        return [self.cpu, sum(self.cuda[device] for device in devices) % 2**64]

    def _moved_devices(self, other: "TorchStates") -> list[int]:
        return [i for i, (a, b) in enumerate(zip(self.cuda, other.cuda, strict=False)) if a != b]


def other_states(private: Sequence[object]) -> list[int]:
    """Of Python's generator, NumPy's, and the private ones together."""
    own = digest(b"".join(map(peek, private))) if private else 0
    return [digest(peek(PYTHON_GLOBAL)), digest(peek(NUMPY_GLOBAL)), own]


def key_state() -> int:
    """The place that the open `keyed` block has reached. Ranks with other rows of one batch differ in it."""
    blocks = sys.modules.get("rngparity.pinning.common.keyed_blocks")  # unimported, it has no block
    block = blocks and blocks.local.block
    if blocks is None or not isinstance(block, blocks.KeyedBlock):
        return 0
    first_row = getattr(getattr(block, "part", None), "start", 0)
    return digest(repr((block.key, block.draw, first_row)).encode())
