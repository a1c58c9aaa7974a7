"""Bytes in an unlinked temporary file, which the system removes however the process ends."""

import ctypes
import os
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from zlib import crc32

import numpy as np

from rngparity.core.errors import HarnessError

_CHUNK = 2**18
"""A piece that is read and then compared stays in the processor's cache."""
_SAMPLED_BYTES = 509


class ScratchError(HarnessError):
    """The temporary file failed. It is a `HarnessError` so that no program or executor gets the blame."""


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ScratchError(
            f"rngparity keeps the large tensors of a check in a temporary file in {tempfile.tempdir}, and "
            f"cannot use it ({error.strerror or error}): free some space there, or set TMPDIR to another disk"
        ) from None


def memory_at(address: int, size: int) -> memoryview:
    """The caller must keep its owner alive. `Tensor.numpy` would forbid resizing the storage for good."""
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


class _File:
    """The file lasts for as long as an extent lies in it."""

    def __init__(self) -> None:
        file = tempfile.TemporaryFile(prefix="rngparity-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.descriptor = file.fileno()
        self.extents: weakref.WeakValueDictionary[tuple[int, int], Extent] = weakref.WeakValueDictionary()
        self._end = 0
        self._free: dict[int, list[int]] = defaultdict(list)  # by size, since every run has the same sizes

    def allot(self, extent: "Extent", size: int) -> int:
        free = self._free[size]
        offset = free.pop() if free else self._end
        self._end = max(self._end, offset + size)
        weakref.finalize(extent, free.append, offset)
        return offset


_lock = threading.Lock()
_files: weakref.WeakValueDictionary[int, _File] = weakref.WeakValueDictionary()  # a fork gets its own


class Extent:
    """A stretch of the file, made by `stored`. It never changes, and its place is reused once it is gone."""

    def __init__(self, file: _File, data: memoryview) -> None:
        self._file, self.size = file, len(data)
        self._offset, done = file.allot(self, self.size), 0
        while done < self.size:
            done += os.pwrite(file.descriptor, data[done:], self._offset + done)

    def read_into(self, target: memoryview, start: int = 0) -> None:
        done = 0
        with _explained():
            while done < len(target):
                count = os.preadv(self._file.descriptor, [target[done:]], self._offset + start + done)
                if not count:
                    raise OSError("it has been cut short")
                done += count

    def equals(self, data: memoryview) -> bool:
        if len(data) != self.size:
            return False
        piece = bytearray(min(_CHUNK, self.size))
        for start in range(0, self.size, _CHUNK):
            del piece[self.size - start :]
            self.read_into(memoryview(piece), start)
            if piece != data[start : start + _CHUNK]:  # a bytearray compares with `memcmp`
                return False
        return True


def stored(data: memoryview) -> Extent:
    """An extent that holds these bytes. A sample only finds a candidate to share: every byte is compared."""
    sample = np.frombuffer(data, np.uint8)[:: len(data) // _SAMPLED_BYTES | 1]
    key = len(data), crc32(sample.tobytes())
    with _lock, _explained():
        if (file := _files.get(os.getpid())) is None:
            file = _files[os.getpid()] = _File()
        extent = file.extents.get(key)
        if extent is None or not extent.equals(data):
            extent = file.extents[key] = Extent(file, data)
        return extent
