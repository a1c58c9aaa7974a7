"""Triton on the simulated device. Its own compiler makes the PTX, and the interpreter stands in for ptxas and
the GPU. This file uses private names of Triton and Inductor.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._inductor import config
from triton.backends import Backend, backends
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import CudaDriver

from rngparity.simulator import runtime
from rngparity.simulator.errors import SimulatorError

INDUCTOR_SETTINGS = {
    "compile_threads": 1,  # Inductor's worker processes would have no simulated device
    "use_static_cuda_launcher": False,  # it loads machine code by itself
    # The device has no clock, so alternatives would be compiled for nothing.
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
    "shape_padding": False,
}
_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
_SCRATCH_POINTERS = 2  # they follow a kernel's own arguments


def install() -> None:
    backends["nvidia"] = Backend(_PtxBackend, _Driver)
    for name, value in INDUCTOR_SETTINGS.items():
        # An assignment would hold for this thread alone.
        config._config[name].default = value  # type: ignore[attr-defined]


class _PtxBackend(CUDABackend):  # type: ignore[misc]
    def make_cubin(self, ptx: str, *_: Any) -> bytes:
        return ptx.encode()

    def hash(self) -> str:
        """Triton's and Inductor's caches must never give these "binaries" to a real GPU."""
        return f"{super().hash()}-simulated"


class _Utilities:
    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
        """The module, the function, its registers, its spills and its most threads."""
        if binary.startswith(b"\x7fELF"):
            raise SimulatorError(f"kernel {name} was compiled in another process: leave compile_threads at 1")
        return name, binary, 32, 0, 1024

    def unload_module(self, module: str) -> None:
        pass

    def get_device_properties(self, device: int) -> dict[str, int]:
        card: Any = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": card.shared_memory_per_block_optin,
            "max_num_regs": card.regs_per_multiprocessor,
            "multiprocessor_count": card.multi_processor_count,
            "warpSize": card.warp_size,
            "sm_clock_rate": card.clock_rate,
            "mem_clock_rate": card.memory_clock_rate,
            "mem_bus_width": card.memory_bus_width,
        }


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._types, self._metadata = tuple(source.signature.values()), metadata

    def __call__(self, x: int, y: int, z: int, stream: int, ptx: bytes, *rest: Any) -> None:
        metadata, (_, details, on_enter, on_exit, *args) = self._metadata, rest
        if metadata.num_ctas > 1 or metadata.global_scratch_size:
            raise SimulatorError(f"kernel {metadata.name} uses clusters or TMA, which are not simulated")
        values = [*_encoded(self._types, args), *[bytes(8)] * _SCRATCH_POINTERS]
        cells = (ctypes.c_uint64 * len(values))(*(int.from_bytes(value, "little") for value in values))
        pointers = (ctypes.c_void_p * len(values))(
            *(ctypes.addressof(cells) + 8 * n for n in range(len(values)))
        )
        if on_enter is not None:
            on_enter(details)
        if x * y * z:
            runtime.launch(
                ptx, (x, y, z), (32 * metadata.num_warps, 1, 1), ctypes.addressof(pointers), metadata.shared
            )
        if on_exit is not None:
            on_exit(details)


def _encoded(types: Sequence[Any], args: Sequence[Any]) -> Iterator[bytes]:
    for position, (kind, value) in enumerate(zip(types, args, strict=True)):
        if isinstance(kind, tuple):
            yield from _encoded(kind, value)
        elif kind in _FLOATS:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                number = torch.tensor(float(value), dtype=_FLOATS[kind], device="cpu")
            yield ctypes.string_at(number.data_ptr(), number.itemsize)
        elif kind.startswith("*") and not isinstance(value, int | None):
            if isinstance(value, torch.Tensor) and value.is_cpu and value.numel() and not value.is_pinned():
                raise ValueError(f"argument {position} is a CPU tensor, which a Triton kernel cannot access")
            yield struct.pack("=Q", value.data_ptr())
        elif kind.startswith(("*", "i", "u")):
            yield struct.pack("=Q", int(value or 0) % 2**64)
        elif kind != "constexpr":
            raise SimulatorError(f"the simulated device does not model a kernel argument of the type {kind}")


def _untimed(run: Callable[[], Any], *_: Any, quantiles: Sequence[float] | None = None, **__: Any) -> Any:
    """Every candidate of an autotuner takes as long, so the first that runs is chosen."""
    run()
    return 1.0 if quantiles is None else [1.0] * len(quantiles)


class _Driver(CudaDriver):  # type: ignore[misc]
    def __init__(self) -> None:
        from torch._inductor.runtime.benchmarking import benchmarker

        GPUDriver.__init__(self)
        self.utils, self.launcher_cls = _Utilities(), _Launcher
        benchmarker.benchmark_gpu = _untimed  # type: ignore[method-assign]

    def get_benchmarker(self) -> Callable[..., Any]:
        return _untimed
