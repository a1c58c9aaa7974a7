"""A broken promise, with its evidence and its cause."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rngparity.backends.nvfuser_segments import Segment
from rngparity.tracing.draw import Draw

CAUSES = {
    "dropped": "an unused draw was removed",
    "reordered": "the draws took their numbers in another order",
    "merged": "two draws were made as one",
    "redrawn": "numbers that must be reused were drawn again",
    "frozen": "numbers that must be new were reused",
    "layout": "the same draw was laid out in another order in memory",
    "algorithm": "the draw was computed in another way",
    "range": "a value lies outside the draw's range",
    "resolution": "the values are coarser than their dtype",
    "miscompiled": "the streams are right, and what was computed from them is not",
    "crashed": "the executor raised an error, died or ran out of time",
    "unknown": "no explanation that was tried gives the observed outputs",
}

MAX_DRAWS_LISTED = 8


class Got(NamedTuple):
    """The stream that a draw got on one side of a comparison."""

    side: str
    stream: str

    def __str__(self) -> str:
        return f"{self.side}: {self.stream}"


Fates = tuple[tuple[Got | str, ...], ...]
"""For each draw, what it got on each side, or else a remark."""


@dataclass(frozen=True)
class Explanation:
    """A cause, the draws involved and, for each, what became of it."""

    cause: str
    draws: tuple[Draw, ...] = ()
    fates: Fates = ()


@dataclass(frozen=True)
class Finding:
    """Attributes:
    cause: A key of `CAUSES`.
    draws: The draws involved, perhaps none; `fates` says what became of each.
    details: What was observed, a line for each value.
    segments: By variant, the segments of each nvFuser fusion. Empty for other executors.
    device: Where it ran, if that is not the CPU.
    mend: The call that mends it, if pinning does.
    """

    executor: str
    property: str
    cause: str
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
        object.__setattr__(self, "message", "\n  ".join(self._lines()))

    def __str__(self) -> str:
        return self.message

    def _lines(self) -> list[str]:
        fates = self.fates or ((),) * len(self.draws)
        rows = [
            (f"draw {d.index}", d.op, d.place, *map(str, fate))
            for d, fate in zip(self.draws, fates, strict=True)
        ]
        shown = rows[:MAX_DRAWS_LISTED]
        widths = [max(map(len, column)) for column in zip(*shown, strict=False)]
        lines = [f"{self.executor}{f' ({self.device})' if self.device else ''}: {self.headline}"]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
        lines += [f"and {len(rows) - len(shown)} more draws"] * (len(rows) > len(shown))
        for variant, fusions in self.segments.items():
            lines.append(f"segments {variant}: {' | '.join(', '.join(map(str, cut)) for cut in fusions)}")
        lines += [*self.details, f"cause: {self.cause} ({CAUSES[self.cause]}); seed {self.seed}"]
        return lines + [f"To mend: {self.mend}"] * (self.mend is not None)
