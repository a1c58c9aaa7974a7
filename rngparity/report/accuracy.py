"""How near one output or gradient is to the float64 reference, and the table that shows it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Grade = Literal["identical", "rounding", "wrong"]


@dataclass(frozen=True)
class Accuracy:
    """All sizes are root mean squares, in the tensor's own units.

    Attributes:
        size: Of the reference. It is 0 for a tensor that is zero but for rounding.
        error, eager_error: The distance from the reference, with the same inputs and streams.
        cosine: The similarity to the reference. None if that is zero.
        detectable: An error above this, made on every call, is reported.
    """

    name: str
    grade: Grade
    size: float
    error: float
    eager_error: float
    cosine: float | None
    detectable: float

    @property
    def ratio(self) -> float | None:
        """The error in units of eager's. None where eager has none, as in float64."""
        return self.error / self.eager_error if self.eager_error else None

    def relative(self, amount: float) -> float:
        """As a share of the tensor's size, if it has one."""
        return amount / (self.size or 1.0)


def share(fraction: float) -> str:
    if fraction < 0.001:
        return f"{fraction:.0e}"
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{fraction:.1%}"


def cells(row: Accuracy | None) -> list[str]:
    """Under the headings `COLUMNS`."""
    if row is None:
        return [""] * len(COLUMNS)
    ratio = "-" if row.ratio is None else f"{row.ratio:.2g}" if row.ratio >= 100 else f"{row.ratio:.2f}"
    return [row.grade, error_cell(row, row.error), ratio, "-" if row.cosine is None else f"{row.cosine:.6f}"]


COLUMNS = ("verdict", "error", "x eager", "cosine")


def error_cell(row: Accuracy, error: float) -> str:
    return f"{row.relative(error):.1e}" + ("" if row.size else " abs") if error else "0"


@dataclass(frozen=True)
class AccuracyTable:
    """Executors side by side.

    Attributes:
        rows: For each tensor, its accuracy under each executor that has one.
    """

    executors: Sequence[str]
    rows: Mapping[str, Sequence[Accuracy | None]]

    @classmethod
    def of(cls, by_executor: Mapping[str, Sequence[Accuracy]]) -> "AccuracyTable":
        named = {executor: {row.name: row for row in rows} for executor, rows in by_executor.items() if rows}
        names = dict.fromkeys(name for rows in named.values() for name in rows)
        return cls(list(named), {name: [rows.get(name) for rows in named.values()] for name in names})

    def eager_cell(self, name: str) -> str:
        row = next(filter(None, self.rows[name]))
        return error_cell(row, row.eager_error)

    def most_telling(self, count: int) -> list[str]:
        """The first tensor, the wrong ones, then those with the largest errors; in the table's order."""

        def interest(name: str) -> tuple[bool, bool, float]:
            rows = list(filter(None, self.rows[name]))
            errors = [row.relative(row.error) for row in rows if row.size]
            is_wrong = any(row.grade == "wrong" for row in rows)
            return name == next(iter(self.rows)), is_wrong, max(errors, default=0)

        chosen = set(sorted(self.rows, key=interest, reverse=True)[:count])
        return [name for name in self.rows if name in chosen]
