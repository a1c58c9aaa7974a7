"""A broken promise, with its evidence and its cause."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rngparity.core.draws import Draw
from rngparity.core.evidence import Segment
from rngparity.core.verdicts import Cause
from rngparity.core.wording import table
from rngparity.report.matching import Problem

CAUSES = {
    Cause.DROPPED: "an unused draw was removed",
    Cause.REORDERED: "the draws took their numbers in another order",
    Cause.MERGED: "two draws, or two parts of one, got the same numbers",
    Cause.REDRAWN: "numbers that must be reused were drawn again",
    Cause.FROZEN: "numbers that must be new were reused",
    Cause.UNSEEDED: "the compiler gave the draw a generator of its own, which later seeds do not reach",
    Cause.LAYOUT: "the same draw was laid out in another order in memory",
    Cause.ALGORITHM: "the draw was computed in another way",
    Cause.RANGE: "a value lies outside the draw's range",
    Cause.RESOLUTION: "the values are coarser than their dtype",
    Cause.MISCOMPILED: "the streams are right, and what was computed from them is not",
    Cause.CRASHED: "the executor raised an error, died or ran out of time",
    Cause.UNKNOWN: "no explanation that was tried gives the observed outputs",
}

MAX_DRAWS_LISTED = 8


class ReceivedStream(NamedTuple):
    """The stream that a draw got in one of the runs that were compared.

    Attributes:
        side, stream: The run and the stream, in words.
        number: The stream's turn at the generator, if that is known.
        is_absent: The draw was not made, or not used.
    """

    side: str
    stream: str
    number: int | None = None
    is_absent: bool = False

    @classmethod
    def numbered(cls, side: str, number: int, how: str = "") -> "ReceivedStream":
        return cls(side, f"stream {number}{how}", number)

    def __str__(self) -> str:
        return f"{self.side}: {self.stream}"


Fates = tuple[tuple[ReceivedStream | str, ...], ...]
"""For each draw, what it got on each side, or else a remark."""


@dataclass(frozen=True)
class Explanation:
    """A cause, the draws involved and, for each, what became of it."""

    cause: Cause
    draws: tuple[Draw, ...] = ()
    fates: Fates = ()


@dataclass(frozen=True)
class Finding:
    """A broken promise, with its evidence and its cause.

    Attributes:
        draws: The draws involved, perhaps none; `fates` says what became of each.
        details: What was observed, a line for each value.
        segments: By variant, the segments of each nvFuser fusion. Empty for other executors.
        device: Where it ran, if that is not the CPU.
        mend: The call that was seen to mend it.
    """

    executor: str
    property: str
    cause: Cause
    headline: str
    draws: tuple[Draw, ...] = ()
    fates: Fates = ()
    details: tuple[str, ...] = ()
    segments: Mapping[str, tuple[tuple[Segment, ...], ...]] = field(default_factory=dict, hash=False)
    seed: int = 0
    device: str | None = None
    mend: str | None = None
    message: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "cause", Cause(self.cause))
        object.__setattr__(self, "message", "\n  ".join(self._lines()))

    def __str__(self) -> str:
        return self.message

    def as_problem(self) -> Problem:
        return Problem(self.property, self.cause, self.message, frozenset(draw.op for draw in self.draws))

    def source_lines(self) -> set[tuple[str, int]]:
        return {(draw.file, draw.line) for draw in self.draws}

    def _lines(self) -> list[str]:
        fates = self.fates or ((),) * len(self.draws)
        pairs = zip(self.draws, fates, strict=True)
        rows = [(f"draw {draw.index}", draw.op, draw.place, *map(str, fate)) for draw, fate in pairs]
        lines = [f"{self.executor}{f' ({self.device})' if self.device else ''}: {self.headline}"]
        lines += table(rows[:MAX_DRAWS_LISTED])
        if len(rows) > MAX_DRAWS_LISTED:
            lines.append(f"and {len(rows) - MAX_DRAWS_LISTED} more draws")
        for variant, fusions in self.segments.items():
            lines.append(f"segments {variant}: {' | '.join(', '.join(map(str, cut)) for cut in fusions)}")
        lines += [*self.details, f"cause: {self.cause} ({CAUSES[self.cause]}); seed {self.seed}"]
        if self.mend is not None:
            lines.append(f"To mend: {self.mend}")
        return lines
