"""The result of a check."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Literal

from rngparity.errors import UsageError
from rngparity.reporting.accepted import Acceptance, read_accepted
from rngparity.reporting.accuracy import Accuracy, AccuracyTable
from rngparity.reporting.findings import Finding
from rngparity.tracing.draw import Draw

Status = Literal["pass", "fail", "error", "inconclusive", "skipped"]


@dataclass(frozen=True)
class Outcome:
    """One property under one executor.

    Attributes:
        reasons: They explain any status but `fail`, or qualify a pass.
        crashes: Every crash that was met, also where a finding decides the status.
    """

    status: Status
    findings: tuple[Finding, ...] = ()
    reasons: tuple[str, ...] = ()
    crashes: tuple[str, ...] = ()
    accuracies: tuple[Accuracy, ...] = ()


@dataclass(frozen=True)
class ExecutorReport:
    """Attributes:
    is_reference: It is eager itself, whose passing shows nothing about a compiler.
    device: Where it ran, if that is not the CPU. A simulated device says so.
    coverage: How much it compiled.
    left: The draws that it left to another, and to whom.
    compiles: How many variants and probes it compiled.
    segments: By variant, how nvFuser cut each fusion.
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


@dataclass(frozen=True, repr=False)
class Report:
    """Attributes:
    program: The name of the function that was checked.
    draws: What it draws in eager.
    notes: What holds for all executors, such as a function that draws nothing.
    unavailable: The built-in executors left out of `executors=None`, and why.
    accepted: The team's own list of findings that do not count against `ok`.
    """

    program: str
    seed: int
    properties: tuple[str, ...]
    executors: Mapping[str, ExecutorReport]
    draws: tuple[Draw, ...] = ()
    notes: tuple[str, ...] = ()
    unavailable: Mapping[str, str] = field(default_factory=dict)
    accepted: tuple[Acceptance, ...] = ()

    @property
    def findings(self) -> list[Finding]:
        return [f for each in self.executors.values() for o in each.outcomes.values() for f in o.findings]

    @property
    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if self.acceptance_of(finding) is None]

    @property
    def accuracy(self) -> AccuracyTable:
        """What `values` measured of each output and gradient, under each executor."""
        measured = {
            name: e.outcomes["values"] for name, e in self.executors.items() if "values" in e.outcomes
        }
        return AccuracyTable.of({name: outcome.accuracies for name, outcome in measured.items()})

    @property
    def ok(self) -> bool:
        """Something other than eager passed, and nothing is `fail`, `error` or `inconclusive`."""
        cells = [
            (e.is_reference, self.standing(e.name, p)) for e in self.executors.values() for p in e.outcomes
        ]
        checked = (False, "pass") in cells or (False, "fail, accepted") in cells
        return checked and all(word in ("pass", "skipped") or "accepted" in word for _, word in cells)

    def accepting(self, path: str | PathLike[str]) -> "Report":
        """A copy whose `ok` overlooks the findings and crashes that a TOML file lists."""
        return replace(self, accepted=(*self.accepted, *read_accepted(path)))

    def acceptance_of(self, finding: Finding) -> Acceptance | None:
        return next((entry for entry in self.accepted if entry.covers(self.program, finding)), None)

    def standing(self, executor: object, property: str) -> str:
        """The status, with ", accepted" if all that went wrong is on the team's list."""
        outcome, name = self.outcome(executor, property), str(getattr(executor, "name", executor))
        if outcome.status not in ("fail", "error") or not set(outcome.reasons) <= set(outcome.crashes):
            return outcome.status
        crashes = (
            any(entry.covers_crash(self.program, name, property, crash) for entry in self.accepted)
            for crash in outcome.crashes
        )
        is_listed = self.accepted and all(crashes) and all(map(self.acceptance_of, outcome.findings))
        return outcome.status + ", accepted" * bool(is_listed)

    def outcome(self, executor: object, property: str) -> Outcome:
        """The status with its findings and reasons. `executor` is a name or an `Executor`."""
        name = str(getattr(executor, "name", executor))
        if name not in self.executors:
            raise UsageError(f"this report has no executor {name!r}, only {', '.join(self.executors)}")
        if property not in self.properties:
            raise UsageError(f"this report has no property {property!r}, only {', '.join(self.properties)}")
        return self.executors[name].outcomes[property]

    def status(self, executor: object, property: str) -> Status:
        return self.outcome(executor, property).status

    def __bool__(self) -> bool:
        return self.ok  # or else `assert check(...)` could never fail

    def __str__(self) -> str:
        from rngparity.reporting.text import as_text

        return as_text(self)

    __repr__ = __str__

    def to_json(self) -> str:
        from rngparity.reporting.as_json import as_json

        return as_json(self)

    def to_html(self) -> str:
        from rngparity.reporting.as_html import as_html

        return as_html(self)

    def _repr_html_(self) -> str:
        from rngparity.reporting.as_html import as_html

        return as_html(self, whole_page=False)
