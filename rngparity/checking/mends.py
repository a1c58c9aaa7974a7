"""Trying the mends for what went wrong under an executor. Only one that was seen to work is advised."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rngparity.backends.executor import Executor
from rngparity.core.verdicts import Cause
from rngparity.judging.result import Topic
from rngparity.pinning.executors import pinned
from rngparity.properties import ALL_PROPERTIES
from rngparity.report.findings import Finding
from rngparity.report.results import ExecutorReport, Outcome

Examine = Callable[[Executor, Sequence[str]], ExecutorReport]
"""Checks these properties of the same program, under another executor."""


def with_mends(executor: Executor, report: ExecutorReport, examine: Examine) -> ExecutorReport:
    """The report, with a mend beside each finding and crash whose property is ok under that mend."""
    outcomes = dict(report.outcomes)
    # A worker that died or ran out of time reports no compiles, and a second try would take as long.
    waiting = [name for name, outcome in outcomes.items() if report.compiles and _is_worth_trying(outcome)]
    crashed, crash_mend = {name for name in waiting if outcomes[name].crashes}, None
    for mended, call in _candidates(executor):
        if not waiting:
            break
        retried = examine(mended, waiting)
        cured = {
            name for name in waiting if retried.compiles and _is_cured(name, retried.outcomes[name], mended)
        }
        for name in cured:
            findings = tuple(
                replace(finding, mend=finding.mend or call) for finding in outcomes[name].findings
            )
            outcomes[name] = replace(outcomes[name], findings=findings)
        if crashed and crashed <= cured:
            crash_mend = call
        waiting = [name for name in waiting if name not in cured or (name in crashed and not crash_mend)]
    return replace(report, outcomes=outcomes, crash_mend=crash_mend)


def _is_worth_trying(outcome: Outcome) -> bool:
    return bool(outcome.crashes) or any(map(_may_lie_in_torchs_streams, outcome.findings))


def _may_lie_in_torchs_streams(finding: Finding) -> bool:
    is_torchs = not finding.draws or any(draw.is_torchs for draw in finding.draws)
    return is_torchs and finding.cause is not Cause.MISCOMPILED


def _is_cured(property: str, retried: Outcome, mended: Executor) -> bool:
    """Where eager's numbers were asked for, stable ones of another kind are no mend."""
    needs_eagers = ALL_PROPERTIES[property].topic is Topic.EAGERS_STREAMS
    return retried.status.is_ok and (mended.matches_eager or not needs_eagers)


def _candidates(executor: Executor) -> Iterator[tuple[Executor, str]]:
    if executor.pinned or executor.is_reference or executor.keeps_parts:
        return
    if executor.remedy is not None:
        yield executor.remedy()
    named = executor.in_advice
    yield pinned(executor, "eager"), f"rngparity.pin(fn, executor={named})"
    yield pinned(executor, "philox"), f'rngparity.pin(fn, executor={named}, streams="philox")'
