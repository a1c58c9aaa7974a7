"""`pin`, `pin_info`, `pin_backend` and `pin_transform`."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, TypeVar, cast

from torch import nn

from rngparity.backends import requirements
from rngparity.backends.executor import Executor
from rngparity.backends.front_ends import is_jitted
from rngparity.core.errors import ExecutorUnavailable, PinError, UsageError
from rngparity.core.wording import count
from rngparity.pinning.common.ledger import GraphSummary, PinnedDraw
from rngparity.pinning.common.refusals import checked_streams
from rngparity.pinning.dispatch import PinSet, is_being_restored
from rngparity.pinning.dynamo.backend import Backend, bare_backend
from rngparity.pinning.executors import as_executor, pinned
from rngparity.pinning.modules import pinned_module

Pinnable = TypeVar("Pinnable", bound=Callable[..., Any])

_SIMULATE = "to use the simulated device, start the script with `rngparity simulate`"


class CompiledAlready(PinError, UsageError):
    """The program, or a part of it, has a compiler that cannot be pinned afterwards."""


def pin(
    fn: Pinnable,
    executor: str | Executor = "inductor",
    streams: str | None = None,
    *,
    methods: Iterable[str] = (),
) -> Pinnable:
    """`fn` compiled by `executor`, with random numbers that are the same under every executor.

    Args:
        fn: A function or an `nn.Module`. A pinned module shares all its state with the original.
        executor: A name as `rngparity.executor` takes it, or an `Executor`.
        streams: "eager" for the very numbers of eager PyTorch, or "philox" for numbers that fuse. None
            means those of the executor's own pin, as in "inductor+pin_philox", or else "eager".
        methods: More methods of a module to pin, beside `forward`, `forward_*` and Lightning's steps.

    Raises:
        PinError: From a call, if a draw cannot be pinned.
    """
    if not callable(fn) or inspect.isclass(fn):
        raise UsageError(f"fn must be a function or an nn.Module, not {fn!r:.80}")
    if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn):
        raise UsageError("fn is a generator or coroutine function, whose draws come after the call")
    _refuse_if_compiled(fn)
    names = (methods,) if isinstance(methods, str) else tuple(methods)
    if names and not isinstance(fn, nn.Module):
        raise UsageError("methods= is for an nn.Module: pin another object's methods one by one")
    chosen = as_executor(executor)
    streams = (chosen.pinned or "eager") if streams is None else streams
    pinned(chosen, streams)  # a name whose pin contradicts `streams` is refused, whatever stands in below
    if chosen.device == "cuda" and not requirements.has_gpu():
        if chosen.without_gpu is None:
            raise ExecutorUnavailable(f"{chosen.name} has no GPU here: {_SIMULATE}")
        chosen, notice = chosen.without_gpu()
        warnings.warn(f"{notice}: {_SIMULATE}", stacklevel=2)
    pins = PinSet(chosen, streams)
    if isinstance(fn, nn.Module):
        again = partial(pin, executor=executor, streams=streams, methods=names)
        return cast(Pinnable, pinned_module(fn, names, pins, again))
    call = wraps(fn)(pins.pinned(fn))
    vars(call)["__rngparity_pins__"] = pins
    return cast(Pinnable, call)


def _refuse_if_compiled(fn: Callable[..., Any]) -> None:
    remedy = "pass the original, and name the compiler in executor="
    if hasattr(fn, "get_compiler_config") or is_jitted(fn):
        raise CompiledAlready(f"fn is compiled already: {remedy}")
    for name, module in fn.named_modules() if isinstance(fn, nn.Module) and not is_being_restored(fn) else ():
        if is_jitted(module) or is_jitted(vars(module).get("forward")):
            raise CompiledAlready(f"{name or 'forward'} is compiled by thunder.jit already: {remedy}")


@dataclass(frozen=True)
class PinInfo:
    """What a pinned function or module has done so far.

    Attributes:
        graphs: The compiled graphs, or Thunder's traces, that it has run.
        draws: The random calls that it has pinned. Under eager's streams, uncompiled ones need no pinning.
    """

    executor: str
    streams: str
    calls: int
    graphs: tuple[GraphSummary, ...]
    draws: tuple[PinnedDraw, ...]

    def __str__(self) -> str:
        ops = count(sum(graph.ops for graph in self.graphs), "op")
        work = f"{ops} in {count(len(self.graphs), 'graph')}" if self.graphs else "nothing"
        head = f"{self.executor}, {self.streams} streams: {count(self.calls, 'call')}, {work} compiled"
        return "\n  ".join([head, *map(str, self.draws)])


def pin_info(pinned: Callable[..., Any]) -> PinInfo:
    """What a result of `pin` has compiled, and which draws it has pinned, in its calls so far."""
    pins = getattr(getattr(pinned, "__self__", pinned), "__rngparity_pins__", None)
    if not isinstance(pins, PinSet):
        raise UsageError(f"{pinned!r:.80} is not pinned: pin_info takes what rngparity.pin returned")
    entries = list(pins.ledger.entries)
    graphs = tuple(entry for entry in entries if isinstance(entry, GraphSummary))
    draws = [
        draw for entry in entries for draw in (entry.draws if isinstance(entry, GraphSummary) else [entry])
    ]
    return PinInfo(pins.executor.name, pins.streams, pins.ledger.calls, graphs, tuple(draws))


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
