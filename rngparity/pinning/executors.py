"""The pinned form of an executor."""

import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.exc import BackendCompilerFailed

from rngparity.backends import registry
from rngparity.backends.executor import Executor
from rngparity.backends.front_ends import DYNAMO, GENERATED_PROGRAMS, TORCH_CALLS, is_jitted
from rngparity.backends.names import parse_name
from rngparity.backends.stream_models import PINNED_STREAMS
from rngparity.compat.dynamo import around_compiles, forced_eager
from rngparity.core.errors import PinError, RngParityError, UsageError
from rngparity.core.evidence import Coverage
from rngparity.pinning.common import keys
from rngparity.pinning.common.loose_draws import paused, philox_call
from rngparity.pinning.common.refusals import checked_streams
from rngparity.pinning.dynamo.backend import PinningBackend, pinning_compiles
from rngparity.pinning.fusions import pinned_fusion
from rngparity.tracing.dynamo import Observation

_thread = threading.local()  # has an ExitStack, `forcing`, while it wants compiled functions to run eagerly


def _force_eager(eager: bool) -> None:
    if eager:
        stack = ExitStack()
        stack.enter_context(forced_eager())
        _thread.forcing = stack
    else:
        vars(_thread).pop("forcing").close()


@contextmanager
def stance(eager: bool) -> Iterator[None]:
    """If `eager`, compiled functions run eagerly in the block, lest they draw numbers of their own."""
    with ExitStack() as stack:
        if eager != hasattr(_thread, "forcing"):
            _force_eager(eager)
            stack.callback(_force_eager, not eager)
        yield


_serials = itertools.count(1)
_pins = 0


def _own_entry(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` behind a code object of its own, on which Dynamo counts recompiles and remembers sizes."""
    serial = next(_serials)

    def renamed(function: Any) -> Any:
        code = function.__code__.replace(co_name=f"{function.__code__.co_name}_pinned{serial}")
        copy = FunctionType(
            code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        vars(copy).update(vars(function))
        return copy

    if type(fn) is FunctionType and not hasattr(fn, "__wrapped__"):
        return renamed(fn)  # type: ignore[no-any-return]
    if not isinstance(fn, nn.Module):
        return renamed(lambda *args, **kwargs: fn(*args, **kwargs))  # type: ignore[no-any-return]

    class Entry(nn.Module):
        def __init__(self, model: nn.Module) -> None:  # no closure: Dynamo keeps classes for good
            super().__init__()
            self.model = model

        @renamed
        def forward(self, /, *args: Any, **kwargs: Any) -> Any:
            return self.model(*args, **kwargs)

    return Entry(fn)


class PinnedFunction:
    """A function that an executor has compiled with pinned draws.

    Attributes:
        own: What the executor's `compile` returned. If it compiles graph by graph, the last that ran.
        jitted: Under `thunder.jit`, the function before it was pinned.
    """

    def __init__(self, fn: Callable[..., Any], executor: Executor, streams: str) -> None:
        global _pins
        self._executor, self._streams = executor, streams
        self.jitted: Any = None
        entry = fn if executor.is_reference else _own_entry(fn)
        with pinning_compiles(streams) as backends:
            self._run = self.own = executor.compile(entry)
        if not callable(self.own):
            raise TypeError(f"compile() returned {type(self.own).__name__}, not a callable")
        self._front_end = "eager" if self.own is entry else "dynamo"
        if is_jitted(self.own):
            self.wrap_jitted(self.own)
        elif not backends and self.own is not entry:
            # Nobody knows when this executor looks at the draws. So it is given graphs that have none.
            backend = PinningBackend(self._compile_graph, streams, sees_calls=True)
            self._run = torch.compile(entry, backend=backend)
        if self._front_end == "dynamo":
            _pins += 1

    def wrap_jitted(self, jitted: Any) -> None:
        """Run this `thunder.jit` function, pinned after whatever transforms it has."""
        from thunder.core.transforms import add_transform

        from rngparity.pinning.thunder.transform import PinTransform

        self.jitted, self._front_end = jitted, "thunder"
        self._run = self.own = add_transform(jitted, transform=PinTransform(self._streams))

    def _compile_graph(self, module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        compiled = self._executor.compile(module)
        if "thunder" in sys.modules:
            import_module("rngparity.pinning.thunder.rewriting")

        def run(*args: Any) -> Any:
            self.own = compiled
            return compiled(*args)

        return run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        eager = self._front_end == "eager"
        if self._streams == "eager" and keys.current_count() is not None:
            raise PinError("a function pinned to eager's streams was called inside one pinned to Philox's")
        if eager and self._streams == "eager":
            return self._run(*args, **kwargs)
        if self._front_end == "thunder":
            with paused(), stance(eager=False):
                return self._run(*args, **kwargs)
        with (
            stance(eager),
            philox_call(eager=eager) if self._streams == "philox" else nullcontext(),
            nullcontext() if eager else around_compiles(_dynamo_settings),
        ):
            try:
                return self._run(*args, **kwargs)
            except BackendCompilerFailed as failure:
                if not eager and isinstance(failure.inner_exception, RngParityError):
                    raise failure.inner_exception from None
                raise


def _dynamo_settings() -> Any:
    config = torch._dynamo.config
    # After a graph break all pins share the program's code objects, so each brings an allowance of its own.
    limit = config.recompile_limit
    limit = min(limit * (_pins + 1), max(limit, config.accumulated_recompile_limit))
    # Without their own stream, NumPy's draws would become torch's.
    return config.patch(recompile_limit=limit, use_numpy_random_stream=True)


def _compile(executor: Executor, streams: str, fn: Callable[..., Any]) -> Any:
    if reason := executor.refuses(fn):
        raise UsageError(f"{executor.name} cannot be given this function: {reason}")
    if executor.front_end == GENERATED_PROGRAMS:
        return pinned_fusion(fn, streams)
    return PinnedFunction(fn, executor, streams)


def _coverage(executor: Executor, streams: str, compiled: Any, seen: Observation) -> Coverage:
    coverage = executor.coverage(getattr(compiled, "own", compiled), seen)
    summary = "plain PyTorch" if executor.is_reference else coverage.summary
    return replace(coverage, summary=f"{summary}; pinned to {streams} streams")


def pinned(executor: Executor, streams: str) -> Executor:
    """The executor, under its own name, with the draws of whatever it compiles pinned."""
    checked_streams(streams)
    if executor.keeps_parts:
        raise UsageError(
            f"{executor.name} compiles nothing itself, so it cannot be pinned: pin the program or its parts "
            "with rngparity.pin and another executor"
        )
    if executor.pinned is not None:
        if executor.pinned != streams:
            raise UsageError(f"executor {executor.name!r} is pinned to {executor.pinned} streams already")
        return executor
    return replace(
        executor,
        compile=partial(_compile, executor, streams),
        matches_eager=streams == "eager",
        # An executor that traces by itself is given Dynamo's graphs, once they are pinned.
        front_end=DYNAMO if executor.front_end == TORCH_CALLS else executor.front_end,
        measure_coverage=partial(_coverage, executor, streams),
        streams=(*PINNED_STREAMS, *executor.streams) if streams == "philox" else executor.streams,
        compiled=None,
        pinned=streams,
        standard=None if streams == "eager" or executor.is_reference else _pinned_eager(),
    )


def _pinned_eager() -> Executor:
    return executor("eager+pin_philox", "pinned eager")


def executor(name: str, label: str | None = None, **options: Any) -> Executor:
    """The executor of this name, with options for its compiler, as in `executor("inductor", dynamic=True)`.

    Args:
        name: `NAME[+cuda][+explicit][+pin_eager | +pin_philox]`. NAME is built in, or `module:attribute`.
        label: Its name in reports, which tells two configurations apart.
    """
    parsed = parse_name(name)
    unpinned = registry.unpinned_executor(parsed, name if label is None else label, options)
    return unpinned if parsed.pin is None else pinned(unpinned, parsed.pin)


def as_executor(given: str | Executor) -> Executor:
    return given if isinstance(given, Executor) else executor(given)
