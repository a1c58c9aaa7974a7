"""False alarms and misses of the float64 verdict, beside those of `assert_close` and Dynamo's `same`.

    python benchmarks/planted_faults.py [--trials 200] [--seed 1] [--compilers thunder inductor]

Each trial has a new random network. An honest trial runs it under an executor that only rounds otherwise
than eager; a faulty one also plants one fault in its forward or backward pass. A fault that changes
nothing, as before a norm or behind a dropped element, is no fault: one counts if, in float64, it moves an
element of some output or gradient by 1/10,000 of that tensor's largest. An inconclusive result counts
against rngparity either way. Exits with 1 if rngparity errs in float32 or float64.
"""

import argparse
import copy
import itertools
import logging
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from planted_faults_executor import KINDS, Fault, Rewriter, can_take, rewritten
from planted_faults_models import network
from torch import Tensor, nn
from torch._dynamo.utils import same

import rngparity
from rngparity.core.wording import table

DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16}
JUDGES = ("rngparity", "assert_close", "same")
SMALLEST_EFFECT = 1e-4
FALSE_ALARMS, MISSES = "ALL FALSE ALARMS", "ALL MISSES"

Args = tuple[Tensor, Tensor]
Compile = Callable[[Any], Any]


def step(
    model: nn.Module, args: Args, compile: Compile = lambda fn: fn, double: bool = False
) -> list[Tensor]:
    """The output and the gradients of a copy of the model, as a test would get them."""
    model, x = copy.deepcopy(model), args[0].clone()
    if double:
        model, x = model.double(), x.double()
    torch.manual_seed(0)
    output = compile(model)(x.requires_grad_(), args[1])
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.dtype))
    return [
        output.detach(),
        *(torch.zeros_like(t) if t.grad is None else t.grad for t in (x, *model.parameters())),
    ]


def effect(model: nn.Module, args: Args, fault: Fault) -> float:
    honest, faulty = (
        step(model, args, partial(rewritten, fault=each), double=True) for each in (None, fault)
    )
    pairs = [(a, b) for a, b in zip(honest, faulty, strict=True) if a.abs().max() > 1e-13]
    return max(float((a - b).abs().max() / a.abs().max()) for a, b in pairs)


def plant(model: nn.Module, args: Args, kind: str, backward: bool, seed: int) -> Fault | None:
    modes: list[Rewriter] = []
    step(model, args, partial(rewritten, fault=None, modes=modes))
    sites = [site for site in modes[0].sites if can_take(site, kind, backward)]
    fault = Fault(kind, backward, None if kind == "swapped masks" else random.Random(seed).choice(sites))
    return fault if effect(model, args, fault) >= SMALLEST_EFFECT else None


def alarms(
    model: nn.Module, args: Args, executor: rngparity.Executor, properties: list[str]
) -> list[bool | None]:
    """For each judge, whether it objects. None is rngparity's `inconclusive` or `error`."""
    with patch("rngparity.properties.values.locate", lambda *_: []):  # it has no say in the verdict
        report = rngparity.check(model, args, executors=[executor], properties=properties)
    eager, own = step(model, args), step(model, args, executor.compile)
    try:
        torch.testing.assert_close(own, eager)
    except AssertionError:
        close = False
    else:
        close = True
    verdict = True if report.findings else False if report.ok else None
    return [verdict, not close, not same(eager, own, step(model, args, double=True))]


Result = tuple[str, int, list[bool] | None]
"""A trial's row, its network, and which judges erred. None for a fault that was none."""


def honest_trial(seed: int, dtype: torch.dtype, executor: rngparity.Executor) -> Result:
    model, args = network(seed, dtype, with_masks=False)
    if not executor.matches_eager or executor.built_in:  # the other judges cannot follow its masks
        torch.compiler.reset()
        for module in model.modules():
            module.training &= not isinstance(module, nn.Dropout)
    erred = [each is not False for each in alarms(model, args, executor, ["values"])]
    return f"honest: {executor.name}", seed, erred


def faulty_trial(seeds: Iterator[int], dtype: torch.dtype, kind: str, backward: bool) -> Iterator[Result]:
    row = f"{kind}, {'backward' if backward else 'forward'}"
    for seed in seeds:
        model, args = network(seed, dtype, with_masks=kind == "swapped masks")
        if fault := plant(model, args, kind, backward, seed):
            break
        yield row, seed, None
    executor = rngparity.Executor("faulty", partial(rewritten, fault=fault), matches_eager=True)
    # Two masks swapped in forward are right values for other streams, which is `eager`'s matter.
    properties = ["values"] + ["eager"] * (kind == "swapped masks" and not backward)
    yield row, seed, [each is not True for each in alarms(model, args, executor, properties)]


def trials(options: argparse.Namespace) -> Iterator[tuple[str, Result]]:
    """The dtypes take turns, so that an interrupted run has something of each."""
    first = options.seed * 10**6
    seeds = {name: itertools.count(first + n * 10**5) for n, name in enumerate(DTYPES)}
    rewriter = rngparity.Executor("rewriter", partial(rewritten, fault=None), matches_eager=True)
    faults = itertools.cycle(itertools.product(KINDS, (False, True)))
    for fault, name in itertools.product(itertools.islice(faults, options.trials), options.dtypes):
        yield name, honest_trial(next(seeds[name]), DTYPES[name], rewriter)
        yield from ((name, result) for result in faulty_trial(seeds[name], DTYPES[name], *fault))
    for _, compiler, name in itertools.product(
        range(options.compiled_trials), options.compilers, options.dtypes
    ):
        yield name, honest_trial(next(seeds[name]), DTYPES[name], rngparity.executor(compiler))


def print_table(name: str, counts: dict[str, Counter[str]]) -> None:
    columns = ("trials", *JUDGES, "no effect")
    rows = sorted(counts, key=lambda row: ("honest" not in row and row != FALSE_ALARMS, row.isupper()))
    lines = table([(name, *columns), *((row, *(str(counts[row][c]) for c in columns)) for row in rows)])
    print("\n".join(lines), end="\n\n")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--trials", type=int, default=200, help="honest ones, and as many faulty, for each dtype"
    )
    parser.add_argument("--seed", type=int, default=1, help="chooses the networks")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--compilers", nargs="*", default=[], help="real executors for further honest trials")
    parser.add_argument("--compiled-trials", type=int, default=10, help="for each compiler and dtype")
    options = parser.parse_args(argv)
    logging.getLogger("torch._dynamo.utils").setLevel(logging.CRITICAL)  # `same` logs each difference
    counts: dict[str, dict[str, Counter[str]]] = {name: defaultdict(Counter) for name in options.dtypes}
    errors = 0
    try:
        for done, (name, (row, seed, erred)) in enumerate(trials(options), 1):
            marks = ["no effect"] if erred is None else ["trials", *itertools.compress(JUDGES, erred)]
            for key in (row, FALSE_ALARMS if row.startswith("honest") else MISSES):
                counts[name][key].update(marks)
            if "rngparity" in marks and name != "bfloat16":
                errors += 1
                print(f"rngparity errs: {name}, {row}, network {seed}", flush=True)
            if done % 50 == 0:
                print(f"{done} networks", file=sys.stderr, flush=True)
    finally:
        for name, rows in counts.items():
            print_table(name, rows)
    return int(errors > 0)


if __name__ == "__main__":
    sys.exit(main())
