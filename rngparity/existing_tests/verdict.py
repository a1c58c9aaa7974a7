"""What a worker tells of one watched call. It is plain text, so that reading it takes no torch."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["findings", "undecided", "ok", "no draws", "repeated", "not checked"]


@dataclass(frozen=True)
class Checked:
    status: Status
    executor: str | None = None
    details: tuple[str, ...] = ()
