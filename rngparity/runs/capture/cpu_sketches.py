"""The fingerprints of `sketches`, from `cpu_sketches.c`, which is built on first use.

Between a step's large ops the caches are cold, so even the smallest op of torch's takes tens of microseconds.
The usual tensors are read here with none.
"""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rngparity.runs.capture.sketches import (
    FOLD,
    MOST_ROWS,
    Sketcher,
    buckets,
    random_signs,
    random_words,
    sum_of_bits,
)
from rngparity.runs.capture.tensors import addresses_of
from rngparity.simulator.toolchain import load_kernels


class _Workspace(ctypes.Structure):
    _fields_ = (
        ("signs", ctypes.c_float * MOST_ROWS),
        ("words", ctypes.c_int64 * MOST_ROWS),
        ("lanes", ctypes.c_float * FOLD**2),
        ("sketch", ctypes.c_float * FOLD),
    )


@cache
def library() -> ctypes.CDLL | None:
    """None where it cannot be built, as on a machine with no C compiler."""
    if (loaded := load_kernels(Path(__file__).with_suffix(".c"))) is None:
        return None
    address, integer = ctypes.c_void_p, ctypes.c_int
    loaded.sketch.argtypes = address, address, integer, integer, integer, integer
    loaded.sketch.restype = ctypes.c_uint32
    for function in loaded.digest_float32, loaded.digest_int64:
        function.argtypes, function.restype = (address, address, ctypes.c_int64), ctypes.c_uint64
    return loaded


class CpuSketcher:
    """A `Sketcher` whose results are the bytes of its tensors. A sketch is summed in another order."""

    def __init__(self, loaded: ctypes.CDLL) -> None:
        self._library, self._workspace = loaded, _Workspace()
        self._workspace.signs[:], self._workspace.words[:] = random_signs(), random_words()
        self._address = ctypes.addressof(self._workspace)
        self._sketch = memoryview(self._workspace).cast("B")[_Workspace.sketch.offset :]
        self._by_torch = cache(lambda: Sketcher(torch.device("cpu")))

    def sketch(
        self, tensors: Sequence[Tensor], width: int, *, with_checksum: bool, may_be_masked: bool
    ) -> tuple[bytes, bytes]:
        sketches, checksum = b"", 0
        for bucket in buckets(tensors):
            plain = [_as_plain_float32(each) for each in bucket]
            addresses, lengths = [each.data_ptr() for each in plain], [each.numel() for each in plain]
            sketch, bits = self.sketch_at(addresses, lengths, width, may_be_masked)
            sketches += sketch
            checksum += int.from_bytes(bits, "little")
            if with_checksum:
                checksum += sum(int(sum_of_bits(each)) for each in bucket if each.dtype is torch.float64)
        if len(sketches) > 4 * width:
            rows = torch.frombuffer(bytearray(sketches), dtype=torch.float32)
            sketches = self._by_torch().folded(rows, width).numpy().tobytes()
        return sketches, (checksum % 2**32).to_bytes(4, "little")

    def digest(self, tensor: Tensor) -> bytes | Tensor:
        length = tensor.numel()
        if addresses := addresses_of([tensor], torch.float32):
            found: int = self._library.digest_float32(self._address, addresses[0], length)
        elif length < MOST_ROWS**2 and (addresses := addresses_of([tensor], torch.int64)):
            found = self._library.digest_int64(self._address, addresses[0], length)
        else:
            return self._by_torch().digest(tensor)
        return found.to_bytes(8, "little")

    def sketch_at(
        self, addresses: list[int], lengths: list[int], width: int, may_be_masked: bool
    ) -> tuple[bytes, bytes]:
        """Of plain float32 values that make one bucket, with their checksum."""
        spans, threads = array("q", addresses + lengths), torch.get_num_threads()
        checksum: int = self._library.sketch(
            self._address, spans.buffer_info()[0], len(lengths), width, may_be_masked, threads
        )
        return self._sketch[: 4 * width].tobytes(), checksum.to_bytes(4, "little")


def _as_plain_float32(tensor: Tensor) -> Tensor:
    if addresses_of([tensor], torch.float32):
        return tensor
    return torch.empty(tensor.shape, dtype=torch.float32, device="cpu").copy_(tensor)
