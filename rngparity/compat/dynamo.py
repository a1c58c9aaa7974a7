"""Dynamo's settings, for one thread's compiles or for the whole process."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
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


_thread = threading.local()  # has an ExitStack, `forcing`, while it wants compiled functions to run eagerly


def is_forcing_eager() -> bool:
    return hasattr(_thread, "forcing")


def _force_eager(eager: bool) -> None:
    if eager:
        stack = ExitStack()
        stack.enter_context(forced_eager())
        _thread.forcing = stack
    else:
        vars(_thread).pop("forcing").close()


@contextmanager
def stance(eager: bool) -> Iterator[None]:
    """If `eager`, compiled functions run eagerly in the block, whatever this thread's outer block says."""
    with ExitStack() as stack:
        if eager != is_forcing_eager():
            _force_eager(eager)
            stack.callback(_force_eager, not eager)
        yield
