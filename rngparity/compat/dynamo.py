"""Dynamo's settings, for one thread's compiles or for the whole process."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch
from torch._dynamo import convert_frame, guards, utils

from rngparity.compat.patches import patched, shared


def is_compile_wrapper(code: CodeType | None) -> bool:
    """Whether it is the code of the function that `torch.compile` puts around what it is given."""
    return code is not None and code.co_name == "compile_wrapper"


def around_compiles(settings: Callable[[], AbstractContextManager[Any]]) -> AbstractContextManager[None]:
    """Enter `settings` for each frame that this thread compiles. Meanwhile no other thread can compile."""

    def compile_frame(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with convert_frame.compile_lock, settings():
            return original(*args, **kwargs)

    return patched(convert_frame, "_compile", compile_frame)


@contextmanager
def without_compile_metrics() -> Iterator[None]:
    """Spare this thread's compiles the work that only feeds Dynamo's log: half of what a small one costs.

    Dynamo times the new guards, flushing the CPU's caches first, and copies every setting.
    """
    with ExitStack() as stack:
        for module, name, result in (
            (guards, "profile_guard_manager", 0.0),
            (utils, "_scrubbed_inductor_config_for_logging", None),
            (utils, "_get_dynamo_config_for_logging", None),
        ):
            if hasattr(module, name):
                stack.enter_context(patched(module, name, lambda *_, result=result: result))
        yield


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
