"""What a full check costs, against one compile and training step under the same executor.

    python benchmarks/check_cost.py [--executors aot_eager inductor] [--layers 2 20] [--width 16]
    python benchmarks/check_cost.py --input-megabytes 4 40

The model is a small GPT-2 in train mode. With --input-megabytes it is a linear layer, a GELU and a dropout,
whose output is as large as its input. The first size is held against one compile and step, and each further
size against the first. Every figure comes from a fresh process with an empty compile cache, after a tiny
program has paid for the compiler's one-time start-up. Time is CPU time, the compiler's child processes
included, so that other load on the machine matters little. Memory is the peak growth of the resident size.
Disk is the greatest size of the check's temporary file, whose pages the system may cache as it sees fit.
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rich.console import Console
from rich.table import Table

MAX_TIME, MAX_MEMORY = 8, 3
FEATURES = 64


@dataclass(frozen=True)
class Size:
    """A GPT-2 of so many layers or, if there are none, an input of so many megabytes."""

    layers: int | None = None
    width: int | None = None
    input_megabytes: int | None = None

    @property
    def scale(self) -> int:
        return self.layers or self.input_megabytes

    def __str__(self) -> str:
        return f"{self.layers} x {self.width}" if self.layers else f"{self.input_megabytes} MB input"


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    disk_megabytes: float
    compiles: int


def _used() -> tuple[float, float]:
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return sum(os.times()[:4]), int(peak[1]) / 1024


def _program(size: Size) -> tuple[Any, Any]:
    import torch
    from torch import nn

    torch.manual_seed(0)
    if size.layers is None:
        model = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.GELU(), nn.Dropout(0.1))
        return model, torch.randn(size.input_megabytes * 2**20 // (4 * FEATURES), FEATURES)

    from transformers import GPT2Config, GPT2Model

    class Hidden(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            sizes = {"n_layer": size.layers, "n_head": 2, "n_embd": size.width, "vocab_size": 32}
            self.inner = GPT2Model(GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **sizes))

        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            return self.inner(input_ids=ids).last_hidden_state

    return Hidden().train(), torch.randint(1, 32, (4, 8))


def _measure(job: str, executor: str, size: Size, cache: str) -> Cost:
    # With no pool of compile workers, the time of each child is counted when it ends.
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    import torch

    import rngparity

    (model, argument), check = _program(size), rngparity.check
    compile = rngparity.executor(executor).compile
    compile(lambda x: x.sin() + 1)(torch.ones(64, requires_grad=True)).sum().backward()
    disk, write = 0, os.pwrite

    def measured_write(file: int, data: memoryview, offset: int) -> int:
        nonlocal disk
        disk = max(disk, offset + len(data))
        return write(file, data, offset)

    # Reset the peak to the present size, or the start-up's own peak would hide the first megabytes.
    Path("/proc/self/clear_refs").write_text("5")
    before, compiles = _used(), 1
    if job == "step":
        compile(model)(argument).sum().backward()
    else:
        with patch.object(os, "pwrite", measured_write):
            report = check(model, argument, executors=[executor]).executors[executor]
        if errors := [e for each in report.outcomes.values() for e in (*each.crashes, *each.harness_bugs)]:
            raise RuntimeError(f"a check that crashed has no cost worth giving: {errors[0]}")
        compiles = report.compiles
    seconds, megabytes = (now - then for now, then in zip(_used(), before, strict=True))
    return Cost(seconds, megabytes, disk / 2**20, compiles)


def measure(job: str, executor: str, size: Size) -> Cost:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(_measure, job, executor, size, cache).result()


def rows(executor: str, sizes: list[Size]) -> list[dict[str, Any]]:
    step = measure("step", executor, sizes[0])
    checks, found = [measure("check", executor, size) for size in sizes], []
    for size, cost in zip(sizes, checks, strict=True):
        if cost is checks[0]:
            other, against, limits = step, "one compile and step", (MAX_TIME, MAX_MEMORY)
        else:
            other, against, limits = checks[0], f"the check of {sizes[0]}", (size.scale / sizes[0].scale,) * 2
        time, memory = cost.seconds / other.seconds, cost.megabytes / max(1.0, other.megabytes)
        row = {"executor": executor, **asdict(size), "time_ratio": time, "memory_ratio": memory}
        row |= {"against": against, "limit": limits[0], "memory_limit": limits[1]}
        row |= {"time_met": time <= limits[0], "memory_met": memory <= limits[1]}
        row |= {"met": row["time_met"] and row["memory_met"], "check": asdict(cost), "other": asdict(other)}
        found.append(row)
    return found


def _judged(ratio: float, limit: float) -> str:
    return f"{ratio:.2f} (at most {limit:g}: {'met' if ratio <= limit else 'missed'})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--executors", nargs="+", default=["aot_eager", "inductor"])
    scaled = parser.add_mutually_exclusive_group()
    scaled.add_argument("--layers", nargs="+", type=int, default=[2, 20], help="the first is the base")
    scaled.add_argument("--input-megabytes", nargs="+", type=int, help="the first is the base")
    parser.add_argument("--width", type=int, default=16, help="512, with 6 layers, gives 19M parameters")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    sizes = [Size(input_megabytes=megabytes) for megabytes in options.input_megabytes or ()]
    sizes = sizes or [Size(layers, options.width) for layers in options.layers]

    table = Table("executor", "size", "compiles", "seconds", "MB", "disk MB", "time", "memory", "against")
    results = []
    for executor in options.executors:
        for size, row in zip(sizes, rows(executor, sizes), strict=True):
            results.append(row)
            own = [
                f"{row['check'][key]:.0f}" for key in ("compiles", "seconds", "megabytes", "disk_megabytes")
            ]
            time = _judged(row["time_ratio"], row["limit"])
            memory = _judged(row["memory_ratio"], row["memory_limit"])
            table.add_row(executor, str(size), *own, time, memory, row["against"])
    Console().print(table)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
