"""A generated program as a raw nvFuser `FusionDefinition`."""

from functools import partial
from typing import Any, Literal

from rngparity.backends.executor import Executor, Traits
from rngparity.errors import UsageError
from rngparity.running.evidence import Coverage

Offsets = Literal["implicit", "explicit"]


def _lower(offsets: Offsets, fn: Any) -> Any:
    from rngparity.programs.fusion import lower

    return lower(fn.program, offsets=offsets)


def nvfuser_direct(label: str, offsets: Offsets = "implicit") -> Executor:
    if offsets not in ("implicit", "explicit"):
        raise UsageError(f"offsets must be 'implicit' or 'explicit', not {offsets!r}")
    traits = Traits(
        "nvfuser_direct",
        lambda *_: Coverage(True, f"one FusionDefinition with {offsets} offsets"),
        cuda="real or simulated",
        segments=True,
        lowers_programs=True,
        has_autograd=False,
    )
    return Executor(label, partial(_lower, offsets), traits=traits)
