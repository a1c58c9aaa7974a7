"""Built kernels on disk, shared between processes. A cache that cannot be used only costs time."""

import contextlib
import hashlib
import os
import re
import tempfile
import zlib
from pathlib import Path

from rngparity.simulator.toolchain import cache_directory

# A key has one possible file, whose former kernel it replaces: so there are at most 65,536, of about 4 kB.
_NAME_BYTES = 2
_NUMBERED_NAME = re.compile(
    r'"[^"\n]*"|\b(T|[abdfis]|ptr|linear_index|rng_[a-z]+)\d+\b|\b(nvfuser_[a-z_]+)_f\d+_c\d+_r\d+_g\d+\b'
)


def key(kernel: str, *context: str) -> bytes:
    """Variants of a fusion share most kernels, and only number their variables otherwise."""
    numbers: dict[str, int] = {}

    def renumbered(name: re.Match[str]) -> str:
        stem = name[1] or name[2]
        return f"{stem}#{numbers.setdefault(name[0], len(numbers))}" if stem else name[0]

    return hashlib.sha256("\0".join([_NUMBERED_NAME.sub(renumbered, kernel), *context]).encode()).digest()


def load(key: bytes) -> bytes | None:
    try:
        entry = zlib.decompress(_path(key).read_bytes())
    except (OSError, zlib.error):
        return None
    return entry[len(key) :] if entry.startswith(key) else None


def store(key: bytes, ptx: bytes) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(zlib.compress(key + ptx))
        os.replace(file.name, path)


def _path(key: bytes) -> Path:
    return cache_directory() / "kernels" / key[:_NAME_BYTES].hex()
