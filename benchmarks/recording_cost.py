"""What `record` adds to a training step, and how long `diff` takes on long records.

Recorded and bare steps are timed in turns, in CPU time. The ratio is the median over those pairs, with a 95%
confidence interval. A target is "met" or "missed" only if the whole interval lies on one side of it.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from replay_overhead import MIN_PAIRS, Job, Result, describe_machine, print_table, summarise, training_step
from torch._dynamo.testing import CompileCounterWithBackend

import rngparity
from rngparity.runs.format.files import RecordWriter
from rngparity.runs.format.reading import read_record
from rngparity.runs.format.rows import ROW

TARGET = 1.03
WARM_UP, TIMED = 3, 3  # a record's first steps also survey the autograd graph


def cpu_seconds(step: Job) -> float:
    for _ in range(WARM_UP):
        step()
    start = time.process_time()
    for _ in range(TIMED):
        step()
    return (time.process_time() - start) / TIMED


def measure_step(backend: str | None, pairs: int, root: Path) -> Result:
    counter = CompileCounterWithBackend(backend) if backend else None
    step = training_step("cpu", counter)
    step()
    graphs = len(counter.graphs) if counter else 0

    def recorded(number: int) -> float:
        with rngparity.record(root / f"{backend}-{number}"):
            return cpu_seconds(step)

    timed = []
    for number in range(pairs):
        if number % 2:
            timed.append((recorded(number), cpu_seconds(step)))
        else:
            timed.append((cpu_seconds(step), recorded(number))[::-1])
    recompiles = len(counter.graphs) - graphs if counter else None
    return summarise(f"recorded {backend or 'eager'} step", "cpu", timed, TARGET, recompiles)


def measure_diff(steps: int, root: Path) -> None:
    """On a real run of a tiny model, and a copy of it whose results are moved by a few ulps."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    with rngparity.record(root / "long"):
        for _ in range(steps):
            optimizer.zero_grad()
            (model(torch.randn(4, 8)) - torch.randn(4, 1)).square().mean().backward()
            optimizer.step()
    rows, writer = read_record(root / "long").ranks[0].rows.copy(), RecordWriter(root / "copy", 0, 1)
    for field in "outputs", "gradients":
        rows[field] *= 1 + 3e-7 * np.random.default_rng(0).standard_normal(rows[field].shape)
    for row in rows:
        writer.write_row(row.tobytes())
    writer.close()
    diff, start = rngparity.diff, time.process_time()
    cause = diff(root / "long", root / "copy").cause
    print(f"diff of {steps:,} steps ({cause}): {time.process_time() - start:.1f} s of CPU time")
    print(f"an update takes {ROW.itemsize:,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=100, help="timed pairs for each ratio (default: 100)")
    parser.add_argument("--steps", type=int, default=100_000, help="of the long records; 0 leaves them out")
    options = parser.parse_args()
    if options.pairs < MIN_PAIRS:
        parser.error(f"--pairs must be at least {MIN_PAIRS} for a 95% interval")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        results = [measure_step(backend, options.pairs, Path(root)) for backend in (None, "inductor")]
        print_table(results, describe_machine(None))
        if options.steps:
            measure_diff(options.steps, Path(root))


if __name__ == "__main__":
    main()
