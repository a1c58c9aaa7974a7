"""The parts of a program that its user has compiled or pinned already: finding them, and bypassing them.

Each part is called through a wrapper, a function whose closure holds the original as `fn`. That is so for
`torch.compile` in all its spellings, for `thunder.jit`, and for `pin`.
"""

import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch._dynamo import eval_frame

from rngparity.backends.executor import Executor
from rngparity.compat.dynamo import forced_eager, is_compile_wrapper
from rngparity.compat.patches import patched, replaced, shared
from rngparity.core.blame import is_harness

# `torch.cond` and its like call `torch.compile` themselves, in eager too.
_TORCHS_OWN = ("torch._higher_order_ops", "torch.nn.attention")


@dataclass(eq=False)
class Pin:
    """One call of `pin`. `compiled` is what the pinned `executor` made of `original`."""

    original: Callable[..., Any]
    executor: Executor
    compiled: Callable[..., Any]


@dataclass(eq=False)
class CompiledPart:
    """A function or a module that the user has compiled or pinned.

    Attributes:
        compiler: The call that made it, in words.
        wrappers: One decorator may have made several. One that the program makes for each call is gone.
        calls: Counts its calls, if they do not show as Dynamo's graphs.
    """

    compiler: str
    matches_eager: bool
    wrappers: list[FunctionType] = field(default_factory=list)
    pin: Pin | None = None
    calls: Callable[[], int] | None = None


class _Local(threading.local):
    finder: "PartFinder | None" = None


_local = _Local()


def is_bypassed(pin: Pin, wrapper: Any) -> bool:
    """Asked by a pinned function before each call: whether to call the original in its place."""
    if _local.finder is not None:
        _local.finder.meet_pin(pin, wrapper)
    return _local.finder is not None


def _caller() -> FrameType:
    """The frame that called a patched function."""
    frame = inspect.currentframe()
    while frame is not None and is_harness(frame.f_code.co_filename) and frame.f_back is not None:
        frame = frame.f_back
    assert frame is not None
    return frame


def is_users_compile() -> bool:
    """Whether a patched function was called by the wrapper of something that the user compiled."""
    frame = _caller()
    is_wrapper = is_compile_wrapper(frame.f_code)
    return is_wrapper and not str(getattr(frame.f_locals["fn"], "__module__", "")).startswith(_TORCHS_OWN)


def backend_of(callback: Any) -> Any:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def _of_dynamo(callback: Any) -> CompiledPart:
    backend = backend_of(callback)
    name = str(getattr(backend, "compiler_name", getattr(backend, "__name__", type(backend).__name__)))
    falls_back = name == "inductor" and bool(getattr(backend, "config", {}).get("fallback_random"))
    is_pinned_to_eager = getattr(getattr(backend, "compiler_fn", None), "streams", None) == "eager"
    matches_eager = name in ("eager", "aot_eager") or falls_back or is_pinned_to_eager
    return CompiledPart(f"torch.compile with {name}", matches_eager)


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        if cell != type(cell)():
            yield cell.cell_contents


class PartFinder:
    """Runs a program eagerly whatever it has compiled, and notes those parts."""

    def __init__(self) -> None:
        self._parts: dict[int, tuple[object, CompiledPart]] = {}  # by something that only its wrappers hold
        self._wrapper_codes: set[int] = set()

    @contextmanager
    def running_eagerly(self) -> Iterator[None]:
        with forced_eager(), replaced(_local, "finder", self), ExitStack() as stack:
            stack.enter_context(patched(eval_frame, "_callback_from_stance", self._meet_dynamo))
            if thunder := sys.modules.get("thunder"):
                # A jitted function calls its original, with a warning, if it takes Thunder to be tracing.
                stack.enter_context(patched(thunder, "is_tracing", self._meet_thunder))
                stack.enter_context(patched(thunder, "_recursive_jit_call_warning", lambda _: None))
            yield

    def parts(self) -> list[CompiledPart]:
        """Those met so far. A frame does not know its function, so all functions are searched."""
        codes, self._wrapper_codes = self._wrapper_codes, set()
        for function in gc.get_objects() if codes else ():
            if type(function) is FunctionType and id(function.__code__) in codes:
                for held in _closure(function):
                    _, part = self._parts.get(id(held), (None, None))
                    if part is not None and function not in part.wrappers:
                        part.wrappers.append(function)
        return [part for _, part in self._parts.values()]

    def meet_pin(self, pin: Pin, wrapper: FunctionType) -> None:
        words = f"rngparity.pin with {pin.executor.name}"
        part = CompiledPart(words, pin.executor.matches_eager, [wrapper], pin)
        self._parts.setdefault(id(pin), (pin, part))

    def _meet(self, marker: object, frame: FrameType, make: Callable[[], CompiledPart]) -> None:
        if id(marker) not in self._parts:
            self._parts[id(marker)] = marker, make()
            self._wrapper_codes.add(id(frame.f_code))

    def _meet_dynamo(self, from_stance: Callable[[Any], Any], callback: Any) -> Any:
        if callback and is_users_compile():
            self._meet(callback, _caller(), partial(_of_dynamo, callback))
        return from_stance(callback)

    def _meet_thunder(self, is_tracing: Callable[[], bool]) -> bool:
        frame = _caller()
        if (statistics := frame.f_locals.get("weakref_cs")) is None:
            return is_tracing()
        counts = statistics()
        self._meet(statistics, frame, lambda: CompiledPart("thunder.jit", False, calls=lambda: counts.calls))
        return True


def _forwarding_code(wrapper: FunctionType) -> CodeType:
    """Code for a wrapper that only calls the original. It must have the same free variables."""
    names = ", ".join(wrapper.__code__.co_freevars)
    source = f"""
def outer({names}):
    def bypassed(*args, **kwargs):
        nonlocal {names}
        return fn(*args, **kwargs)
    return bypassed
"""
    scope: dict[str, Any] = {}
    exec(compile(source, f"{__file__}:bypassed", "exec"), scope)
    code: CodeType = scope["outer"](*wrapper.__code__.co_freevars).__code__
    return code


class Bypass:
    """Makes these parts plain calls of their originals, which another compiler can then take in.

    Each instance has code objects of its own, since Dynamo keeps its cache on them.
    """

    def __init__(self, parts: Sequence[CompiledPart]) -> None:
        self._swaps = [(wrapper, _forwarding_code(wrapper)) for part in parts for wrapper in part.wrappers]

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper, code in self._swaps:
                stack.enter_context(shared((Bypass, wrapper), partial(replaced, wrapper, "__code__", code)))
            yield
