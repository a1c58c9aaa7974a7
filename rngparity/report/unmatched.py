"""Naming the entries of a team's list that accept nothing, each with the problem that it comes nearest to."""

from collections.abc import Iterator

from rngparity.report.accepted import Acceptance
from rngparity.report.matching import ANY_PROPERTY, Problem
from rngparity.report.results import CheckResults


def unmatched_entries(report: CheckResults) -> Iterator[str]:
    """A line for each. A list serves many checks, so those that are for another are named in one line."""
    problems = [
        (executor, problem)
        for executor, examined in report.executors.items()
        for name, outcome in examined.outcomes.items()
        for problem in outcome.problems(name)
    ]
    elsewhere = []
    for number, entry in enumerate(report.accepted, 1):
        misses = [_differences(entry, report.program, *each) for each in problems]
        if any(entry.pattern.matches(executor, report.program, problem) for executor, problem in problems):
            continue
        name = f"accepted entry {number} ({entry.executor}, {entry.property}, {entry.cause}) matches nothing"
        nearest = min(filter(None, misses), key=len, default=[])
        if len(nearest) == 1 or (len(nearest) == 2 and _is_for(report, entry)):
            yield f"{name}; the near miss has {' and '.join(nearest)}"
        elif _is_for(report, entry):
            yield f"{name}; if that fault is gone, delete the entry"
        else:
            elsewhere.append(str(number))
    if elsewhere:
        yield f"accepted entries for other programs, executors or properties: {', '.join(elsewhere)}"


def _is_for(report: CheckResults, entry: Acceptance) -> bool:
    has_property = entry.property in (*report.properties, ANY_PROPERTY)
    return has_property and any(entry.pattern.applies_to(name, report.program) for name in report.executors)


def _differences(entry: Acceptance, program: str, executor: str, problem: Problem) -> list[str]:
    found = {"executor": executor, "property": problem.property, "cause": problem.cause, "program": program}
    differences = [
        f"the {key} {str(value)!r}, not {getattr(entry, key)!r}"
        for key, value in found.items()
        if getattr(entry, key) not in (value, None, ANY_PROPERTY)
    ]
    if entry.op is not None and problem.ops and entry.op not in problem.ops:
        differences.append(f"draws of {', '.join(sorted(problem.ops))}, not of {entry.op}")
    if entry.message not in problem.message:
        differences.append(f"the message {problem.message.splitlines()[0]!r}, without {entry.message!r}")
    return differences
