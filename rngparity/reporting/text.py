"""A report as plain text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rngparity.reporting.accuracy import COLUMNS, AccuracyTable, cells
from rngparity.reporting.report import ExecutorReport, Report
from rngparity.reporting.wording import count

MAX_TENSORS_LISTED, EXECUTORS_ABREAST = 6, 3
ACCURACY_TITLE = "Error against float64, as a share of each tensor's size"


def as_text(report: Report) -> str:
    sections = [
        [title(report), *report.notes],
        table(
            [["", *report.properties]]
            + [
                [shown_name(e), *(report.standing(e.name, name) for name in report.properties)]
                for e in report.executors.values()
            ]
        ),
        *([finding.message] for finding in report.new_findings),
        [
            f"accepted: {finding.executor}: {finding.headline}: {entry.reason or finding.cause}"
            for finding in report.findings
            if (entry := report.acceptance_of(finding))
        ],
        accuracy_lines(report.accuracy),
        *(
            [f"{shown_name(e)}: {e.coverage}", *(f"  {r}" for r in remarks(e))]
            for e in report.executors.values()
        ),
        [f"not run: {name}: {reason}" for name, reason in report.unavailable.items()],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def title(report: Report) -> str:
    statuses = {
        report.standing(executor, name) for executor in report.executors for name in report.properties
    }
    problems = [count(len(report.new_findings), "finding")] * bool(report.new_findings)
    problems += ["not checked in full"] * ("fail" in statuses and not problems)
    problems += ["errors"] * ("error" in statuses) + ["inconclusive"] * ("inconclusive" in statuses)
    verdict = "ok" if report.ok else ", ".join(problems) or "not ok: no compiler was checked"
    return f"{report.program} ({count(len(report.draws), 'draw')}, seed {report.seed}): {verdict}"


def shown_name(executor: ExecutorReport) -> str:
    return f"{executor.name} ({executor.device})" if executor.device else executor.name


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def accuracy_lines(accuracy: AccuracyTable) -> list[str]:
    names = accuracy.most_telling(MAX_TENSORS_LISTED)
    if not names:
        return []
    lines = [
        ACCURACY_TITLE + f" ({len(names)} of {len(accuracy.rows):,})" * (len(names) < len(accuracy.rows))
    ]
    for start in range(0, len(accuracy.executors), EXECUTORS_ABREAST):
        shown = slice(start, start + EXECUTORS_ABREAST)
        columns = [["", "", *names], ["eager", "error", *map(accuracy.eager_cell, names)]]
        for position, executor in list(enumerate(accuracy.executors))[shown]:
            block = table([COLUMNS, *(cells(accuracy.rows[name][position]) for name in names)])
            columns.append([f"| {line}" for line in (executor, *block)])
        lines += table(list(zip(*columns, strict=True)))
    return lines


def remarks(executor: ExecutorReport) -> Iterator[str]:
    """What there is to say of an executor beside its findings, each thing once."""
    left, reasons = defaultdict(list), defaultdict(list)
    for draw, whom in executor.left:
        left[whom].append(f"draw {draw.index} ({draw.op}, {draw.place})")
    for whom, draws in left.items():
        yield f"left to {whom}: {', '.join(draws[:4])}" + f" and {len(draws) - 4} more" * (len(draws) > 4)
    yield from executor.notes
    for name, outcome in executor.outcomes.items():
        for reason in outcome.reasons:
            reasons[outcome.status, reason].append(name)
    for (status, reason), names in reasons.items():
        yield f"{', '.join(names)} ({status}): {reason}"
