"""An executor's compiled form of a function, with its draws pinned. Uses private Dynamo and Thunder names."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.exc import BackendCompilerFailed

from rngparity.backends.executor import Executor
from rngparity.errors import RngParityError
from rngparity.pinning import keys
from rngparity.pinning.dynamo_backend import PinningBackend, pinning_compiles
from rngparity.pinning.loose_draws import paused, philox_call
from rngparity.pinning.refusals import PinError
from rngparity.pinning.stances import stance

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
        def __init__(self) -> None:
            super().__init__()
            self.model = fn

        @renamed
        def forward(self, /, *args: Any, **kwargs: Any) -> Any:
            return self.model(*args, **kwargs)

    return Entry()


class Compiled:
    """Called as the function is.

    Attributes:
        own: What the executor's `compile` returned, or for one that is given graphs, last returned.
        jitted: Under `thunder.jit`, the function before it was pinned.
    """

    def __init__(self, fn: Callable[..., Any], executor: Executor, streams: str) -> None:
        global _pins
        self._executor, self._streams = executor, streams
        self.jitted: Any = None
        entry = fn if executor.traits.family == "eager" else _own_entry(fn)
        with pinning_compiles(streams) as backends:
            self._run = self.own = executor.compile(entry)
        if not callable(self.own):
            raise TypeError(f"compile() returned {type(self.own).__name__}, not a callable")
        self._front_end = "eager" if self.own is entry else "dynamo"
        if hasattr(self.own, "_lc_cd"):
            self.pin_jitted(self.own)
        elif not backends and self.own is not entry:
            # Nobody knows when this executor looks at the draws. So it is given graphs that have none.
            self._run = torch.compile(
                entry, backend=PinningBackend(self._compile_graph, streams, sees_calls=True)
            )
        _pins += self._front_end == "dynamo"

    def pin_jitted(self, jitted: Any) -> None:
        """Run this `thunder.jit` function, pinned after whatever transforms it has."""
        from thunder.core.transforms import add_transform

        from rngparity.pinning.thunder_transform import PinTransform

        self.jitted, self._front_end = jitted, "thunder"
        self._run = self.own = add_transform(jitted, transform=PinTransform(self._streams))

    def _compile_graph(self, module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        compiled = self._executor.compile(module)
        if "thunder" in sys.modules:
            import_module("rngparity.pinning.thunder_rewriting")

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
            nullcontext() if eager else _dynamo_settings(),
        ):
            return self._run(*args, **kwargs)


@contextmanager
def _dynamo_settings() -> Iterator[None]:
    config = torch._dynamo.config
    limit, numpy_stream = config.recompile_limit, config.use_numpy_random_stream
    # After a graph break all pins share the program's code objects, so each brings an allowance of its own.
    config.recompile_limit = min(limit * (_pins + 1), max(limit, config.accumulated_recompile_limit))
    config.use_numpy_random_stream = True  # or else NumPy's draws would become torch's
    try:
        yield
    except BackendCompilerFailed as failure:
        if isinstance(failure.inner_exception, RngParityError):
            raise failure.inner_exception from None
        raise
    finally:
        config.recompile_limit, config.use_numpy_random_stream = limit, numpy_stream
