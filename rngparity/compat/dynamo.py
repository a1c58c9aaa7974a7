"""Dynamo's settings, for one thread's compiles or for the whole process."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo import convert_frame

from rngparity.compat.patches import patched, shared


def around_compiles(settings: Callable[[], AbstractContextManager[Any]]) -> AbstractContextManager[None]:
    """Enter `settings` for each frame that this thread compiles. Meanwhile no other thread can compile."""

    def compile_frame(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with convert_frame.compile_lock, settings():
            return original(*args, **kwargs)

    return patched(convert_frame, "_compile", compile_frame)


def forced_eager() -> AbstractContextManager[Any]:
    """Compiled functions run eagerly. Torch has one stance for all threads."""
    return shared("stance", lambda: torch.compiler.set_stance("force_eager"))
