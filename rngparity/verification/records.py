"""What one device's process measured. Nothing here needs torch."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class Device:
    name: str
    simulated: bool
    capability: str
    multiprocessors: int
    max_threads: int
    """The most threads that eager uses for a draw. Larger draws depend on it."""


@dataclass(frozen=True)
class Output:
    values: NDArray[Any]
    tolerance: float
    """The absolute difference allowed between two devices: 0 for a uniform stream."""


@dataclass(frozen=True)
class MeasuredRun:
    """One case on one device."""

    outputs: tuple[Output, ...] = ()
    offset: int = 0
    """Where it left the CUDA generator."""
    segments: tuple[str, ...] = ()
    eager_size: int = 0
    """The number of elements in its eager draws, if it has any."""
    error: str | None = None


@dataclass(frozen=True)
class Measurements:
    device: Device
    versions: dict[str, str]
    runs: dict[str, MeasuredRun]
    guard: dict[str, str | None] = field(default_factory=dict)
    """Each of the guard's CUDA checks, and why it failed or None."""
