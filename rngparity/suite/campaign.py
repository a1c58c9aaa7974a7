"""Asking of many generated programs whether nvFuser's cuts change their streams.

`check` takes eight compiles for a program. The fuzzer takes two, steers to other cuts, and shrinks a failure.
"""

from functools import partial
from pathlib import Path

from rngparity.core.verdicts import Cause
from rngparity.fuzzing.campaign import fuzz
from rngparity.fuzzing.results import Fault, Standing
from rngparity.strategies import basic_programs
from rngparity.suite.results import Cell, SuiteResult

_MOST_ROUNDS = 8


def run_campaign(row: str, wanted: int, seed: int, directory: Path) -> tuple[SuiteResult, list[str]]:
    """Judge so many programs, at least half of them cut differently. Also gives what went wrong."""
    campaign = partial(fuzz, row, directory=directory, seed=seed, strategy=basic_programs(), values_share=0)
    start = judged = recut = 0
    failures: list[str] = []
    for _ in range(_MOST_ROUNDS):
        examples = max(wanted - judged, 2 * (judged - 2 * recut)) + wanted // 15  # nvFuser refuses a few
        results = campaign(examples=examples, start=start)
        if results.interrupted:
            raise KeyboardInterrupt
        coverage = results.coverage[row]
        start, recut = start + examples, recut + coverage.recut
        judged += coverage.programs - coverage.lost
        failures += [_described(fault, directory) for fault in results.faults if _counts(fault)]
        if failures or (judged >= wanted and 2 * recut >= judged):
            break
    else:
        failures.append(f"{row}: of {start} programs {judged} were judged, and only {recut} cut differently")
    verdict: Cell = "fail" if failures else "pass"
    return SuiteResult(
        row, coverage.device, {"segmentation": verdict}, programs=judged, recut=recut
    ), failures


def _counts(fault: Fault) -> bool:
    """A program that nvFuser refuses to compile says nothing about streams."""
    is_refusal = fault.symptom.kind.cause is Cause.CRASHED and not fault.symptom.is_fatal
    return fault.standing is Standing.FUZZER or not is_refusal


def _described(fault: Fault, directory: Path) -> str:
    script = f"The shrunk program is in {directory / fault.name}.py"
    return "\n".join([fault.title, fault.symptom.message, fault.symptom.case.first.source(), script])
