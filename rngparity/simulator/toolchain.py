"""Find what the simulator's C needs, and build it once into the user's cache directory."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from rngparity.simulator.errors import SimulatorError

SOURCES = Path(__file__).parent / "csrc"
CUDA_MAJORS = (12, 13)

_FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-ffp-contract=off", "-frounding-math")
_GET_TORCH = "install a CUDA 12 or 13 build of torch, as `pip install torch` does on Linux"
_DIGEST_BYTES = 32
_GET_COMPILER = "install one (`apt install gcc`), or set CC"


def unavailable_reason() -> str | None:
    """Why the simulated device cannot run here, and how to mend that; None if it can."""
    if sys.platform != "linux":
        return f"the simulated CUDA device needs Linux, not {sys.platform}: use a Linux container"
    if not shutil.which(compiler := _compiler()[0]):
        return f"the simulated CUDA device needs a C compiler, and {compiler!r} is missing: {_GET_COMPILER}"
    cuda = cuda_version()
    if cuda is None:
        return f"the simulated CUDA device needs torch with CUDA support: {_GET_TORCH}"
    if cuda[0] not in CUDA_MAJORS:
        return f"the simulated CUDA device does not model this torch's CUDA {cuda[0]}.{cuda[1]}: {_GET_TORCH}"
    return None


def build(source: str, flags: Sequence[str] = ()) -> Path:
    """The shared library of one file of `csrc`. It is compiled unless the cache holds it whole."""
    if not shutil.which(compiler := _compiler()[0]):
        raise SimulatorError(
            f"cannot build {source}: the C compiler {compiler!r} is missing: {_GET_COMPILER}"
        )
    command = [*_compiler(), *_FLAGS, str(SOURCES / source), *flags, "-lm"]
    key = hashlib.sha256(repr((command, platform.machine(), platform.libc_ver())).encode())
    for path in [SOURCES / source, *sorted(SOURCES.glob("*.h"))]:
        key.update(path.read_bytes())
    library = cache_directory() / f"{Path(source).stem}-{key.hexdigest()[:16]}.so"
    if not _is_whole(library):
        try:
            _compile(command, library)
        except OSError as error:
            raise SimulatorError(
                f"cannot build {source} in {library.parent}: {error}; point XDG_CACHE_HOME elsewhere"
            ) from error
    return library


def load_kernels(source: Path) -> ctypes.CDLL | None:
    """A C file of optional, vectorised CPU kernels, or None where it cannot be built."""
    # On Linux this is the OpenMP that torch has loaded, so the threads are torch's own.
    flags = ["-O3", "-fno-rounding-math", "-fno-trapping-math", *["-fopenmp"] * (sys.platform == "linux")]
    try:
        return ctypes.CDLL(str(build(str(source), flags)))
    except (SimulatorError, OSError):
        return None


def _is_whole(library: Path) -> bool:
    """A library ends with the digest of the rest. Loading a damaged one could crash the process."""
    try:
        contents = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(contents[:-_DIGEST_BYTES]).digest() == contents[-_DIGEST_BYTES:]


def _compile(command: list[str], library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    # Built aside and renamed, so that a concurrent process never loads half a library.
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch, library.name)
        result = subprocess.run([*command, "-o", str(built)], capture_output=True, text=True)
        if result.returncode:
            raise SimulatorError(f"the C compiler failed: {shlex.join(command)}\n{result.stderr}".strip())
        contents = built.read_bytes()
        built.write_bytes(contents + hashlib.sha256(contents).digest())
        built.replace(library)


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "")) or ["cc"]


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rngparity", "simulator")


def cuda_version() -> tuple[int, int] | None:
    """The major and minor version of the CUDA that torch was built for. Torch is not imported."""
    version = _package_file("torch", "version.py")
    found = version and re.search(r"^cuda\b.*= *['\"](\d+)\.(\d+)", version.read_text(), re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


def _package_file(package: str, name: str) -> Path | None:
    """A file of an installed package, found without importing it."""
    spec = PathFinder.find_spec(package)
    path = Path(spec.origin).parent / name if spec and spec.origin else None
    return path if path and path.exists() else None
