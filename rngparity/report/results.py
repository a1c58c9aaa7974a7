"""What a check found, as plain data."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from rngparity.core.draws import Draw
from rngparity.core.errors import UsageError
from rngparity.core.verdicts import Cause, Status
from rngparity.report.accepted import Acceptance
from rngparity.report.accuracy import Accuracy, AccuracyTable
from rngparity.report.findings import Finding
from rngparity.report.limits import DetectionLimits
from rngparity.report.matching import Problem


@dataclass(frozen=True)
class Outcome:
    """One property under one executor.

    Attributes:
        reasons: They explain any status but `fail`, or qualify a pass.
        crashes: Every crash of the executor that was met, also where a finding decides the status.
        harness_bugs: The same for rngparity's own, each with its traceback.
    """

    status: Status
    findings: tuple[Finding, ...] = ()
    reasons: tuple[str, ...] = ()
    crashes: tuple[str, ...] = ()
    accuracies: tuple[Accuracy, ...] = ()
    harness_bugs: tuple[str, ...] = ()
    limits: tuple[DetectionLimits, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "status", Status(self.status))

    def problems(self, property: str) -> Iterator[Problem]:
        """All that went wrong. A finding does not hide a crash or a doubt, nor one crash another."""
        if self.status.is_ok:
            return
        yield from (replace(finding.as_problem(), property=property) for finding in self.findings)
        yield from (Problem(property, Cause.CRASHED, crash) for crash in self.crashes)
        yield from (Problem(property, Cause.CRASHED, bug, is_harness_bug=True) for bug in self.harness_bugs)
        errors = (*self.crashes, *self.harness_bugs)
        cause = Cause.CRASHED if self.status is Status.ERROR and not errors else Cause.UNDECIDED
        yield from (Problem(property, cause, reason) for reason in self.reasons if reason not in errors)


@dataclass(frozen=True)
class ExecutorReport:
    """Every property under one executor.

    Attributes:
        is_reference: It is eager itself, whose passing shows nothing about a compiler.
        device: Where it ran, if that is not the CPU. A simulated device says so.
        coverage: How much it compiled.
        left: The draws that it left to another, and to whom.
        compiles: How many variants and probes it compiled.
        segments: By variant, how nvFuser cut each fusion.
        has_own_numbers: For one seed it does not give eager's outputs, and it was not asked to.
        crash_mend: The call that was seen to end its crashes.
    """

    name: str
    outcomes: Mapping[str, Outcome]
    is_reference: bool = False
    device: str | None = None
    coverage: str = ""
    left: tuple[tuple[Draw, str], ...] = ()
    compiles: int = 0
    segments: Mapping[str, tuple[tuple[str, ...], ...]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    has_own_numbers: bool = False
    crash_mend: str | None = None

    @property
    def accuracies(self) -> list[Accuracy]:
        return [row for outcome in self.outcomes.values() for row in outcome.accuracies]

    @property
    def limits(self) -> tuple[DetectionLimits, ...]:
        """For each draw whose numbers are the executor's own, the least faults that would have shown."""
        return next((outcome.limits for outcome in self.outcomes.values() if outcome.limits), ())


@dataclass(frozen=True, repr=False)
class CheckResults:
    """Every property under every executor, and the verdict. `Report` adds the ways to show it.

    Attributes:
        program: The name of the function that was checked.
        draws: What it draws in eager.
        notes: What holds for all executors, such as a function that draws nothing.
        unavailable: The built-in executors left out of `executors=None`, and why.
        accepted: The team's own list of findings that do not count against `ok`.
        other_properties: Those that were not checked, which that list may name too.
    """

    program: str
    seed: int
    properties: tuple[str, ...]
    executors: Mapping[str, ExecutorReport]
    draws: tuple[Draw, ...] = ()
    notes: tuple[str, ...] = ()
    unavailable: Mapping[str, str] = field(default_factory=dict)
    accepted: tuple[Acceptance, ...] = ()
    other_properties: tuple[str, ...] = ()

    @property
    def findings(self) -> list[Finding]:
        return [f for each in self.executors.values() for o in each.outcomes.values() for f in o.findings]

    @property
    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if self.acceptance_of(finding) is None]

    @property
    def accuracy(self) -> AccuracyTable:
        """How near each output and gradient is to the float64 reference, under each executor."""
        return AccuracyTable.of({name: each.accuracies for name, each in self.executors.items()})

    @property
    def statuses_that_count(self) -> set[Status]:
        """Those of the outcomes that are not accepted."""
        cells = itertools.product(self.executors, self.properties)
        return {self.status(*cell) for cell in cells if not self.is_accepted(*cell)}

    @property
    def ok(self) -> bool:
        """Something other than eager passed, and nothing is `fail`, `error` or `inconclusive`."""
        compilers = [each for each in self.executors.values() if not each.is_reference]
        statuses = {outcome.status for each in compilers for outcome in each.outcomes.values()}
        was_checked = Status.PASS in statuses or Status.FAIL in statuses
        return was_checked and all(status.is_ok for status in self.statuses_that_count)

    def acceptance_of(self, finding: Finding) -> Acceptance | None:
        return self._acceptance_of(finding.executor, finding.as_problem())

    def is_accepted(self, executor: object, property: str) -> bool:
        """Whether something went wrong, and all of it is on the team's list."""
        problems = list(self.outcome(executor, property).problems(property))
        return bool(problems) and all(self._acceptance_of(_name_of(executor), each) for each in problems)

    def standing(self, executor: object, property: str) -> str:
        """The text of one cell of the table."""
        status = self.status(executor, property)
        return f"{status}, accepted" if self.is_accepted(executor, property) else str(status)

    def outcome(self, executor: object, property: str) -> Outcome:
        """The status with its findings and reasons. `executor` is a name or an `Executor`."""
        name = _name_of(executor)
        if name not in self.executors:
            raise UsageError(f"this report has no executor {name!r}, only {', '.join(self.executors)}")
        if property not in self.properties:
            raise UsageError(f"this report has no property {property!r}, only {', '.join(self.properties)}")
        return self.executors[name].outcomes[property]

    def status(self, executor: object, property: str) -> Status:
        return self.outcome(executor, property).status

    def __bool__(self) -> bool:
        return self.ok  # or else `assert check(...)` could never fail

    def _acceptance_of(self, executor: str, problem: Problem) -> Acceptance | None:
        return next((e for e in self.accepted if e.pattern.matches(executor, self.program, problem)), None)


def _name_of(executor: object) -> str:
    return str(getattr(executor, "name", executor))
