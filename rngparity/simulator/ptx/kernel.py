"""Launch one PTX kernel in the C interpreter."""

import ctypes
import functools
import math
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
    OUTCOME["OUTSIDE_SHARED_MEMORY"]: "used an address outside its shared memory",
    OUTCOME["DEADLOCKED"]: "is deadlocked: its threads wait for each other",
    OUTCOME["STALLED"]: "is deadlocked or in an endless loop: no thread finishes",
    OUTCOME["OUT_OF_MEMORY"]: "needs more memory than the host has",
}


class Kernel:
    def __init__(self, ptx: str) -> None:
        module = parse(ptx)
        self.name = module.entry.name
        self._decoded = Decoder(module)
        self._template = self._decoded.table.finish()

    def launch(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: int,
        *,
        shared_bytes: int = 0,
        patience: int = PATIENCE,
    ) -> None:
        """Run to the end. `arguments` is the address of an array of pointers, as for cuLaunchKernel."""
        if not math.prod(grid) or not 1 <= math.prod(block) <= 1024:
            raise SimulatorError(f"kernel {self.name} cannot have the grid {grid} and the block {block}")
        launch = Launch.from_buffer_copy(self._template)
        launch.grid[:], launch.block[:] = grid, block
        launch.arguments, launch.patience = arguments, patience
        launch.shared_bytes += shared_bytes
        if outcome := _interpreter().run_kernel(ctypes.byref(launch)):
            operation = self._decoded.origins[launch.stopped_at]
            failure = "failed an assertion" if "__assertfail" in operation.operands else _FAILURES[outcome]
            raise SimulatorError(f"at `{' '.join(str(operation).split())}`, kernel {self.name} {failure}")


@functools.cache
def _interpreter() -> ctypes.CDLL:
    return ctypes.CDLL(str(toolchain.build("interpreter.c", ["-fno-strict-aliasing"])))
