"""A report as plain text."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from rngparity.core.verdicts import Cause, Status
from rngparity.core.wording import count, table
from rngparity.report.accuracy import COLUMNS, AccuracyTable, cells
from rngparity.report.findings import Finding
from rngparity.report.results import CheckResults, ExecutorReport
from rngparity.report.unmatched import unmatched_entries

MAX_TENSORS_LISTED, EXECUTORS_ABREAST = 6, 3
ACCURACY_TITLE = "Error against float64, as a share of each tensor's size"


def as_text(report: CheckResults) -> str:
    executors = report.executors.values()
    rows = [
        [shown_name(e), *(report.standing(e.name, name) for name in report.properties)] for e in executors
    ]
    sections = [
        [title(report), *notes(report)],
        table([["", *report.properties], *rows]),
        *([entry] for entry in entries(report.new_findings)),
        [
            f"accepted: {finding.executor}: {finding.headline}: {entry.reason or finding.cause}"
            for finding in report.findings
            if (entry := report.acceptance_of(finding))
        ],
        list(unmatched_entries(report)),
        accuracy_lines(report.accuracy),
        *([f"{shown_name(e)}: {e.coverage}", *(f"  {r}" for r in remarks(e))] for e in executors),
        [f"not run: {name}: {reason}" for name, reason in report.unavailable.items()],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def title(report: CheckResults) -> str:
    statuses, problems = report.statuses_that_count, []
    if report.new_findings:
        problems.append(count(len(report.new_findings), "finding"))
    elif Status.FAIL in statuses:
        problems.append("not checked in full")
    if Status.ERROR in statuses:
        problems.append("errors")
    if Status.INCONCLUSIVE in statuses:
        problems.append("inconclusive")
    verdict = "ok" if report.ok else ", ".join(problems) or "not ok: no compiler was checked"
    return f"{report.program} ({count(len(report.draws), 'draw')}, seed {report.seed}): {verdict}"


def notes(report: CheckResults) -> Iterator[str]:
    """What must be read with the verdict."""
    yield from report.notes
    if names := [each.name for each in report.executors.values() if each.has_own_numbers]:
        yield f"For one seed, the random numbers under {', '.join(names)} are not eager's."


def entries(findings: Sequence[Finding]) -> list[str]:
    """One for each faulty line of the program, however many properties it breaks."""
    return ["\n".join(_entry(group)) for group in _by_faulty_line(findings)]


def _by_faulty_line(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Each joins the first earlier one, of its executor, that is about one of the same lines."""
    groups: list[list[Finding]] = []
    for finding in findings:
        own = (group for group in groups if group[0].executor == finding.executor)
        if group := next((g for g in own if any(f.source_lines() & finding.source_lines() for f in g)), None):
            group.append(finding)
        else:
            groups.append([finding])
    return groups


def _entry(findings: Sequence[Finding]) -> list[str]:
    """The first finding that has a cause, in full, and a line for each of the others."""
    first, *others = sorted(findings, key=lambda finding: finding.cause is Cause.UNKNOWN)
    lines = [first.message]
    for finding in others:
        further = [draw for draw in finding.draws if draw not in first.draws]
        more = f"; also {', '.join(f'draw {d.index} at {d.place}' for d in further[:3])}" if further else ""
        lines.append(f"  also `{finding.property}`: {finding.headline} (cause: {finding.cause}{more})")
        if finding.mend != first.mend:
            lines.append(
                f"    To mend: {finding.mend}" if finding.mend else "    That mend does not cover this."
            )
    return lines


def shown_name(executor: ExecutorReport) -> str:
    return f"{executor.name} ({executor.device})" if executor.device else executor.name


def accuracy_lines(accuracy: AccuracyTable) -> list[str]:
    names = accuracy.most_telling(MAX_TENSORS_LISTED)
    if not names:
        return []
    is_partial = len(names) < len(accuracy.rows)
    lines = [ACCURACY_TITLE + (f" ({len(names)} of {len(accuracy.rows):,})" if is_partial else "")]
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
    left = defaultdict(list)
    for draw, whom in executor.left:
        left[whom].append(f"draw {draw.index} ({draw.op}, {draw.place})")
    for whom, draws in left.items():
        more = f" and {len(draws) - 4} more" if len(draws) > 4 else ""
        yield f"left to {whom}: {', '.join(draws[:4])}{more}"
    yield from executor.notes
    yield from reasons_of(executor, tuple(Status))
    if executor.crash_mend:
        yield f"To mend the crash: {executor.crash_mend}"


def reasons_of(executor: ExecutorReport, statuses: Collection[Status]) -> Iterator[str]:
    """The reasons for the outcomes with these statuses, each once with the properties that share it."""
    reasons = defaultdict(list)
    for name, outcome in executor.outcomes.items():
        for reason in outcome.reasons if outcome.status in statuses else ():
            reasons[outcome.status, reason].append(name)
    for (status, reason), names in reasons.items():
        yield f"{', '.join(names)} ({status}): {reason}"
