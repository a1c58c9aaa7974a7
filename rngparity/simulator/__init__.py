"""A simulated CUDA device, on which the real nvFuser, Triton and Inductor run without a GPU.

Importing this package does not import torch: `install` has to come first.
"""

import os
import sys
from importlib.util import find_spec

from rngparity.simulator.errors import SimulatorError, UnmodelledDrawWarning
from rngparity.simulator.toolchain import unavailable_reason

__all__ = [
    "DEVICE_NAME",
    "SimulatorError",
    "UnmodelledDrawWarning",
    "install",
    "is_installed",
    "seconds_in_kernels",
    "take_unmodelled_draws",
    "unavailable_reason",
]

DEVICE_NAME = "simulated H100"
MAX_DEVICES = 8

_installed = False


def install(devices: int = 1) -> None:
    """Make `devices` simulated devices this process's only CUDA devices, for the rest of its life.

    Call it before torch is imported. It imports torch, and leaves torch's CUDA state uninitialised.
    """
    global _installed
    if _installed:
        raise SimulatorError("the simulated device is already installed in this process")
    if "torch" in sys.modules:
        raise SimulatorError(
            "the simulated device must be installed before torch is imported: "
            "call install() first in a fresh process, or use `rngparity simulate SCRIPT.py`"
        )
    if not isinstance(devices, int) or not 1 <= devices <= MAX_DEVICES:
        raise SimulatorError(f"the number of simulated devices must be 1 to {MAX_DEVICES}, not {devices!r}")
    if reason := unavailable_reason():
        raise SimulatorError(reason)

    _configure_environment()
    from rngparity.simulator import runtime

    runtime.load(DEVICE_NAME, devices)
    from rngparity.simulator.eager import registration

    registration.register_host_kernels()
    if find_spec("triton"):
        from rngparity.simulator import triton_driver

        triton_driver.install()
    _installed = True


def is_installed() -> bool:
    """Whether this process's CUDA devices are simulated."""
    return _installed


def seconds_in_kernels() -> float:
    """The CPU time that this process has spent on decoding and interpreting PTX."""
    from rngparity.simulator import runtime

    return runtime.seconds_in_kernels


def take_unmodelled_draws() -> list[str]:
    """The eager random ops run since the last call whose numbers are not a GPU's, each named once."""
    if not _installed:
        return []
    from rngparity.simulator.eager import generators

    return generators.take_unmodelled()


def _configure_environment() -> None:
    # nvFuser must hand the driver PTX, not machine code, and report errors from the calling thread.
    disabled = [os.environ.get("NVFUSER_DISABLE"), "compile_to_sass", "parallel_compile"]
    os.environ["NVFUSER_DISABLE"] = ",".join(filter(None, disabled))
    # Triton's matrix products are to use `mma`, which the interpreter models, and not Hopper's `wgmma`.
    os.environ["DISABLE_MMA_V3"] = "1"
    # The allocator's other modes need a real driver's virtual memory.
    for name in "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF":
        os.environ.pop(name, None)
