"""False alarms and misses of `fresh`, `independence` and `distribution`, on random programs.

    python benchmarks/planted_streams.py [--trials 300] [--seed 1] [--only faulty|honest]

Each trial has a new random program. A faulty trial plants one fault of a random kind, size and place in
one of its draws. If the check then passes, the fault is held against the detection limit that this very
report states. An honest trial runs a real compiler, a pin, or the planting executor with no fault.
Exits with 1 on a false alarm, or on a miss that is not below the stated limit.
"""

import argparse
import itertools
import logging
import random
import sys
from collections import Counter, defaultdict
from typing import Any

import torch
from planted_streams_executor import KINDS, Fault, Memory, executor
from planted_streams_programs import Program

import rngparity
from rngparity.checking.known_faults import faults_known_here
from rngparity.core.verdicts import Cause
from rngparity.core.wording import table

PROPERTIES = ["fresh", "independence", "distribution"]
DTYPES = [torch.float32, torch.float32, torch.float64, torch.bfloat16]
HONEST = {"inductor": 2, "thunder": 2, "aot_eager": 2, "aot_eager+pin_philox": 3, "own numbers": 21}
"""How many of every 30 honest trials each runs."""
FOUND, BELOW, NO_LIMIT, MISSED = "found", "below the limit", "no limit promised", "MISSED"
PASSED, UNDECIDED, ALARM = "passed", "inconclusive", "FALSE ALARM"
KNOWN, REFUSED = "a known fault", "refused"


def changes_outputs(program: Program, fault: Fault) -> bool:
    """Plain calls. A fault behind a dropped element, or one that a loss rounds away, is none."""
    runs = []
    for planted in (fault, Fault(fault.draw, lambda site: (fault.spoil(site), site.numbers)[1])):
        torch.manual_seed(0)
        compiled = executor(planted).compile(program)
        runs.append(torch.stack([compiled(program.input).detach().double() for _ in range(8)]))
    return not torch.allclose(*runs, rtol=1e-4, atol=0)


def planted(rng: random.Random, kind: str) -> tuple[Program, Fault]:
    while True:
        program, memory = Program(rng, DTYPES), Memory()
        torch.manual_seed(rng.getrandbits(32))
        executor(None, memory).compile(program)(program.input)
        fault = KINDS[kind](rng, rng.choice(memory.sites), memory.sites)
        if fault is not None and changes_outputs(program, fault):
            return program, fault


def check(rng: random.Random, program: Program, under: Any) -> Any:
    seed = rng.getrandbits(32)
    return rngparity.check(
        program, program.input, executors=[under], properties=PROPERTIES, seed=seed, try_mends=False
    )


def faulty_trial(rng: random.Random, kind: str) -> tuple[str, str]:
    program, fault = planted(rng, kind)
    report = check(rng, program, executor(fault))
    details = f"draw {fault.draw}, {fault.limit} {fault.size:.3g}\n{report}"
    if not report.ok:
        return FOUND if report.findings else UNDECIDED, details
    limits = next((each for each in report.executors["planted"].limits if each.draw == fault.draw), None)
    if fault.limit is None or limits is None:
        return MISSED, details
    limit = getattr(limits, fault.limit)
    return NO_LIMIT if limit is None else BELOW if fault.size < limit else MISSED, details


def honest_trial(rng: random.Random, name: str) -> tuple[str, str]:
    report = check(rng, Program(rng, DTYPES), executor(None) if name == "own numbers" else name)
    (examined,) = report.executors.values()
    problems = [problem for each, outcome in examined.outcomes.items() for problem in outcome.problems(each)]
    findings = [problem for problem in problems if problem.cause not in (Cause.CRASHED, Cause.UNDECIDED)]
    if not all(any(fault.matches(name, None, each) for fault in faults_known_here()) for each in findings):
        return ALARM, str(report)
    is_refused = any(problem.cause is Cause.CRASHED and not problem.is_harness_bug for problem in problems)
    return KNOWN if findings else PASSED if report.ok else REFUSED if is_refused else UNDECIDED, str(report)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=300, help="of each sort")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=["faulty", "honest"])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)

    sorts = {
        "faulty": (faulty_trial, list(KINDS), [FOUND, BELOW, NO_LIMIT, UNDECIDED, MISSED]),
        "honest": (
            honest_trial,
            list(Counter(HONEST).elements()),
            [PASSED, KNOWN, REFUSED, UNDECIDED, ALARM],
        ),
    }
    wrong = 0
    for sort in [options.only] if options.only else sorts:
        trial, rows, columns = sorts[sort]
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for number, row in zip(range(options.trials), itertools.cycle(rows), strict=False):
            verdict, details = trial(random.Random(f"{options.seed} {sort} {number}"), row)
            counts[row][verdict] += 1
            if verdict in (UNDECIDED, MISSED, ALARM):
                print(f"{sort} trial {number}, {row}: {verdict}: {details}\n", file=sys.stderr, flush=True)
        counts["all"] = sum(counts.values(), Counter())
        lines = [[row, *(str(found[column]) for column in columns)] for row, found in counts.items()]
        print("\n".join(table([[sort, *columns], *lines])), end="\n\n", flush=True)
        wrong += counts["all"][MISSED] + counts["all"][ALARM]
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
