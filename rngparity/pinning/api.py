"""`pin`, `pin_backend` and `pin_transform`."""

import copy
import inspect
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import nn

from rngparity.backends import requirements
from rngparity.backends.executor import Executor
from rngparity.backends.front_ends import is_jitted
from rngparity.backends.parts import Pin, is_bypassed
from rngparity.core.errors import ExecutorUnavailable, PinError, UsageError
from rngparity.pinning.common.refusals import checked_streams
from rngparity.pinning.dynamo.backend import Backend, bare_backend, streams_being_traced
from rngparity.pinning.executors import as_executor, pinned

Pinnable = TypeVar("Pinnable", bound=Callable[..., Any])

_SIMULATE = "to use the simulated device, start the script with `rngparity simulate`"


def pin(fn: Pinnable, executor: str | Executor = "inductor", streams: str | None = None) -> Pinnable:
    """`fn` compiled by `executor`, with random numbers that are the same under every executor.

    Args:
        fn: A function or an `nn.Module`. A pinned module shares all its state with the original.
        executor: A name as `rngparity.executor` takes it, or an `Executor`.
        streams: "eager" for the very numbers of eager PyTorch, or "philox" for numbers that fuse. None
            means those of the executor's own pin, as in "inductor+pin_philox", or else "eager".

    Raises:
        PinError: From a call, if a draw cannot be pinned.
    """
    if not callable(fn) or inspect.isclass(fn):
        raise UsageError(f"fn must be a function or an nn.Module, not {fn!r:.80}")
    if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn):
        raise UsageError("fn is a generator or coroutine function, whose draws come after the call")
    if hasattr(fn, "get_compiler_config") or is_jitted(fn):
        raise UsageError("fn is compiled already: pass the original, and name the compiler in executor=")
    chosen = as_executor(executor)
    streams = (chosen.pinned or "eager") if streams is None else streams
    pinned(chosen, streams)  # a name whose pin contradicts `streams` is refused, whatever stands in below
    if chosen.device == "cuda" and not requirements.has_gpu():
        if chosen.without_gpu is None:
            raise ExecutorUnavailable(f"{chosen.name} has no GPU here: {_SIMULATE}")
        chosen, notice = chosen.without_gpu()
        warnings.warn(f"{notice}: {_SIMULATE}", stacklevel=2)
    chosen = pinned(chosen, streams)
    compiled = chosen.compile(fn)
    if chosen.caveat:
        compiled = _warning_once(compiled, chosen.caveat)
    call = _dispatcher(Pin(fn, chosen, compiled), streams)
    if isinstance(fn, nn.Module):
        return cast(Pinnable, _pinned_module(fn, call, executor, streams))
    return cast(Pinnable, wraps(fn)(call))


def pin_backend(backend: str | Backend = "inductor", streams: str = "eager") -> Backend:
    """A backend for `torch.compile` that pins the draws, and hands the rest to `backend`.

    With "philox" it needs `fullgraph=True`, since a backend cannot tell where a call begins.
    """
    if not isinstance(backend, str) and not callable(backend):
        raise UsageError(f"backend must be the name of a torch.compile backend, or one, not {backend!r}")
    return bare_backend(backend, checked_streams(streams))


def pin_transform(streams: str = "eager") -> Any:
    """A transform for `thunder.jit` that pins the draws."""
    checked_streams(streams)
    if reason := requirements.thunder():
        raise ExecutorUnavailable(reason)
    from rngparity.pinning.thunder.transform import PinTransform

    return PinTransform(streams)


def _warning_once(compiled: Any, caveat: Callable[[Any], str | None]) -> Callable[..., Any]:
    is_first = True

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        result = compiled(*args, **kwargs)
        if is_first and (warning := caveat(compiled.own)):
            warnings.warn(warning, stacklevel=5)
        is_first = False
        return result

    return call


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_inlined(streams: str) -> bool:
    """Whether the compiler that is tracing this call pins it the same way, and so may look inside."""
    thunder = sys.modules.get("thunder.core.compile_data")
    data = thunder.get_compile_data() if thunder and not torch.compiler.is_dynamo_compiling() else None
    if data is None:
        return streams_being_traced() == streams
    for transform in data.transforms:
        if getattr(transform, "streams", None) == streams:
            return True
    raise PinError(f"thunder.jit would unpin this function: give it rngparity.pin_transform({streams!r})")


def _dispatcher(made: Pin, streams: str) -> Callable[..., Any]:
    fn = made.original  # `backends.parts` finds it in the closure by this name

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(*args: Any, **kwargs: Any) -> Any:
        return (fn if is_bypassed(made, call) else made.compiled)(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and _is_inlined(streams):
            return fn(*args, **kwargs)
        return run(*args, **kwargs)

    return call


def _pinned_module(
    module: nn.Module, call: Callable[..., Any], executor: str | Executor, streams: str
) -> nn.Module:
    """An instance of a subclass, with the very `__dict__` of the original."""

    class Pinned(type(module)):  # type: ignore[misc]
        def forward(self, /, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        __call__ = forward  # the original runs the hooks

        def __reduce_ex__(self, _: Any) -> Any:
            return pin, (module, executor, streams)

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            return pin(copy.deepcopy(module, memo), executor, streams)

    Pinned.__name__ = Pinned.__qualname__ = type(module).__name__
    twin: nn.Module = object.__new__(Pinned)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
