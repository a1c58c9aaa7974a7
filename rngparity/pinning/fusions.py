"""A generated program as a raw nvFuser fusion, with pinned draws."""

from collections.abc import Callable
from typing import Any

from rngparity.errors import UsageError
from rngparity.pinning import keys


def pinned_fusion(fn: Any, streams: str) -> Callable[..., Any]:
    from rngparity.programs.fusion import lower

    if not hasattr(fn, "program"):
        raise UsageError("nvfuser_direct takes generated programs only")
    if streams == "eager":
        raise UsageError("nvfuser_direct makes its own draws: pin it with streams='philox'")
    lowered = lower(fn.program, offsets="explicit")
    return lambda *tensors: lowered.with_key(tensors, keys.take(len(fn.program.draws))[0])
