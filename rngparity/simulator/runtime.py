"""Load the stand-in CUDA runtime, pass its compilations to NVRTC and its launches to the PTX interpreter."""

import ctypes
import functools
import time
from collections.abc import Sequence
from typing import Any

from rngparity.simulator import nvrtc, toolchain
from rngparity.simulator.ptx.kernel import Kernel

_LaunchHandler = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p
)
_CompileHandler = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_char_p)
)
_COMPILATION_FAILED = 6

seconds_in_kernels = 0.0


def load(device_name: str, devices: int) -> None:
    """Must run before torch is imported, so that torch binds to these symbols and not to libcudart's."""
    major, minor = toolchain.cuda_version() or (0, 0)
    _library().simulator_configure(device_name.encode(), devices, 1000 * major + 10 * minor, _launch_handler)
    flags = ["-Wl,-soname,libcuda.so,--no-as-needed", _library()._name]
    ctypes.CDLL(str(toolchain.build("driver_alias.c", flags)))
    _compiler().simulator_on_compile(_compile_handler)


@functools.cache
def _library() -> ctypes.CDLL:
    # Under the driver's soname, it also answers every later dlopen of the driver: a real GPU stays hidden.
    flags = ["-pthread", "-Wl,-soname,libcuda.so.1"]
    return ctypes.CDLL(str(toolchain.build("runtime.c", flags)), mode=ctypes.RTLD_GLOBAL)


@functools.cache
def _compiler() -> ctypes.CDLL:
    return ctypes.CDLL(str(toolchain.build("compiler.c")), mode=ctypes.RTLD_GLOBAL)


def _compile(program: int, source: bytes, count: int, options: Any) -> int:
    try:
        built = nvrtc.build(source.decode(), [option.decode() for option in options[:count]])
    except BaseException as error:  # ctypes would print it and return an arbitrary status
        built = nvrtc.Build(_COMPILATION_FAILED, b"", f"{type(error).__name__}: {error}".encode())
    _compiler().simulator_compiled(ctypes.c_void_p(program), built.ptx, built.log)
    return built.status


@functools.lru_cache(maxsize=256)
def _kernel(ptx: bytes) -> Kernel:
    return Kernel(ptx.decode())


def _allocations() -> list[tuple[int, int]]:
    """The start and the end of each piece of memory that a kernel may touch."""
    count, capacity = 64, 0
    while count > capacity:
        capacity, ends = count, (ctypes.c_uint64 * (2 * count))()
        count = _library().simulator_allocations(ends, ctypes.c_size_t(capacity))
    return list(zip(ends[0 : 2 * count : 2], ends[1 : 2 * count : 2], strict=True))


def launch(ptx: bytes, grid: Sequence[int], block: Sequence[int], arguments: int, shared_bytes: int) -> None:
    """Run a kernel on the device's memory. `arguments` is the address of an array of pointers."""
    global seconds_in_kernels
    start = time.thread_time()
    try:
        _kernel(ptx).launch(grid, block, arguments, shared_bytes=shared_bytes, memory=_allocations())
    finally:
        seconds_in_kernels += time.thread_time() - start


def _launch(ptx: bytes, shape: Any, arguments: int) -> int:
    try:
        launch(ptx, shape[0:3], shape[3:6], arguments, shape[6])
    except BaseException as error:  # ctypes would print it and return an arbitrary status
        _library().simulator_explain_failure(f"{type(error).__name__}: {error}".encode())
        return 1
    return 0


# The C keeps only their addresses.
_launch_handler, _compile_handler = _LaunchHandler(_launch), _CompileHandler(_compile)
