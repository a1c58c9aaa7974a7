"""A generated program as a raw nvFuser `FusionDefinition`."""

from functools import partial
from typing import Any, Literal

from rngparity.backends.executor import Executor
from rngparity.backends.front_ends import GENERATED_PROGRAMS
from rngparity.backends.nvfuser_segments import recording_segments
from rngparity.backends.stream_models import NVFUSER_STREAMS
from rngparity.core.errors import UsageError
from rngparity.core.evidence import Coverage
from rngparity.programs.fusion import lower

Offsets = Literal["implicit", "explicit"]


def _lower(offsets: Offsets, fn: Any) -> Any:
    return lower(fn.program, offsets=offsets)


def _coverage(offsets: Offsets, *_: object) -> Coverage:
    return Coverage(True, f"one FusionDefinition with {offsets} offsets")


def _with_explicit_offsets(label: str) -> tuple[Executor, str]:
    return nvfuser_direct(label, "explicit"), 'rngparity.executor("nvfuser_direct", offsets="explicit")'


def nvfuser_direct(label: str, offsets: Offsets = "implicit") -> Executor:
    if offsets not in ("implicit", "explicit"):
        raise UsageError(f"offsets must be 'implicit' or 'explicit', not {offsets!r}")
    return Executor(
        label,
        partial(_lower, offsets),
        front_end=GENERATED_PROGRAMS,
        streams=NVFUSER_STREAMS,
        measure_coverage=partial(_coverage, offsets),
        record_segments=recording_segments,
        device="cuda",
        has_autograd=False,
        remedy=partial(_with_explicit_offsets, label) if offsets == "implicit" else None,
    )
