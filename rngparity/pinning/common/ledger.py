"""What a pinned function has compiled and pinned so far."""

import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from rngparity.compat.patches import replaced
from rngparity.core.draws import Line


@dataclass(frozen=True)
class PinnedDraw:
    """A random call that was pinned, in a compiled graph or else in code that ran eagerly."""

    op: str
    line: Line | None
    compiled: bool

    def __str__(self) -> str:
        where = "" if self.line is None else f" at {self.line.file}:{self.line.number}"
        return f"{self.op}{where}{'' if self.compiled else ' (not compiled)'}"


@dataclass(frozen=True, eq=False)
class GraphSummary:
    """One of Dynamo's graphs, or of Thunder's traces."""

    ops: int
    draws: tuple[PinnedDraw, ...]


@dataclass
class Ledger:
    streams: str
    calls: int = 0
    entries: dict[GraphSummary | PinnedDraw, None] = field(default_factory=dict)

    def open(self) -> AbstractContextManager[None]:
        """A block for one call."""
        self.calls += 1
        return replaced(_local, "ledger", self)


class _LedgerLocal(threading.local):
    ledger: Ledger | None = None


_local = _LedgerLocal()


def note(entry: GraphSummary | PinnedDraw) -> None:
    if _local.ledger is not None:
        _local.ledger.entries[entry] = None


def running_streams() -> str | None:
    """Those of the innermost pinned call that is running in this thread."""
    return None if _local.ledger is None else _local.ledger.streams
