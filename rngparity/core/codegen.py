"""Functions made from generated source text."""

import hashlib
import linecache
from collections.abc import Callable
from typing import Any


def publish(function: Callable[..., Any], source: str) -> None:
    """Give a function a file name of its own, and show its lines to tracebacks and compilers."""
    file = f"<{function.__name__} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    function.__code__ = function.__code__.replace(co_filename=file)


def function_from_source(source: str, name: str, scope: dict[str, Any]) -> Callable[..., Any]:
    # No `__name__` in the scope: Dynamo would import that module to look up the function's globals.
    exec(source, scope)
    function: Callable[..., Any] = scope[name]
    publish(function, source)
    return function
