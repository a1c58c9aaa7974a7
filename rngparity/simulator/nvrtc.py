"""Build nvFuser's kernels with the real NVRTC, without its waste.

Each kernel comes after the same 12,000 lines of preamble, which are precompiled once. Unrolling and inlining
take most of the remaining time and gain an interpreter nothing, so they are turned off.
"""

import ctypes
import functools
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rngparity.simulator import kernel_cache
from rngparity.simulator.toolchain import cuda_version

VERBATIM = "RNGPARITY_SIMULATOR_VERBATIM"
"""With this environment variable set, NVRTC gets nvFuser's very text and options, and nothing is cached."""

_KERNEL_STARTS = "// Codegen generated code"
_NAMESPACE = "namespace nvf{"
_HEADER = "preamble.h"
_INCLUDE = f'#include "{_HEADER}"\n'
_PLAIN_FUNCTION = re.compile(r"^__device__ (?!.*(?:inline|static))", re.MULTILINE)
_LONG_FUNCTION = re.compile(r"__device__ (?=Array<uint32_t, 4> philox\(|\w+ normalf?\()")


@dataclass(frozen=True)
class Build:
    status: int
    ptx: bytes
    log: bytes


def build(source: str, options: Sequence[str]) -> Build:
    preamble, marker, kernel = source.partition(_KERNEL_STARTS)
    if os.environ.get(VERBATIM) or not marker or _NAMESPACE not in preamble:
        return _compile(source, options)
    # The limit on registers is for ptxas, and would make each kernel need a header of its own.
    options = (*(option for option in options if "maxrregcount" not in option), "--minimal")
    header, kernel = _header(preamble), kernel.replace("#pragma unroll\n", "#pragma unroll 1\n")
    key = kernel_cache.key(kernel, header, repr((_version(), options)))
    if ptx := kernel_cache.load(key):
        return Build(0, ptx, b"")
    built = _compile(_INCLUDE + _NAMESPACE + kernel, [*options, *_precompiled(header, options)], header)
    if not built.status:
        kernel_cache.store(key, built.ptx)
    return built


@functools.lru_cache(maxsize=8)
def _header(preamble: str) -> str:
    """An inline function costs nothing unless it is used."""
    header = _PLAIN_FUNCTION.sub("inline __device__ ", preamble)
    return _LONG_FUNCTION.sub("__device__ __noinline__ ", header) + "}\n"


@functools.cache
def _precompiled(header: str, options: tuple[str, ...]) -> list[str]:
    """The options that use the precompiled header, or none if NVRTC cannot make one, as before 12.8."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "preamble.pch")
        if _compile(_INCLUDE, [*options, f"--create-pch={path}"], header).status or not path.exists():
            return []
        # It is valid in this process only. Open and deleted, it goes with the process however that ends.
        return [f"--use-pch=/proc/self/fd/{os.open(path, os.O_RDONLY)}", "--pch-messages=false"]


@functools.cache
def _library() -> ctypes.CDLL:
    """nvFuser has loaded it. Looked up through this handle, its functions are the real ones."""
    major, _ = cuda_version() or (0, 0)
    return ctypes.CDLL(f"libnvrtc.so.{major}")


def _version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _compile(source: str, options: Sequence[str], header: str = "") -> Build:
    nvrtc, program = _library(), ctypes.c_void_p()

    def strings(*texts: str) -> ctypes.Array[ctypes.c_char_p]:
        return (ctypes.c_char_p * len(texts))(*map(str.encode, texts))

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        nvrtc[f"nvrtcGet{what}"](program, text)
        return text.value

    headers = 1, strings(header), strings(_HEADER)
    if status := nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", *headers):
        return Build(status, b"", b"NVRTC could not create a program")
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), strings(*options))
        return Build(status, b"" if status else fetch("PTX"), fetch("ProgramLog"))
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
