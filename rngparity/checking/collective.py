"""One report for an executor, from those of all ranks."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from rngparity.backends.executor import Executor
from rngparity.checking.examination import CheckOptions, unexamined
from rngparity.core.errors import UsageError
from rngparity.core.verdicts import Status
from rngparity.core.wording import describe
from rngparity.report.results import ExecutorReport, Outcome
from rngparity.running.ranks import RankFailure, gather

T = TypeVar("T")

NOTE = (
    "Each rank ran the program by itself: gradients were not reduced, and in other collectives the other "
    "ranks contributed zeros."
)
_WORST_FIRST = (Status.ERROR, Status.FAIL, Status.INCONCLUSIVE, Status.PASS, Status.SKIPPED)


@contextmanager
def refused_together() -> Iterator[None]:
    """A block that reads the caller's arguments. If it raises on one rank, it raises on all."""
    error: Exception | None = None
    try:
        yield
    except Exception as raised:
        error = raised
    refusals = gather(lambda: error and describe(error))
    if error is not None:
        raise error
    for rank, refusal in enumerate(refusals):
        if refusal:
            raise UsageError(f"check was refused on rank {rank}: {refusal}")


def require_one_question(executors: Sequence[Executor], options: CheckOptions, try_mends: bool) -> None:
    questions = gather(lambda: ([executor.name for executor in executors], options, try_mends))
    for rank, question in enumerate(questions):
        if question != questions[0]:
            raise UsageError(
                f"ranks 0 and {rank} must give check the same executors, properties, seed and options"
            )


def failed(executor: Executor, options: CheckOptions, failure: RankFailure) -> ExecutorReport:
    return unexamined(executor, options, Outcome(Status.ERROR, reasons=(str(failure),)))


def on_all_ranks(
    executor: Executor, options: CheckOptions, examine: Callable[[], ExecutorReport]
) -> ExecutorReport:
    """The same report on every rank."""
    try:
        reports = gather(examine)
    except RankFailure as failure:
        return failed(executor, options, failure)
    outcomes = {name: _merged([report.outcomes[name] for report in reports]) for name in options.properties}
    return replace(
        reports[0],
        outcomes=outcomes,
        compiles=min(report.compiles for report in reports),
        notes=_texts([report.notes for report in reports]),
        has_own_numbers=any(report.has_own_numbers for report in reports),
    )


def _union(by_rank: Sequence[Iterable[T]], key: Callable[[T], Hashable]) -> list[tuple[T, str]]:
    """Each item once, with the ranks that have it, in words, unless all do."""
    found: dict[Hashable, tuple[T, dict[int, None]]] = {}
    for rank, items in enumerate(by_rank):
        for item in items:
            found.setdefault(key(item), (item, {}))[1][rank] = None
    return [
        (
            item,
            ""
            if len(ranks) == len(by_rank)
            else f"on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}",
        )
        for item, ranks in found.values()
    ]


def _texts(by_rank: Sequence[Iterable[str]]) -> tuple[str, ...]:
    return tuple(f"{where}: {text}" if where else text for text, where in _union(by_rank, str))


def _merged(outcomes: Sequence[Outcome]) -> Outcome:
    worst = min(outcomes, key=lambda outcome: _WORST_FIRST.index(outcome.status))
    findings = _union([each.findings for each in outcomes], lambda f: (f.cause, frozenset(f.source_lines())))
    return replace(
        worst,
        findings=tuple(replace(f, details=(*f.details, where)) if where else f for f, where in findings),
        reasons=_texts(
            [each.reasons if each.status.is_ok == worst.status.is_ok else () for each in outcomes]
        ),
        crashes=_texts([each.crashes for each in outcomes]),
        harness_bugs=_texts([each.harness_bugs for each in outcomes]),
    )
