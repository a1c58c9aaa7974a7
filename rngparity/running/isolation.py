"""Keeping a check out of the caller's compile caches.

Dynamo hangs its cache, and the recompile count, on code objects. After a graph break those are the
program's own. So each variant runs the program's functions on private copies of their code.
"""

import gc
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from torch._dynamo import pgo, trace_rules

from rngparity.compat.dynamo import around_compiles, without_compile_metrics
from rngparity.compat.patches import replaced, shared
from rngparity.core.blame import is_harness
from rngparity.tracing.calls import is_standard_library


def functions_running(codes: Collection[CodeType], entry: object) -> list[FunctionType]:
    """The live functions with one of these code objects that Dynamo could compile as a frame."""
    files = {code.co_filename for code in codes}
    files = {file for file in files if not is_standard_library(file) and not is_harness(file)}
    files = {file for file in files if not trace_rules.check_file(file).skipped}
    wanted = {id(code) for code in codes if code.co_filename in files}
    if isinstance(entry, FunctionType) and wanted <= {id(entry.__code__)}:
        return [entry] if wanted else []  # spares the search, which takes as long as a small compile
    return [f for f in gc.get_objects() if type(f) is FunctionType and id(f.__code__) in wanted]


def _copy(code: CodeType) -> CodeType:
    return code.replace(co_consts=tuple(_copy(c) if isinstance(c, CodeType) else c for c in code.co_consts))


class Isolation:
    """One variant's own code objects, and its own memory of which sizes have changed."""

    def __init__(self, functions: Sequence[FunctionType]) -> None:
        copies = {id(f.__code__): _copy(f.__code__) for f in functions}
        self._swaps = [(f, copies[id(f.__code__)]) for f in functions]
        self._size_history: Any = None

    @contextmanager
    def active(self) -> Iterator[None]:
        with around_compiles(self._own_size_history), without_compile_metrics(), ExitStack() as stack:
            for function, copy in self._swaps:
                stack.enter_context(shared(function, partial(replaced, function, "__code__", copy)))
            yield

    @contextmanager
    def _own_size_history(self) -> Iterator[None]:
        with replaced(pgo, "_CODE_STATE", self._size_history):
            try:
                yield
            finally:
                self._size_history = pgo._CODE_STATE
