"""The layout of a finding's picture: its draws in the middle, and on each side the streams that they got."""

import linecache
import re
from dataclasses import dataclass

from rngparity.reporting.findings import Finding, Got
from rngparity.tracing.draw import Draw

MAX_DRAWS_PICTURED = 16
_NO_STREAM = ("not made", "unused")


@dataclass(frozen=True)
class Stream:
    """Attributes:
    number: Its turn at the generator, which chooses its colour; None for other numbers, or none at all.
    draws: The rows of the draws that got it.
    """

    label: str
    number: int | None
    draws: tuple[int, ...]

    @property
    def is_absent(self) -> bool:
        return self.label in _NO_STREAM


@dataclass(frozen=True)
class Picture:
    """Attributes:
    sides: One or two titles, each with its streams in the generator's order. So lines cross where draws swap.
    """

    draws: tuple[Draw, ...]
    sides: tuple[tuple[str, tuple[Stream, ...]], ...]
    left_out: int


def picture_of(finding: Finding) -> Picture:
    draws = finding.draws[:MAX_DRAWS_PICTURED]
    fates = finding.fates[: len(draws)] or ((finding.cause,),) * len(draws)
    sides = []
    for column in zip(*fates, strict=False):
        rows: dict[tuple[str, int | None], list[int]] = {}
        for row, fate in enumerate(column):
            label = fate.stream if isinstance(fate, Got) else fate
            # Only numbered streams are shared: two draws with "other numbers" do not have the same ones.
            rows.setdefault((label, row if _number(label) is None else None), []).append(row)
        streams = [Stream(label, _number(label), tuple(got)) for (label, _), got in rows.items()]
        numbered = iter(sorted((s for s in streams if s.number is not None), key=lambda s: s.number or 0))
        ordered = tuple(stream if stream.number is None else next(numbered) for stream in streams)
        sides.append((column[0].side if isinstance(column[0], Got) else finding.executor, ordered))
    return Picture(draws, tuple(sides), len(finding.draws) - len(draws))


def _number(label: str) -> int | None:
    found = re.match(r"stream (\d+)", label)
    return int(found[1]) if found else None


def source_of(draw: Draw) -> str:
    return linecache.getline(draw.file, draw.line).strip()
