"""What one test of the suite found."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

import pytest

_KEY = "rngparity"

Cell = Literal["fail", "known", "undecided", "pass", "skipped"]


@dataclass(frozen=True)
class SuiteResult:
    """What one test found. It travels as JSON in the test's report, so xdist and JUnit carry it.

    Attributes:
        verdicts: By property.
        known: The names of the known faults that showed, and `missed` of those that should have and did not.
        segments: By variant, how nvFuser cut each fusion.
        note: A line for under the table.
        programs, recut: For a test of many programs, how many were judged, and how many cut differently.
    """

    row: str | None = None
    device: str | None = None
    verdicts: dict[str, Cell] = field(default_factory=dict)
    known: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    segments: dict[str, str] = field(default_factory=dict)
    unavailable: str | None = None
    note: str | None = None
    programs: int = 1
    recut: int | None = None

    @property
    def was_cut_differently(self) -> bool:
        """`segmentation` is skipped unless a boundary moved."""
        judged = self.verdicts.get("segmentation") in ("pass", "known", "fail")
        return judged and len(set(self.segments.values())) > 1

    def attach_to(self, item: pytest.Item) -> None:
        item.user_properties.append((_KEY, json.dumps(asdict(self))))

    @classmethod
    def attached_to(cls, report: pytest.TestReport) -> list["SuiteResult"]:
        return [cls(**json.loads(str(value))) for key, value in report.user_properties if key == _KEY]
