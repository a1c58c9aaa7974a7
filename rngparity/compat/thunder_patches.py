"""The patches under which a check or a pin runs Thunder. They do nothing unless Thunder has been imported."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from rngparity.compat.patches import patched, setting, shared
from rngparity.core.portable import uniform_like

_RUN_FUNCTION = "_setup_frame_and_run_python_function"


def compile_data() -> Any:
    """That of the `thunder.jit` function that is being traced, or None."""
    module = sys.modules.get("thunder.core.compile_data")
    return None if module is None else module.get_compile_data()


@contextmanager
def stalls_refused() -> Iterator[None]:
    """End a trace that would not end by itself.

    Thunder interprets whatever Python it meets. In the `traceback` module that takes it up to hours, deaf
    to Ctrl-C. It gets there through `torch.manual_seed`, and through any error in one of thunderfx's graphs.
    """
    interpreter: Any = sys.modules.get("thunder.core.interpreter")
    if not hasattr(interpreter, _RUN_FUNCTION):
        yield
        return

    def refusing(run: Any, compiling: Any, running: Any, wrapped: Any, /, *args: Any, **kwargs: Any) -> Any:
        if interpreter.unwrap(wrapped).__code__.co_filename != traceback.__file__:
            return run(compiling, running, wrapped, *args, **kwargs)
        pending = [error for error in running.exception_stack if error is not None]
        callers = [frame.code.co_name for frame in running.frame_stack[-4:]]
        reason = f"to report {pending[-1]!r}" if pending else f"in {' > '.join(callers)}"
        stall = TimeoutError(f"Thunder would hang, tracing the traceback module {reason}")
        return interpreter.do_raise(stall)  # within the interpreted code, whose `with` blocks hold locks

    # Thunder recurses deeply, and the frames that the patch adds must not be what overflows.
    deeper = partial(setting, sys.getrecursionlimit, sys.setrecursionlimit, sys.getrecursionlimit() * 3 // 2)
    with patched(interpreter, _RUN_FUNCTION, refusing), shared("recursion limit", deeper):
        yield


def thunder_symbol_made_portable() -> AbstractContextManager[None]:
    """Let `thunder.torch.uniform_like` take real tensors, under whatever name the program imported it.

    It acts on all threads, since Dynamo cannot trace a test of the thread. Such a call would raise otherwise.
    """
    if "thunder.torch" not in sys.modules or "thunder" not in sys.modules:
        return nullcontext()
    return shared("uniform_like", lambda: _taking_tensors(sys.modules["thunder.torch"].uniform_like))


def _taking_tensors(symbol: Any) -> AbstractContextManager[None]:
    original = type(symbol)

    def call(self: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(a, Tensor):
            return uniform_like(a, *args, **kwargs)
        return original.__call__(self, a, *args, **kwargs)

    portable = type(original.__name__, (original,), {"__call__": call, "__slots__": ()})
    return setting(lambda: original, partial(object.__setattr__, symbol, "__class__"), portable)
