"""Adding to the key of Inductor's graph cache which saved tensors a backward graph may overwrite.

Without that, a program that also returns a saved tensor gets the backward graph that was cached for one that
does not, and backward overwrites its output.
"""

from functools import cache
from typing import Any
from weakref import WeakSet

from torch._guards import TracingContext
from torch._inductor.codecache import FxGraphHashDetails
from torch._inductor.utils import get_donated_idxs

from rngparity.compat.patches import patch_for_good

_compiles: WeakSet[TracingContext] = WeakSet()
_is_everywhere = False


def key_by_donations(*, everywhere: bool = False) -> None:
    """For the graphs of the compile that is under way, or for all that this process compiles."""
    global _is_everywhere
    _patch()
    _is_everywhere |= everywhere
    if not everywhere:
        _compiles.add(TracingContext.get())


@cache
def _patch() -> None:
    def describe(original: Any, details: Any, /, *args: Any, **kwargs: Any) -> None:
        original(details, *args, **kwargs)
        if _is_everywhere or TracingContext.try_get() in _compiles:
            details.donated_buffers = get_donated_idxs()

    patch_for_good(FxGraphHashDetails, "__init__", describe)
