"""The machine instructions of a dropout's Triton kernel, pinned to `philox`, against Inductor's own.

    rngparity simulate benchmarks/philox_instructions.py

Triton's real compiler makes both for the device's architecture, so this needs no GPU. It times nothing.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

TARGET = 1.0


def instructions(compile_function: Callable[..., Callable[..., object]], cache: Path) -> tuple[int, int]:
    """Those of the largest new kernel, less its padding, and the elements that one thread handles in it."""
    import torch
    from triton import knobs

    earlier = set(cache.rglob("*.ptx"))
    compile_function(lambda x: torch.nn.functional.dropout(x, 0.1))(torch.ones(2**18, device="cuda"))
    counts = []
    for ptx in set(cache.rglob("*.ptx")) - earlier:
        cubin, source = cache / "kernel.cubin", ptx.read_text()
        architecture = re.findall(r"\.target (\w+)", source)[0]
        subprocess.check_call([knobs.nvidia.ptxas.path, f"--gpu-name={architecture}", ptx, "-o", cubin])
        text = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)
        stores = re.findall(r"st\.global(?:\.v(\d))?\.b32", source)
        count = len(re.findall(r"/\*[0-9a-f]{4}\*/\s+(?!NOP|\s)", text))
        counts.append((count, sum(int(width or 1) for width in stores)))
    return max(counts)


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        import torch

        import rngparity

        torch._inductor.config.triton.autotune_pointwise = False  # so that each program has one kernel
        own = instructions(torch.compile, Path(cache))
        pinned = instructions(lambda fn: rngparity.pin(fn, "inductor", "philox"), Path(cache))
    for name, (count, elements) in ("Inductor's own", own), ("philox", pinned):
        print(f"{name}: {count} instructions for {elements} elements")
    ratio = (pinned[0] / pinned[1]) / (own[0] / own[1])
    print(f"ratio {ratio:.2f}; target {TARGET}: {'met' if ratio <= TARGET else 'missed'}")


if __name__ == "__main__":
    main()
