"""What a full check costs, against one compile and training step under the same executor.

    python benchmarks/check_cost.py [--executors aot_eager inductor] [--layers 2 20] [--width 16]

The model is a small GPT-2 in train mode. Every figure comes from a fresh process with an empty compile cache,
after a tiny program has paid for the compiler's one-time start-up. Time is CPU time, the compiler's child
processes included, so that other load on the machine matters little.
"""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table

MAX_RATIO = 8


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    compiles: int


def _used() -> tuple[float, float]:
    return sum(os.times()[:4]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _measure(job: str, executor: str, layers: int, width: int, cache: str) -> Cost:
    # With no pool of compile workers, the time of each child is counted when it ends.
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    import torch
    from transformers import GPT2Config, GPT2Model

    import rngparity

    class Hidden(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            sizes = {"n_layer": layers, "n_head": 2, "n_embd": width, "vocab_size": 32}
            self.inner = GPT2Model(GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **sizes))

        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            return self.inner(input_ids=ids).last_hidden_state

    torch.manual_seed(0)
    model, ids, check = Hidden().train(), torch.randint(1, 32, (4, 8)), rngparity.check
    compile = rngparity.executor(executor).compile
    compile(lambda x: x.sin() + 1)(torch.ones(64, requires_grad=True)).sum().backward()

    before, compiles = _used(), 1
    if job == "step":
        compile(model)(ids).sum().backward()
    else:
        report = check(model, ids, executors=[executor]).executors[executor]
        if crashes := [crash for outcome in report.outcomes.values() for crash in outcome.crashes]:
            raise RuntimeError(f"a check that crashed has no cost worth giving: {crashes[0]}")
        compiles = report.compiles
    seconds, megabytes = (now - then for now, then in zip(_used(), before, strict=True))
    return Cost(seconds, megabytes, compiles)


def measure(job: str, executor: str, layers: int, width: int) -> Cost:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(_measure, job, executor, layers, width, cache).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--executors", nargs="+", default=["aot_eager", "inductor"])
    parser.add_argument("--layers", nargs="+", type=int, default=[2, 20], help="the first is the base")
    parser.add_argument("--width", type=int, default=16, help="512, with 6 layers, gives 19M parameters")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    table = Table("executor", "layers", "compiles", "time", "memory", "against", "target")
    results = []
    for executor in options.executors:
        step = measure("step", executor, options.layers[0], options.width)
        checks = {layers: measure("check", executor, layers, options.width) for layers in options.layers}
        base = checks[options.layers[0]]
        for layers, cost in checks.items():
            other, limit = (step, MAX_RATIO) if cost is base else (base, layers / options.layers[0])
            time, memory = cost.seconds / other.seconds, cost.megabytes / max(1.0, other.megabytes)
            met = time <= limit and (cost is base or memory <= limit)
            against = "one compile and step" if cost is base else f"the check of {options.layers[0]} layers"
            row = {"executor": executor, "layers": layers, "time_ratio": time, "memory_ratio": memory}
            results.append(row | {"against": against, "limit": limit, "met": met, "check": asdict(cost)})
            target = f"at most {limit:g}: {'met' if met else 'missed'}"
            table.add_row(
                executor, str(layers), str(cost.compiles), f"{time:.1f}", f"{memory:.1f}", against, target
            )
    Console().print(table)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
