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
from rngparity.pinning.common import keyed_blocks
from rngparity.pinning.common.ledger import running_streams
from rngparity.pinning.dispatch import PinSet, is_being_restored
from rngparity.pinning.functions import Method

Function = Callable[..., Any]
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class _PinnedMethod:
    """Stands for a method of the class, and for whatever a library assigns to the module in its place."""

    def __init__(self, name: str, own: Function, pin: Callable[[Function], Function]) -> None:
        self._name, self._pin, self.alias = name, pin, f"_pinned_{name}"
        self._own = pin(own)
        self._last_assigned: tuple[Any, Any] = None, None  # with its pinned form
        self._unpinned: WeakKeyDictionary[Function, Any] = WeakKeyDictionary()

    def __get__(self, twin: nn.Module | None, kind: Any = None) -> Any:
        if twin is None:
            return self._own
        if self._name in twin.__dict__:
            return self._pinned_assigned(twin, twin.__dict__[self._name])
        return getattr(twin, self.alias)  # Dynamo can trace no other way to bind it

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _pinned_assigned(self, twin: nn.Module, value: Any) -> Any:
        if self._last_assigned[0] is not value:
            if isinstance(value, MethodType) and getattr(value.__self__, "__dict__", None) is vars(twin):
                function = self._pin(value.__func__)
                self._last_assigned = value, MethodType(function, twin)
            else:
                call = self._pin(lambda _, /, *args, **kwargs: value(*args, **kwargs))
                function = wraps(value)(lambda *args, **kwargs: call(twin, *args, **kwargs))
                self._last_assigned = value, function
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
    """A method that is not pinned. It warns if it trains with draws, or draws inside a keyed block."""

    @wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or running_streams():
            return function(*args, **kwargs)
        is_keyed = keyed_blocks.local.block is not None
        if not (is_keyed or torch.is_grad_enabled()):
            return function(*args, **kwargs)
        calls, before = pins.ledger.calls, fingerprints()
        result = function(*args, **kwargs)
        moved = [name for name, state in fingerprints().items() if before.get(name, state) != state]
        is_torchs = any(name.startswith(("torch", "cuda")) for name in moved)
        if (
            is_torchs
            and pins.ledger.calls == calls
            and any(is_keyed or t.grad_fn for t in tensors_of(result))
        ):
            warnings.warn(
                f"{function.__qualname__} is neither pinned nor compiled, but it draws: "
                f"give rngparity.pin methods=[{function.__name__!r}]",
                stacklevel=2,
            )
        return result

    return method


def _pinned_method(
    module: nn.Module, twin: nn.Module, pins: PinSet, is_step: bool, function: Function
) -> Function:
    # A step gets the pinned module as `self`, so that its calls of itself stay calls of their own.
    on_twin, kind = pins.pinned(Method(twin, function, is_step=is_step)), type(twin)
    usual = on_twin if is_step else pins.pinned(Method(module, function, is_step=False))

    @wraps(function)
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self is not twin and self is not module:  # as after a deepcopy of the bound method
            return function(self, *args, **kwargs)
        return (usual if type(twin) is kind else on_twin)(*args, **kwargs)

    return method


def _methods(module: nn.Module, twin: nn.Module, named: Collection[str], pins: PinSet) -> dict[str, Any]:
    kind = type(module)
    children = set() if is_being_restored(module) else {name for name, _ in module.named_children()}
    functions = {
        name: function
        for name in dir(kind)
        if isinstance(inspect.getattr_static(kind, name, None), FunctionType | _PinnedMethod)
        and not inspect.isgeneratorfunction(function := getattr(kind, name))  # its draws come after the call
    }
    for name in set(named) - functions.keys():
        raise UsageError(f"{kind.__name__} has no method {name!r} that can be pinned")
    methods: dict[str, Any] = {}
    for name, function in functions.items():
        if name == "forward" or name in _STEPS or name in named or name.startswith("forward_"):
            methods[name] = _PinnedMethod(
                name, function, partial(_pinned_method, module, twin, pins, name != "forward")
            )
        elif not hasattr(nn.Module, name) and children & set(_names_in(function)):
            methods[name] = _watched(function, pins)
    return methods


def _names_in(function: Function) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return () if code is None or code.co_name.startswith("__") else code.co_names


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
            # Once a parametrization has given this object a subclass, the original lacks what that adds.
            return (call if type(self) is Pinned else call_twin)(*args, **kwargs)

        def compile(self, *args: Any, **kwargs: Any) -> None:
            """Compile with these arguments of `torch.compile` from now on. The draws stay pinned."""
            pins.use(Executor("torch.compile", lambda fn: torch.compile(fn, *args, **kwargs)))

        def __reduce_ex__(self, _: Any) -> Any:
            return again, (module,)

        def __copy__(self) -> Any:
            return again(copy.copy(module))

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            original = copy.deepcopy(module, memo)
            return memo[id(self)] if id(self) in memo else again(original)

        def _replicate_for_data_parallel(self) -> Any:
            raise PinError("nn.DataParallel's replicas would not be pinned: use one process for each GPU")

    if hasattr(base, "_get_fsdp_state"):  # FSDP2 keeps that in a table, by the module's identity
        Pinned._get_fsdp_state = staticmethod(module._get_fsdp_state)  # type: ignore[arg-type]
    Pinned.__name__ = base.__name__
    update_wrapper(Pinned.__init__, base.__init__)
    twin: nn.Module = object.__new__(Pinned)
    object.__setattr__(twin, "__dict__", vars(module))
    call_twin = pins.pinned(Method(twin, base.__call__, is_step=False))
    for name, method in _methods(module, twin, methods, pins).items():
        setattr(Pinned, name, method)
        if isinstance(method, _PinnedMethod):
            setattr(Pinned, method.alias, getattr(Pinned, name))
    return twin
