"""Giving freed memory back to the system.

The small things that a check keeps of each run land in the holes that its large tensors have left, and so
glibc's heap would grow with the number of runs.
"""

import ctypes
import sys

_BETWEEN_TRIMS = 2**25
"""In bytes. The next run pays to get the memory again, so small programs must not pay each time."""

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_freed = 0


def note_freed(size: int) -> None:
    global _freed
    _freed += size


def trim_if_due() -> None:
    """Call it between runs, when the least is in use. It changes no setting of the allocator."""
    global _freed
    if _malloc_trim is not None and _freed >= _BETWEEN_TRIMS:
        _freed = 0
        _malloc_trim(ctypes.c_size_t(0))
