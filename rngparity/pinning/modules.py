"""A pinned module: an instance of a subclass of the original's class, with the original's very `__dict__`."""

import copy
import inspect
import warnings
from collections.abc import Callable, Collection
from functools import partial, update_wrapper, wraps
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from rngparity.backends.executor import Executor
from rngparity.core.errors import PinError, UsageError
from rngparity.core.trees import tensors_of
from rngparity.generators import fingerprints
from rngparity.pinning.common.ledger import is_in_pinned_call
from rngparity.pinning.dispatch import PinSet
from rngparity.pinning.functions import Method

Function = Callable[..., Any]
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class _PinnedMethod:
    """Stands for a method of the class, and for whatever a library assigns to the module in its place."""

    def __init__(self, name: str, own: Function, pin: Callable[[Function], Function]) -> None:
        self._name, self._pin, self.alias = name, pin, f"_pinned_{name}"
        self._own = self._pinned(own)
        self._last_assigned: tuple[Any, Any] = None, None  # with its pinned form
        self._unpinned: WeakKeyDictionary[Function, Any] = WeakKeyDictionary()

    def _pinned(self, function: Function) -> Function:
        call = self._pin(function)
        return wraps(function)(lambda self, /, *args, **kwargs: call(*args, **kwargs))

    def __get__(self, twin: nn.Module | None, kind: Any = None) -> Any:
        if twin is None:
            return self._own
        if self._name in twin.__dict__:
            return self._pinned_assigned(twin.__dict__[self._name])
        return getattr(twin, self.alias)  # Dynamo can trace no other way to bind it

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _pinned_assigned(self, value: Any) -> Any:
        if self._last_assigned[0] is not value:
            call = self._pin(lambda _, /, *args, **kwargs: value(*args, **kwargs))
            if isinstance(value, MethodType):
                function = wraps(value.__func__)(lambda _, /, *args, **kwargs: call(*args, **kwargs))
                self._last_assigned = value, MethodType(function, value.__self__)
            else:
                self._last_assigned = value, (function := wraps(value)(call))
            self._unpinned[function] = value
        return self._last_assigned[1]

    def __set__(self, twin: nn.Module, value: Any) -> None:
        """Putting back what `__get__` gave must not pin the original, which shares the attribute."""
        function = getattr(value, "__func__", value)
        if function is self._own:
            vars(twin).pop(self._name, None)
        else:
            vars(twin)[self._name] = (
                self._unpinned.get(function, value) if isinstance(function, FunctionType) else value
            )

    def __delete__(self, twin: nn.Module) -> None:
        if vars(twin).pop(self._name, None) is None:
            raise AttributeError(self._name)


def _watched(function: FunctionType, pins: PinSet) -> Function:
    """A method that is not pinned. It warns if it computes with draws, and makes no pinned call."""

    @wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or is_in_pinned_call():
            return function(*args, **kwargs)
        calls, before = pins.ledger.calls, fingerprints()
        result = function(*args, **kwargs)
        moved = [name for name, state in fingerprints().items() if before.get(name, state) != state]
        is_torchs = any(name.startswith(("torch", "cuda")) for name in moved)
        if is_torchs and pins.ledger.calls == calls and any(t.grad_fn for t in tensors_of(result)):
            warnings.warn(
                f"{function.__qualname__} is neither pinned nor compiled, but it draws: "
                f"give rngparity.pin methods=[{function.__name__!r}]",
                stacklevel=2,
            )
        return result

    return method


def _methods(module: nn.Module, named: Collection[str], pins: PinSet, twin: nn.Module) -> dict[str, Any]:
    kind, children = type(module), {name for name, _ in module.named_children()}
    found = {name: inspect.getattr_static(kind, name, None) for name in dir(kind)}
    functions = {
        name: getattr(kind, name)
        for name, value in found.items()
        if isinstance(value, FunctionType | _PinnedMethod)
    }
    for name in set(named) - functions.keys():
        raise UsageError(f"{kind.__name__} has no method {name!r} to pin")

    def pin(function: Function, *, is_step: bool) -> Function:
        # A step gets the pinned module as `self`, so that its calls of itself stay calls of their own.
        return pins.pinned(Method(twin if is_step else module, function, is_step=is_step))

    methods: dict[str, Any] = {}
    for name, function in functions.items():
        if name == "forward" or name in _STEPS or name in named or name.startswith("forward_"):
            methods[name] = _PinnedMethod(name, function, partial(pin, is_step=name != "forward"))
        elif not name.startswith("_") and children & set(inspect.unwrap(function).__code__.co_names):
            methods[name] = _watched(function, pins)
    return methods


def pinned_module(module: nn.Module, methods: Collection[str], pins: PinSet, again: Function) -> nn.Module:
    """`again` pins another module in the same way."""
    base, call = type(module), pins.pinned(module)

    class Pinned(base):  # type: ignore[misc, valid-type]
        __module__, __qualname__, __doc__ = base.__module__, base.__qualname__, base.__doc__
        __rngparity_pins__ = pins

        def __init__(self, /, *args: Any, **kwargs: Any) -> None:
            object.__setattr__(self, "__class__", base)  # a new instance, such as a slice, is another model
            base.__init__(self, *args, **kwargs)

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)  # the original runs the hooks

        def compile(self, *args: Any, **kwargs: Any) -> None:
            """Compile with these arguments of `torch.compile` from now on. The draws stay pinned."""
            pins.use(Executor("torch.compile", lambda fn: torch.compile(fn, *args, **kwargs)))

        def __reduce_ex__(self, _: Any) -> Any:
            return again, (module,)

        def __copy__(self) -> Any:
            return again(copy.copy(module))

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            return again(copy.deepcopy(module, memo))

        def _replicate_for_data_parallel(self) -> Any:
            raise PinError("nn.DataParallel's replicas would not be pinned: use one process for each GPU")

    Pinned.__name__ = base.__name__
    update_wrapper(Pinned.__init__, base.__init__)
    twin: nn.Module = object.__new__(Pinned)
    object.__setattr__(twin, "__dict__", vars(module))
    for name, method in _methods(module, methods, pins, twin).items():
        setattr(Pinned, name, method)
        if isinstance(method, _PinnedMethod):
            setattr(Pinned, method.alias, getattr(Pinned, name))
    return twin
