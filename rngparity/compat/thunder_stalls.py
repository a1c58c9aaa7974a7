"""Ending a Thunder trace that would not end by itself. Uses private Thunder names.

Thunder interprets whatever Python it meets. In the `traceback` module that takes it from minutes to hours,
deaf to Ctrl-C. It gets there through `torch.manual_seed`, and through any error in one of thunderfx's graphs.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch


@contextmanager
def stalls_refused() -> Iterator[None]:
    interpreter: Any = sys.modules.get("thunder.core.interpreter")
    interpret = getattr(interpreter, "_setup_frame_and_run_python_function", None)

    def refusing(compiling: Any, running: Any, wrapped: Any, /, *args: Any, **kwargs: Any) -> Any:
        if interpreter.unwrap(wrapped).__code__.co_filename == traceback.__file__:
            pending = [error for error in running.exception_stack if error is not None]
            callers = [frame.code.co_name for frame in running.frame_stack[-4:]]
            reason = f"to report {pending[-1]!r}" if pending else f"in {' > '.join(callers)}"
            # Raised within the interpreted code, so that its `with` blocks release their locks.
            return interpreter.do_raise(
                TimeoutError(f"Thunder would hang, tracing the traceback module {reason}")
            )
        assert interpret is not None
        return interpret(compiling, running, wrapped, *args, **kwargs)

    with ExitStack() as stack:
        if interpret is not None:
            stack.enter_context(patch.object(interpreter, "_setup_frame_and_run_python_function", refusing))
            # Thunder recurses deeply, and the frames that this adds must not be what overflows.
            stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())
            sys.setrecursionlimit(sys.getrecursionlimit() * 3 // 2)
        yield
