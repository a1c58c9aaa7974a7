"""Checking one program under one row, and sorting what is found into known and new."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch._functorch import config as functorch_config  # private: it has no public home

from rngparity.checking import check
from rngparity.checking.known_faults import GENERATED, KnownFault
from rngparity.core.verdicts import Cause, Status
from rngparity.report.matching import Problem
from rngparity.report.results import ExecutorReport
from rngparity.suite.programs import SuiteProgram
from rngparity.suite.results import Cell, SuiteResult
from rngparity.suite.rows import Row


@dataclass(frozen=True)
class Judgement:
    """The problems of one program under one row.

    Attributes:
        new: What turns the run red.
        known: The expected failures.
        undecided: Why some properties say nothing either way.
    """

    result: SuiteResult
    new: list[Problem]
    known: list[tuple[Problem, KnownFault]]
    undecided: list[Problem]


def examine(
    row: Row, case: SuiteProgram, properties: Sequence[str], seed: int, *, try_mends: bool = False
) -> ExecutorReport:
    with functorch_config.patch(dict(case.functorch)):
        report = check(
            case.fn,
            case.args,
            executors=[row.executor()],
            properties=properties,
            seed=seed,
            try_mends=try_mends,
        )
    (examined,) = report.executors.values()
    return examined


def judge(row: Row, program: str, report: ExecutorReport, faults: Sequence[KnownFault]) -> Judgement:
    listed = [fault for fault in faults if fault.applies_to(row.base, program)]
    new, known, undecided = [], [], []
    verdicts: dict[str, Cell] = {}
    for name, outcome in report.outcomes.items():
        for problem in outcome.problems(name):
            fault = next((fault for fault in listed if fault.matches(row.base, program, problem)), None)
            if _decides_nothing(row, program, problem, fault):
                undecided.append(problem)
            elif fault is None or row.promises_no_faults:
                new.append(problem)
            else:
                known.append((problem, fault))
        found: dict[Cell, list[Problem]] = {
            "fail": new,
            "known": [problem for problem, _ in known],
            "undecided": undecided,
        }
        otherwise: Cell = "pass" if outcome.status is Status.PASS else "skipped"
        verdicts[name] = next((v for v in found if any(p.property == name for p in found[v])), otherwise)

    shown = list(dict.fromkeys(fault.name for _, fault in known))
    due = [] if row.promises_no_faults else [f.name for f in listed if _must_show(f, program, verdicts)]
    segments = {variant: " | ".join(map(", ".join, cuts)) for variant, cuts in report.segments.items()}
    missed = [name for name in due if name not in shown]
    result = SuiteResult(row.name, report.device, verdicts, shown, missed, segments)
    return Judgement(result, new, known, undecided)


def _decides_nothing(row: Row, program: str, problem: Problem, fault: KnownFault | None) -> bool:
    if problem.cause is Cause.UNDECIDED:
        # Chance may generate a program that shows nothing. The fixed ones are made to be decided, so there
        # a doubt is red unless it is listed: that is how an executor that compiles nothing is caught.
        return program == GENERATED or fault is not None
    # Numbering the draws cannot keep a compiler from refusing a generated program, as it does without.
    is_known_crash = problem.cause is Cause.CRASHED and fault is not None
    return is_known_crash and program == GENERATED and row.promises_no_faults


def _must_show(fault: KnownFault, program: str, verdicts: dict[str, Cell]) -> bool:
    """An entry's first program and first property are its witness."""
    is_witness = program == fault.programs[0] != GENERATED and fault.cause != Cause.UNDECIDED
    return is_witness and fault.properties[0] in verdicts
