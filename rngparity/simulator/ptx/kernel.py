"""Launch one PTX kernel in the C interpreter."""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence

from rngparity.simulator import toolchain
from rngparity.simulator.errors import SimulatorError
from rngparity.simulator.ptx.decoder import Decoder
from rngparity.simulator.ptx.parser import parse
from rngparity.simulator.ptx.table import OUTCOME, Launch

# Loop iterations, over all threads, that may pass with no thread finishing.
PATIENCE = 2**27

_FAILURES = {
    OUTCOME["REFUSED"]: "reached a PTX instruction that the simulated device does not model",
    OUTCOME["MISALIGNED"]: "used a misaligned address",
    OUTCOME["UNMAPPED"]: "made an illegal memory access: the address lies in no memory of the device",
    OUTCOME["OUTSIDE_SHARED_MEMORY"]: "used an address outside its shared memory",
    OUTCOME["DEADLOCKED"]: "is deadlocked: its threads wait for each other",
    OUTCOME["STALLED"]: "is deadlocked or in an endless loop: no thread finishes",
    OUTCOME["OUT_OF_MEMORY"]: "needs more memory than the host has",
}


class Kernel:
    def __init__(self, ptx: str) -> None:
        module = parse(ptx)
        self.name = module.entry.name
        self._argument_bytes = [each.item_bytes * each.count for each in module.entry.parameters]
        self._decoded = Decoder(module)
        self._template = self._decoded.table.finish()

    def launch(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: int,
        *,
        shared_bytes: int = 0,
        memory: Sequence[tuple[int, int]] | None = None,
        patience: int = PATIENCE,
    ) -> None:
        """Run to the end.

        Args:
            arguments: The address of an array of pointers, as for cuLaunchKernel.
            memory: The start and end of each piece of global memory that it may touch. None allows all.
        """
        if not math.prod(grid) or not 1 <= math.prod(block) <= 1024:
            raise SimulatorError(f"kernel {self.name} cannot have the grid {grid} and the block {block}")
        launch = Launch.from_buffer_copy(self._template)
        launch.grid[:], launch.block[:] = grid, block
        launch.arguments, launch.patience = arguments, patience
        launch.shared_bytes += shared_bytes
        mapped = [(0, 2**64 - 1)] if memory is None else sorted([*memory, *self._own_memory(arguments)])
        launch.mapped = b"".join(struct.pack("=QQ", *each) for each in mapped or [(0, 0)])
        launch.mapped_count = len(mapped)
        if outcome := _interpreter().run_kernel(ctypes.byref(launch)):
            operation = self._decoded.origins[launch.stopped_at]
            failure = "failed an assertion" if "__assertfail" in operation.operands else _FAILURES[outcome]
            raise SimulatorError(f"at `{' '.join(str(operation).split())}`, kernel {self.name} {failure}")

    def _own_memory(self, arguments: int) -> list[tuple[int, int]]:
        """Its arguments, and the variables of its module."""
        pointers = ctypes.cast(arguments, ctypes.POINTER(ctypes.c_uint64))
        pieces = [(pointers[index], size) for index, size in enumerate(self._argument_bytes)]
        pieces += [(ctypes.addressof(each), len(each)) for each in self._decoded.table.global_memory]
        return [(start, start + size) for start, size in pieces]


@functools.cache
def _interpreter() -> ctypes.CDLL:
    return ctypes.CDLL(str(toolchain.build("interpreter.c", ["-fno-strict-aliasing"])))
