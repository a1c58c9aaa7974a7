"""Pinning the parts of a pinned program that its user has given to `torch.compile` already.

Dynamo takes such a part into the program's graph where it can. After a graph break the part is really
called, and would use its own backend. It then gets that backend, pinned.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch._dynamo import eval_frame

from rngparity.backends.parts import backend_of, is_users_compile
from rngparity.compat.patches import patched
from rngparity.pinning.dynamo.backend import PinningBackend, wrapped_backends
from rngparity.pinning.dynamo.compiled_graphs import is_in_pinned_graph


def pinning_compiled_parts(streams: str) -> AbstractContextManager[None]:
    return patched(eval_frame, "_callback_from_stance", partial(_pinned_callback, streams))


def _pinned_callback(streams: str, from_stance: Any, callback: Any) -> Any:
    if not callback or is_in_pinned_graph():
        return from_stance(callback)
    pinned = vars(callback).setdefault("pinned_by_rngparity", {})
    if streams not in pinned:
        pinned[streams] = _pinned_form(callback, streams) if is_users_compile() else None
    return from_stance(pinned[streams] or callback)


def _pinned_form(callback: Any, streams: str) -> Any:
    if any(isinstance(each, PinningBackend) for each in wrapped_backends(callback)):
        return None
    pinning = PinningBackend(backend_of(callback), streams, sees_calls=True, is_shared=True, is_borrowed=True)
    return torch._dynamo.optimize(pinning).callback  # type: ignore[union-attr]
