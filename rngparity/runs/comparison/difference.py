"""What `diff` returns."""

import json
from dataclasses import dataclass, field

import numpy as np

from rngparity.report.as_html import template_environment
from rngparity.runs.comparison import plots
from rngparity.runs.comparison.parting import RankComparison, RunCause

SCHEMA_VERSION = 1


@dataclass(frozen=True, repr=False)
class Difference:
    """Where two runs part, and why.

    Attributes:
        step: The first that differs by more than rounding, or for `inconclusive` the first that is in doubt.
        rank: The one in which that was seen.
        compared: The first and the last step that both records have.
        evidence: At that step, how the weights, the data, the generators and the results compare.
        command: For `streams` and `values`, what records the step in full and checks it.
    """

    runs: tuple[str, str]
    cause: RunCause
    headline: str
    explanation: str
    step: int | None = None
    rank: int | None = None
    compared: tuple[int, int] | None = None
    evidence: dict[str, str] = field(default_factory=dict)
    mend: str | None = None
    command: str | None = None
    notes: tuple[str, ...] = ()
    comparison: RankComparison | None = field(default=None, compare=False)

    @property
    def ok(self) -> bool:
        return self.cause.is_ok

    def __str__(self) -> str:
        lines = [self.headline]
        if self.evidence:
            *entry, results = (f"{name}: {state}" for name, state in self.evidence.items())
            lines += ["   ".join(entry), results]
        lines.append(f"cause: {self.cause} ({self.explanation})")
        if self.mend:
            lines.append(f"To mend: {self.mend}")
        if self.command:
            lines.append(f"To find the draw or the op: {self.command}")
        return "\n  ".join([*lines, *(f"Note: {note}" for note in self.notes)])

    __repr__ = __str__

    def to_json(self) -> str:
        keys = "runs", "ok", "cause", "step", "rank", "compared", "evidence", "mend", "command", "notes"
        document = {"schema_version": SCHEMA_VERSION, **{key: getattr(self, key) for key in keys}}
        return json.dumps(document | {"message": str(self)}, indent=2)

    def to_html(self) -> str:
        """One page, with no script and nothing to fetch."""
        return self._rendered("page.html")

    def _repr_html_(self) -> str:
        return self._rendered("difference.html")

    def _rendered(self, name: str) -> str:
        with np.errstate(all="ignore"):
            shown = plots.plots_of(self.comparison, self.runs, self.step) if self.comparison else []
        template = template_environment().get_template(name)
        title = " against ".join(self.runs)
        return template.render(difference=self, plots=shown, frame=plots, title=title, body="difference.html")
