"""What an executor shows of itself during a call."""

from dataclasses import dataclass, field

from rngparity.backends.nvfuser_segments import Segment
from rngparity.tracing.draw import Line, Sighting

Cuts = tuple[tuple[Segment, ...], ...]
"""The segments of each fusion that ran."""


@dataclass(frozen=True)
class Coverage:
    """How much of a call was compiled.

    Attributes:
        compiled: False if the call was no more than eager PyTorch.
        delegated: The lines of the draws that the executor handed on, and to whom.
    """

    compiled: bool
    summary: str
    delegated: tuple[tuple[Line | None, str], ...] = ()


@dataclass(frozen=True)
class Evidence:
    """Attributes:
    extras: How many draws and intermediates were returned beside the program's outputs.
    graphs: Whether Dynamo's graphs ran, so that a draw outside them was left to eager.
    """

    coverage: Coverage = Coverage(True, "plain PyTorch")
    cuts: Cuts | None = None
    sightings: list[Sighting] = field(default_factory=list)
    extras: int = 0
    graphs: bool = False
