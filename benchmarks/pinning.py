"""What pinning costs, as ratios to the same work unpinned.

Both sides of a ratio are timed in turns. A figure is the median over those pairs, with a 95% confidence
interval. A target is "met" or "missed" only if the whole interval lies on one side of it.
"""

import argparse
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from replay_overhead import (
    MIN_PAIRS,
    MODEL,
    Job,
    Result,
    describe_machine,
    print_table,
    summarise,
    time_in_turns,
)
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import rngparity

RATE = 0.1
MEMORY_TARGET = 3
TOKENS = 512, 5120


def dropout(x: torch.Tensor) -> torch.Tensor:
    return F.dropout(x, RATE)


def compare(name: str, pinned: Job, baseline: Job, pairs: int, target: float, calls: int = 1) -> Result:
    for _ in range(3):
        pinned(), baseline()
    graphs = counters["stats"]["unique_graphs"]
    timed = time_in_turns(pinned, baseline, pairs, calls)
    return summarise(name, "cpu", timed, target, counters["stats"]["unique_graphs"] - graphs)


def training_step(compile_model: Callable[[torch.nn.Module], Any]) -> Job:
    torch.manual_seed(0)
    width = MODEL["width"]
    layer = torch.nn.TransformerEncoderLayer(width, MODEL["heads"], 4 * width, RATE, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, MODEL["layers"])
    forward, optimizer = compile_model(model), torch.optim.AdamW(model.parameters(), lr=1e-4)
    inputs, targets = torch.randn(2, MODEL["batch"], MODEL["tokens"], width)

    def step() -> None:
        optimizer.zero_grad()
        F.mse_loss(forward(inputs), targets).backward()
        optimizer.step()

    return step


def dropout_ratios(x: torch.Tensor, pairs: int) -> Iterator[Result]:
    for executor, baseline, target in ("inductor", torch.compile(dropout), 0.3), ("eager", dropout, 0.7):
        pinned = rngparity.pin(dropout, executor, "philox")
        yield compare(
            f"dropout: philox / {executor}", partial(pinned, x), partial(baseline, x), pairs, target
        )


class IdleMode(TorchDispatchMode):
    """The least that seeing eager's kernels from Python can cost."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


def call_ratios(pairs: int) -> Iterator[Result]:
    """A module so small that all is overhead."""
    model, x = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Dropout(RATE)), torch.randn(8, 16)
    compiled = torch.compile(model)
    for executor, streams, baseline, target in (
        ("inductor", "philox", compiled, 1.3),
        ("inductor", "eager", compiled, 1.3),
        ("eager", "philox", model, 4),
    ):
        pinned = partial(rngparity.pin(model, executor, streams), x)
        yield compare(f"tiny call: {streams} / {executor}", pinned, partial(baseline, x), pairs, target, 20)

    def in_idle_mode() -> None:
        with IdleMode():
            model(x)

    yield compare("tiny call: an idle dispatch mode / eager", in_idle_mode, partial(model, x), pairs, 4, 20)


def step_ratios(pairs: int) -> Iterator[Result]:
    for streams, baseline, target in ("philox", "inductor", 1.0), ("eager", "inductor_fallback", 1.1):
        pinned = training_step(partial(rngparity.pin, executor="inductor", streams=streams))
        unpinned = training_step(rngparity.executor(baseline).compile)
        yield compare(f"step: {streams} / {baseline}", pinned, unpinned, pairs, target)


def peak_bytes(job: Job) -> int:
    """The most that torch held at once, plus the most that NumPy and Python did."""
    job()
    tracemalloc.start()
    job()
    pythons = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        job()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return pythons + int(changes.cumsum(0).max())


def print_dropout_memory(x: torch.Tensor) -> None:
    pinned, own = (
        peak_bytes(partial(f, x)) / x.nbytes for f in (rngparity.pin(dropout, "eager", "philox"), dropout)
    )
    verdict = "met" if pinned <= MEMORY_TARGET else "missed"
    print(f"peak memory of the eager dropout, in outputs: philox {pinned:.2f}, unpinned {own:.2f}")
    print(f"target {MEMORY_TARGET}: {verdict}")


def print_attention_memory() -> None:
    """Forward and backward through causal attention with 2 heads of width 64."""
    attend = partial(F.scaled_dot_product_attention, dropout_p=RATE, is_causal=True)

    def step(fn: Callable[..., torch.Tensor], operands: torch.Tensor) -> None:
        torch.autograd.grad(fn(*operands).sum(), operands)

    for name, fn in ("philox", rngparity.pin(attend, "eager", "philox")), ("unpinned", attend):
        short, long = (
            peak_bytes(partial(step, fn, torch.randn(3, 1, 2, tokens, 64, requires_grad=True))) / 2**20
            for tokens in TOKENS
        )
        sizes = f"{short:.1f} MiB at {TOKENS[0]} tokens and {long:.1f} MiB at {TOKENS[1]}"
        print(f"peak memory of attention, {name}: {sizes}, a ratio of {long / short:.1f}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=100, help="timed pairs for each ratio (default: 100)")
    parser.add_argument("--threads", type=int, default=1, help="torch's CPU threads (default: 1)")
    parser.add_argument("--floats", type=int, default=2**21, help="in the dropout (default: 2,097,152)")
    parts = "dropout", "call", "step", "attention"
    parser.add_argument("--only", choices=parts, help="measure this part alone")
    options = parser.parse_args(argv)
    if options.pairs < MIN_PAIRS or min(options.threads, options.floats) < 1:
        parser.error(f"--pairs must be at least {MIN_PAIRS}, and --threads and --floats at least 1")
    torch.set_num_threads(options.threads)

    x, wanted = torch.randn(options.floats), [options.only] if options.only else parts
    timings = {"dropout": partial(dropout_ratios, x), "call": call_ratios, "step": step_ratios}
    if results := [each for part in timings if part in wanted for each in timings[part](options.pairs)]:
        print_table(results, describe_machine(None))
    if "dropout" in wanted:
        print_dropout_memory(x)
    if "attention" in wanted:
        print_attention_memory()


if __name__ == "__main__":
    main()
