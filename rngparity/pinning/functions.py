"""A function that an executor has compiled with pinned draws."""

import inspect
import itertools
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import fx, nn
from torch._dynamo.exc import BackendCompilerFailed

from rngparity.backends.executor import Executor
from rngparity.backends.front_ends import is_jitted
from rngparity.compat.dynamo import around_compiles, stance
from rngparity.compat.thunder_patches import stalls_refused
from rngparity.core.errors import PinError, RngParityError
from rngparity.pinning.common import keyed_blocks, keys
from rngparity.pinning.common.keyed_blocks import KeyedBlock, refuse_eager_streams
from rngparity.pinning.common.loose_draws import paused
from rngparity.pinning.common.philox_calls import philox_call
from rngparity.pinning.common.rows.batch_part import NOT_FOLLOWED
from rngparity.pinning.common.rows.following import following_rows
from rngparity.pinning.dynamo.backend import backend_of_pin, pinning_compiles
from rngparity.pinning.dynamo.compiled_parts import pinning_compiled_parts
from rngparity.pinning.dynamo.settings import pinning_settings
from rngparity.pinning.dynamo.single_graphs import NeedsLongWay, SingleGraph, is_bare_compile

_serials = itertools.count(1)
_pins = 0
_shared_entries: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


class Method(nn.Module):
    """One method of a module, as a module. `is_step` is as for `keys.Count`."""

    def __init__(self, owner: nn.Module, function: Callable[..., Any], *, is_step: bool) -> None:
        super().__init__()
        self.owner, self.function, self.is_step = owner, function, is_step

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.owner, *args, **kwargs)


def _with_code(function: Any, code: CodeType) -> Any:
    copy = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def _renamed(code: CodeType) -> CodeType:
    return code.replace(co_name=f"{code.co_name}_pinned{next(_serials)}")


def _entry_class() -> type:
    class Entry(nn.Module):
        def __init__(self, model: nn.Module) -> None:  # no closure: Dynamo keeps classes for good
            super().__init__()
            self.model = model

        def forward(self, /, *args: Any, **kwargs: Any) -> Any:
            return self.model(*args, **kwargs)

    Entry.forward.__code__ = _renamed(Entry.forward.__code__)
    return Entry


def _entry(fn: Callable[..., Any], sharing: Hashable) -> Any:
    """`fn` behind another code object, on which Dynamo keeps graphs, counts recompiles and remembers sizes.

    Programs of one kind get the same one if they have the same `sharing`, unless that is None.
    """

    def made(kind: Hashable, make: Callable[[], Any]) -> Any:
        return make() if sharing is None else _shared_entries.setdefault((kind, sharing), make())

    if isinstance(fn, nn.Module):
        return made(id(fn.function if isinstance(fn, Method) else type(fn)), _entry_class)(fn)
    is_plain = type(fn) is FunctionType and not hasattr(fn, "__wrapped__")
    function = fn if is_plain else lambda *args, **kwargs: fn(*args, **kwargs)
    kind = id(getattr(fn, "__code__", fn)), function.__code__
    return _with_code(function, made(kind, lambda: _renamed(function.__code__)))


@dataclass
class _GraphByGraph:
    """A backend that gives each graph to an executor. `last` is what that made of the last one that ran."""

    compile: Callable[..., Any]
    last: Any = field(default=None, compare=False)

    def __call__(self, module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        compiled = self.compile(module)
        if "thunder" in sys.modules:
            import_module("rngparity.pinning.thunder.rewriting")

        def run(*args: Any) -> Any:
            self.last = compiled
            return compiled(*args)

        return run


class PinnedFunction:
    """The callable that a pinned executor makes.

    Args:
        is_shared: It shares its graphs with like programs, as under `torch.compile`.

    Attributes:
        jitted: Under `thunder.jit`, the function before it was pinned.
    """

    def __init__(self, fn: Callable[..., Any], executor: Executor, streams: str, *, is_shared: bool) -> None:
        global _pins
        self._executor, self._streams, self._serial = executor, streams, next(_serials)
        self._fn = fn
        self._is_step = isinstance(fn, Method) and fn.is_step
        self._by_graph = _GraphByGraph(executor.compile)
        self.jitted: Any = None
        self._single_graph: SingleGraph | None = None
        self._entry = (
            fn if executor.is_reference else _entry(fn, (executor.name, streams) if is_shared else None)
        )
        with pinning_compiles(streams, is_step=self._is_step, is_shared=is_shared) as backends:
            self._run = self._own = executor.compile(self._entry)
        if not callable(self._own):
            raise TypeError(f"compile() returned {type(self._own).__name__}, not a callable")
        self._front_end = "eager" if self._own is self._entry else "dynamo"
        if is_jitted(self._own) and self._is_step:
            notice = f"thunder.jit would run the Python of {fn.function.__qualname__} only once"  # type: ignore[attr-defined]
            warnings.warn(f"{notice}, so only its calls of the module itself are compiled", stacklevel=1)
            self._run, self._front_end = fn, "eager"
        elif is_jitted(self._own):
            self._hooks = _hooks_of(self._entry)
            self.wrap_jitted(self._own)
        elif not backends and self._own is not self._entry:
            # Nobody knows when this executor looks at the draws. So it is given graphs that have none.
            backends = [backend_of_pin(self._by_graph, streams, is_step=self._is_step, is_shared=is_shared)]
            self._run = torch.compile(self._entry, backend=backends[0])
        if self._front_end == "dynamo":
            _pins += 1
            # A step that does not draw takes no key, which only its count knows.
            is_allowed = not self._is_step and len(backends) == 1 and is_bare_compile(self._entry, self._run)
            self._single_graph = SingleGraph(self._entry, backends[0], is_allowed=is_allowed)

    @property
    def own(self) -> Any:
        """What the executor's `compile` returned. If it compiles graph by graph, the last that ran."""
        return self._own if self._by_graph.last is None else self._by_graph.last

    def wrap_jitted(self, jitted: Any) -> None:
        """Run this `thunder.jit` function, pinned after whatever transforms it has."""
        from thunder.core.transforms import add_transform

        from rngparity.pinning.thunder.transform import PinTransform

        self.jitted, self._front_end = jitted, "thunder"
        self._run = self._own = add_transform(jitted, transform=PinTransform(self._streams))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._single_graph is None:
            return self._run_watched(args, kwargs)
        if self._single_graph.is_ready() and keys.current_count() is None:
            block = keyed_blocks.local.block
            try:
                if block is None:
                    return self._single_graph.run(args, kwargs)
                if self._streams == "philox" and isinstance(block, KeyedBlock) and block.part is None:
                    with keys.counting(self._serial):
                        return self._single_graph.run(args, kwargs)
            except NeedsLongWay:
                pass
        with self._single_graph.observing():
            return self._run_watched(args, kwargs)

    def _run_watched(self, args: Any, kwargs: Any) -> Any:
        """Run the call ready for any Python in it to draw, to set generators, or to be recomputed."""
        eager, is_philox = self._front_end == "eager", self._streams == "philox"
        if not is_philox:
            refuse_eager_streams()
            with paused():
                if keys.count_to_join() is not None:
                    raise PinError(
                        "a function pinned to eager's streams was called inside one pinned to Philox's"
                    )
        with (
            stance(eager and is_philox),
            philox_call(self._serial, eager=eager, is_step=self._is_step) if is_philox else keys.set_aside(),
            self._following_rows(args, kwargs) if is_philox else paused(),
        ):
            if self._front_end == "thunder":
                return self._run_in_thunder(args, kwargs)
            return self._run(*args, **kwargs) if eager and is_philox else self._run_in_dynamo(args, kwargs)

    def _following_rows(self, args: Any, kwargs: Any) -> AbstractContextManager[None]:
        if (count := keys.current_count()) is None or count.part is None:
            return nullcontext()
        if self._front_end == "thunder":
            raise PinError(f"cannot pin this call: {NOT_FOLLOWED}")
        for_compiler = self._front_end == "dynamo"
        return following_rows(count.part, self._parameters, args, kwargs, for_compiler=for_compiler)

    @cached_property
    def _parameters(self) -> list[str]:
        """The names of the positional parameters."""
        fn = self._fn.module if isinstance(self._fn, nn.parallel.DistributedDataParallel) else self._fn
        function = partial(fn.function, None) if isinstance(fn, Method) else getattr(fn, "forward", fn)
        if inspect.isbuiltin(function):
            return []
        parameters = inspect.signature(function).parameters.values()
        return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]

    def _run_in_dynamo(self, args: Any, kwargs: Any) -> Any:
        settings = partial(pinning_settings, _pins, constant_floats=self._run is not self._own)
        with around_compiles(settings), pinning_compiled_parts(self._streams):
            try:
                return self._run(*args, **kwargs)
            except BackendCompilerFailed as failure:
                if isinstance(failure.inner_exception, RngParityError):
                    raise failure.inner_exception from None
                raise

    def _run_in_thunder(self, args: Any, kwargs: Any) -> Any:
        from rngparity.pinning.thunder.rewriting import drawn_states_kept

        if (hooks := _hooks_of(self._entry)) != self._hooks:  # Thunder would go on with the old ones
            self._hooks = hooks
            self.wrap_jitted(self._executor.compile(self._entry))
        with paused(), stalls_refused(), drawn_states_kept():
            return self._run(*args, **kwargs)


def _hooks_of(entry: Any) -> list[int]:
    modules = entry.modules() if isinstance(entry, nn.Module) else ()
    return [handle for module in modules for handle in (*module._forward_pre_hooks, *module._forward_hooks)]
