"""A copy of the memory behind a captured tensor, to see whether a run has written to it and to undo that."""

import torch
from torch import Tensor

from rngparity.core.shelf import Shelved
from rngparity.tracing.flow import local_of

_PIECE = 2**24
"""In bytes. No more than this of a GPU's memory is on its way to or from the host at a time."""


class SavedMemory:
    """Every byte is compared, since a write through `.data` or by a kernel leaves no other trace.

    Putting them back does not disturb the tensor's version counter.
    """

    def __init__(self, tensor: Tensor) -> None:
        local: Tensor = local_of(tensor)
        self._subclass: tuple[Tensor, Tensor] | None = None  # whose data may lie anywhere
        self._pieces: list[tuple[Tensor, Shelved]] = []
        if type(local) not in (Tensor, torch.nn.Parameter):
            self._subclass = local.data, local.data.clone()
        elif local.untyped_storage().nbytes():
            octets = torch.empty(0, dtype=torch.uint8, device=local.device).set_(local.untyped_storage())
            self._pieces = [(now, Shelved.copy_of(now)) for now in octets.split(_PIECE)]

    @property
    def is_written(self) -> bool:
        if self._subclass is not None:
            return not torch.equal(*self._subclass)
        return not all(_exists(now) and before.has_bytes(now) for now, before in self._pieces)

    def put_back(self) -> None:
        if self._subclass is not None and self.is_written:
            Tensor.copy_(*self._subclass)
        for now, before in self._pieces:
            if not _exists(now):
                now.untyped_storage().resize_(_end_of(now))
            if not before.has_bytes(now):
                with torch.inference_mode(now.is_inference()):  # it may have been saved in that mode
                    now.copy_(before.load())


def _end_of(octets: Tensor) -> int:
    return int(octets.storage_offset()) + len(octets)


def _exists(octets: Tensor) -> bool:
    """A program may shrink a storage, and what lay beyond its new end must not be read."""
    return _end_of(octets) <= octets.untyped_storage().nbytes()
