"""Load the stand-in CUDA runtime, and pass its kernel launches to the PTX interpreter."""

import ctypes
import functools
from typing import Any

from rngparity.simulator import toolchain
from rngparity.simulator.ptx.kernel import Kernel

_LaunchHandler = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p
)


def load(device_name: str, devices: int) -> None:
    """Must run before torch is imported, so that torch binds to these symbols and not to libcudart's."""
    _library().simulator_configure(device_name.encode(), devices, _launch_handler)
    flags = ["-Wl,-soname,libcuda.so,--no-as-needed", _library()._name]
    ctypes.CDLL(str(toolchain.build("driver_alias.c", flags)))


@functools.cache
def _library() -> ctypes.CDLL:
    # Under the driver's soname, it also answers every later dlopen of the driver: a real GPU stays hidden.
    flags = ["-pthread", "-Wl,-soname,libcuda.so.1", f"-I{toolchain.cuda_headers()}"]
    return ctypes.CDLL(str(toolchain.build("runtime.c", flags)), mode=ctypes.RTLD_GLOBAL)


@functools.lru_cache(maxsize=256)
def _kernel(ptx: bytes) -> Kernel:
    return Kernel(ptx.decode())


def _launch(ptx: bytes, shape: Any, arguments: int) -> int:
    try:
        _kernel(ptx).launch(shape[0:3], shape[3:6], arguments, shared_bytes=shape[6])
    except BaseException as error:  # ctypes would print it and return an arbitrary status
        _library().simulator_explain_failure(f"{type(error).__name__}: {error}".encode())
        return 1
    return 0


_launch_handler = _LaunchHandler(_launch)  # the runtime keeps only its address
