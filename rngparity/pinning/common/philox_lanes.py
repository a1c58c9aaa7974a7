"""The Philox stream's units from `philox_lanes.c`, which is built on first use."""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rngparity.simulator.toolchain import load_kernels


class _Stream(ctypes.Structure):
    _fields_ = (
        ("key", ctypes.c_uint64),
        ("offset", ctypes.c_uint64),
        ("is_double", ctypes.c_int),
        ("one", ctypes.c_double),
    )


@cache
def library() -> ctypes.CDLL | None:
    """None where it cannot be built, as on a machine with no C compiler."""
    if (loaded := load_kernels(Path(__file__).with_suffix(".c"))) is None:
        return None
    address, integer = ctypes.c_void_p, ctypes.c_int64
    loaded.fill.argtypes = address, integer, integer, ctypes.POINTER(_Stream), ctypes.c_int
    loaded.gather.argtypes = address, integer, address, ctypes.POINTER(_Stream), ctypes.c_int
    return loaded


def write_units(out: Tensor, key: int, offset: int, where: int | Tensor, *, one: float) -> None:
    """Fill `out` from the start of a block, or with the units at some positions. Both tensors are contiguous.

    Args:
        one: What a unit of 1 becomes.
    """
    loaded, stream = library(), _Stream(key, offset, out.dtype == torch.float64, one)
    assert loaded is not None
    function, place = (loaded.fill, where) if isinstance(where, int) else (loaded.gather, where.data_ptr())
    function(out.data_ptr(), out.numel(), place, stream, torch.get_num_threads())
