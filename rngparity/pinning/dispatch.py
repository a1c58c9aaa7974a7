"""The callable that stands for a pinned function, and what it does when another tool traces it."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rngparity.backends.executor import Executor
from rngparity.backends.parts import Pin, is_bypassed
from rngparity.compat.thunder_patches import compile_data
from rngparity.core.errors import PinError
from rngparity.pinning.common.ledger import Ledger
from rngparity.pinning.common.refusals import refusal
from rngparity.pinning.dynamo.backend import is_traced_by_dynamo, streams_being_traced
from rngparity.pinning.executors import as_executor, pinned
from rngparity.tracing.calls import current_line
from rngparity.tracing.kernels import DrawMode, KernelCall

_NO_KEY = (
    "an exported or traced graph cannot take a new key in each call. Export it in eval mode, "
    "or give the original to rngparity.pin with executor='export'"
)


class _RefusingDraws(DrawMode):
    def draw(self, call: KernelCall) -> Any:
        raise refusal(call.name, current_line(), _NO_KEY)

    def other(self, call: KernelCall) -> Any:
        return call.run()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_inlined(streams: str) -> bool:
    """Whether the compiler that is tracing this call pins it the same way, and so may look inside."""
    data = None if torch.compiler.is_dynamo_compiling() else compile_data()
    if data is None:
        if streams == "philox" and torch.compiler.is_exporting() and is_traced_by_dynamo():
            raise PinError(
                "a strict export hides whether a philox pin draws: use strict=False, or the original"
            )
        return streams_being_traced() == streams or (streams == "eager" and torch.compiler.is_exporting())
    for transform in data.transforms:
        if getattr(transform, "streams", None) == streams:
            return True
    raise PinError(f"thunder.jit would unpin this function: give it rngparity.pin_transform({streams!r})")


def run_pin(made: Pin, wrapper: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call of a pinned function that nothing traces. `rngparity.record` watches them here."""
    return (made.original if is_bypassed(made, wrapper) else made.compiled)(*args, **kwargs)


def _dispatcher(made: Pin, streams: str) -> Callable[..., Any]:
    fn = made.original  # `backends.parts` finds it in the closure by this name

    @torch.compiler.disable(reason="a pinned function runs its own graphs")  # type: ignore[untyped-decorator]
    def run(*args: Any, **kwargs: Any) -> Any:
        if streams == "philox" and (torch.compiler.is_exporting() or torch.jit.is_tracing()):
            with _RefusingDraws():
                return fn(*args, **kwargs)
        return run_pin(made, call, args, kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and _is_inlined(streams):
            return fn(*args, **kwargs)
        return run(*args, **kwargs)

    return call


def is_being_restored(fn: object) -> bool:
    """A copy of a module that refers to its own pinned form is pinned while it is still empty."""
    return isinstance(fn, nn.Module) and not vars(fn)


def _has_lazy_parameters(fn: Callable[..., Any]) -> bool:
    """A lazy module that is never called keeps them, so only the first call counts."""
    return isinstance(fn, nn.Module) and any(map(is_lazy, fn.parameters()))


class _OnFirstUse:
    """What an executor makes of a function. Most methods are never called, so it is made on first use."""

    def __init__(self, fn: Callable[..., Any], executor: Executor, ledger: Ledger) -> None:
        self._fn, self._executor, self._ledger = fn, executor, ledger
        self._caveat = executor.caveat

    @cached_property
    def function(self) -> Any:
        return self._executor.compile(self._fn, is_shared=True)  # type: ignore[call-arg]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._ledger.open():
            if self._ledger.calls == 1 and _has_lazy_parameters(self._fn):
                # A compiler would initialise them while it traces, out of their turn among the draws.
                return pinned(as_executor("eager"), self._ledger.streams).compile(self._fn)(*args, **kwargs)
            result = self.function(*args, **kwargs)
        caveat, self._caveat = self._caveat, None
        if caveat and (warning := caveat(self.function.own)):
            warnings.warn(warning, stacklevel=6)
        return result


class PinSet:
    """The functions that one call of `pin` has pinned: the program, and a module's methods."""

    def __init__(self, executor: Executor, streams: str) -> None:
        self.executor, self.streams, self.ledger = pinned(executor, streams), streams, Ledger(streams)
        self._pins: list[Pin] = []

    def pinned(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        compiled = _OnFirstUse(fn, self.executor, self.ledger)
        if not self._pins and not is_being_restored(fn):
            compiled.function  # noqa: B018  (an executor that refuses the program says so now)
        self._pins.append(Pin(fn, self.executor, compiled))
        return _dispatcher(self._pins[-1], self.streams)

    def use(self, executor: Executor) -> None:
        self.executor = pinned(executor, self.streams)
        for each in self._pins:
            each.executor, each.compiled = (
                self.executor,
                _OnFirstUse(each.original, self.executor, self.ledger),
            )
