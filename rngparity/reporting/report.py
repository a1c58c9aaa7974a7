"""The result of a check."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rngparity.errors import UsageError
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
    """

    program: str
    seed: int
    properties: tuple[str, ...]
    executors: Mapping[str, ExecutorReport]
    draws: tuple[Draw, ...] = ()
    notes: tuple[str, ...] = ()
    unavailable: Mapping[str, str] = field(default_factory=dict)

    @property
    def findings(self) -> list[Finding]:
        return [f for each in self.executors.values() for o in each.outcomes.values() for f in o.findings]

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
        cells = [(e.is_reference, o.status) for e in self.executors.values() for o in e.outcomes.values()]
        return (False, "pass") in cells and all(status in ("pass", "skipped") for _, status in cells)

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
