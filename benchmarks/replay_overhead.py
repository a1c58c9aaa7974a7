"""What seeded replay costs, as ratios to the usual idiom and to a bare training step.

Both sides of a ratio are timed in turns, so that a machine whose speed drifts slows both alike. A
figure is the median over those pairs, with a 95% confidence interval. A target is "met" or "missed"
only if the whole interval lies on one side of it.
"""

import argparse
import json
import math
import os
import platform
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch._dynamo.testing import CompileCounterWithBackend

from rngparity import guard

SEED = 1234
MODEL = {"layers": 2, "width": 128, "heads": 4, "batch": 8, "tokens": 64}
CALLS_PER_SAMPLE = 5  # few enough that the scheduler interrupts only a minority of samples
MIN_PAIRS = 6  # with fewer, even the whole range is no 95% interval for the median

Job = Callable[[], object]
Pair = tuple[float, float]  # seconds: rngparity's, the baseline's


@dataclass(frozen=True)
class Result:
    name: str
    device: str
    seconds: float
    baseline_seconds: float
    ratio: float
    interval: tuple[float, float]
    target: float
    recompiles: int | None = None

    @property
    def verdict(self) -> str:
        low, high = self.interval
        if self.recompiles or low > self.target:
            return "missed"
        return "met" if high <= self.target else "unclear"


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The sign test's 95% interval for the median, which assumes no distribution."""
    ordered, n = sorted(values), len(values)
    trimmed, tail = 0, 1
    while 40 * (tail := tail + math.comb(n, trimmed + 1)) <= 2**n:
        trimmed += 1
    return ordered[trimmed], ordered[-1 - trimmed]


def summarise(
    name: str, device: str, pairs: Sequence[Pair], target: float, recompiles: int | None = None
) -> Result:
    ratios = [ours / baseline for ours, baseline in pairs]
    medians = [statistics.median(side) for side in zip(*pairs, strict=True)]
    ratio, interval = statistics.median(ratios), median_interval(ratios)
    return Result(name, device, medians[0], medians[1], ratio, interval, target, recompiles)


def seconds_per_call(job: Job, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        job()
    return (time.perf_counter() - start) / calls


def time_in_turns(ours: Job, baseline: Job, pairs: int, calls: int) -> list[Pair]:
    """Which side goes first alternates, since the second finds the caches as the first left them."""
    ours(), baseline()
    timed = []
    for i in range(pairs):
        order = (ours, baseline) if i % 2 else (baseline, ours)
        seconds = {job: seconds_per_call(job, calls) for job in order}
        timed.append((seconds[ours], seconds[baseline]))
    return timed


def usual_seeding() -> None:
    torch.manual_seed(SEED)
    random.seed(SEED)
    np.random.seed(SEED)


def usual_block(cuda_devices: Sequence[int]) -> None:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(cuda_devices):
        usual_seeding()
    random.setstate(python_state)
    np.random.set_state(numpy_state)


def guarded_block() -> None:
    with guard(SEED):
        pass


def measure_guard(device: str, pairs: int) -> Iterator[Result]:
    cuda_devices = range(torch.cuda.device_count() if device == "cuda" else 0)
    timed = time_in_turns(guarded_block, lambda: usual_block(cuda_devices), pairs, CALLS_PER_SAMPLE)
    yield summarise("enter and leave", device, timed, target=0.5)
    with guard(SEED) as entered:
        timed = time_in_turns(entered.rewind, usual_seeding, pairs, CALLS_PER_SAMPLE)
    yield summarise("rewind", device, timed, target=0.1)


def training_step(device: str, backend: Callable[..., Any] | None) -> Job:
    layer = torch.nn.TransformerEncoderLayer(
        MODEL["width"], MODEL["heads"], 4 * MODEL["width"], dropout=0.1, batch_first=True
    )
    model = torch.nn.TransformerEncoder(layer, MODEL["layers"]).to(device)
    forward = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    inputs, targets = torch.randn(2, MODEL["batch"], MODEL["tokens"], MODEL["width"], device=device)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(forward(inputs), targets).backward()
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return step


def measure_step(device: str, backend: str | None, pairs: int) -> Iterator[Result]:
    """The guarded step over the bare one, and the guard's own time over that of the step inside it.

    The first is the figure that matters, but noise can swamp it. The second is sharp, and is taken
    with the caches as a real step leaves them, but cannot see the guard slow the step itself.
    """
    counter = CompileCounterWithBackend(backend) if backend else None
    step = training_step(device, counter)
    for _ in range(3):
        step()
    graphs_before = len(counter.graphs) if counter else 0
    if counter and not graphs_before:
        raise SystemExit("torch.compile compiled nothing, so there is no compiled step to time")
    own_costs: list[Pair] = []

    def guarded_step() -> None:
        start = time.perf_counter()
        with guard(SEED):
            inside = seconds_per_call(step, 1)
        own_costs.append((time.perf_counter() - start - inside, inside))

    timed = time_in_turns(guarded_step, step, pairs, calls=1)
    recompiles = len(counter.graphs) - graphs_before if counter else None
    name = "compiled step" if backend else "eager step"
    yield summarise(name, device, timed, target=1.01, recompiles=recompiles)
    yield summarise(f"{name}: guard alone", device, own_costs[1:], target=0.01)


def measure(device: str, options: argparse.Namespace) -> Iterator[Result]:
    yield from measure_guard(device, options.pairs)
    yield from measure_step(device, None, options.pairs)
    yield from measure_step(device, options.backend, options.pairs)


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def describe_machine(gpu: str | None) -> dict[str, object]:
    return {
        "processor": processor_name(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": gpu,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }


def print_table(results: Sequence[Result], machine: dict[str, object]) -> None:
    headings = "what", "on", "µs", "baseline µs", "ratio", "95% interval", "target", "recompiles", "verdict"
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for result in results:
        table.add_row(
            result.name,
            result.device,
            f"{result.seconds * 1e6:,.1f}",
            f"{result.baseline_seconds * 1e6:,.1f}",
            f"{result.ratio:.4f}",
            "{:.4f} to {:.4f}".format(*result.interval),
            f"{result.target:g}",
            "" if result.recompiles is None else str(result.recompiles),
            result.verdict,
        )
    Console(width=130).print(table)
    print(", ".join(f"{key}: {value or 'none'}" for key, value in machine.items()))


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=300, help="timed pairs for each ratio (default: 300)")
    parser.add_argument("--threads", type=int, default=1, help="torch's CPU threads (default: 1)")
    parser.add_argument("--backend", default="inductor", help="of the compiled step (default: inductor)")
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write JSON to FILE too; with no FILE, print it in place of the table",
    )
    options = parser.parse_args(argv)
    if options.pairs < MIN_PAIRS:
        parser.error(f"--pairs must be at least {MIN_PAIRS} for a 95% interval")
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    if options.backend not in torch.compiler.list_backends(exclude_tags=()):
        parser.error(f"--backend: torch.compile has no backend {options.backend!r}")
    if options.json not in (None, "-") and not Path(options.json).parent.is_dir():
        parser.error(f"--json: there is no directory {Path(options.json).parent}")
    return options


def has_real_gpu() -> bool:
    simulator = sys.modules.get("rngparity.simulator")
    return torch.cuda.is_available() and not (simulator and simulator.is_installed())


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argv)
    torch.set_num_threads(options.threads)
    results = list(measure("cpu", options))
    gpu = torch.cuda.get_device_name() if has_real_gpu() else None  # after the CPU's turn: it starts CUDA
    if gpu:
        results += measure("cuda", options)
    machine = describe_machine(gpu)
    document = {
        "machine": machine,
        "settings": {"pairs": options.pairs, "backend": options.backend, "model": MODEL},
        "results": [asdict(result) | {"verdict": result.verdict} for result in results],
    }
    if options.json == "-":
        print(json.dumps(document, indent=2))
        return
    print_table(results, machine)
    if options.json:
        Path(options.json).write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    main()
