"""Noticing the calls of what `torch.compile` and `thunder.jit` return.

A test must not be able to tell: a compiled module keeps its type, a compiled function its attributes, and
Dynamo neither compiles nor traces anything of this file.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any, Literal

from rngparity.compat.imports import AfterImport
from rngparity.compat.patches import replaced

_COMPILERS = {"torch": "compile", "thunder": "jit"}
# The compilers call themselves, and so does `check`. These callers do so with a function of the user's.
_LIBRARIES = ("torch", "thunder", "rngparity")
_FOR_THE_USER = {("torch", "fn"), ("torch.nn.modules.module", "compile")}


@dataclass(frozen=True)
class WatchedFunction:
    """What a test gave to a compiler. `compiler` is "torch" or "thunder"."""

    compiler: str
    fn: Callable[..., Any]
    options: dict[str, Any]


OnCall = Callable[[WatchedFunction, tuple[Any, ...], dict[str, Any]], None]


class Spy:
    """Tells `on_call` of each compiled function's first call, and of a module's first in each mode."""

    def __init__(self) -> None:
        self.on_call: OnCall = lambda *_: None
        self._undo = ExitStack()
        for name in _COMPILERS:
            self._undo.callback(AfterImport(name, self._patch).cancel)

    def remove(self) -> None:
        self.on_call = lambda *_: None
        self._undo.close()

    def _patch(self, module: ModuleType) -> None:
        compiler = module.__name__
        original = getattr(module, _COMPILERS[compiler], None)
        if original is None:
            return  # some other package of that name
        import torch

        @functools.wraps(original)
        def compile(*args: Any, **options: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(*args, **options)
            given = copied(options)
            compiled = original(*args, **options)
            fn = _source(args[0] if args else given.pop("model", None))
            if fn is None or given.get("disable") or not _is_users(sys._getframe(1)):
                return compiled
            return self._watched(compiled, WatchedFunction(compiler, fn, given))

        self._undo.enter_context(replaced(module, _COMPILERS[compiler], compile))

    def _watched(self, compiled: Any, what: WatchedFunction) -> Any:
        import torch

        if compiled is what.fn:  # TORCHDYNAMO_DISABLE is set
            return compiled
        if isinstance(compiled, torch.nn.Module):
            entry = "forward" if what.compiler == "torch" else "_forward_fn"
            if entry in vars(compiled):
                vars(compiled)[entry] = self._noticing(vars(compiled)[entry], what)
            return compiled
        return self._noticing(compiled, what) if inspect.isfunction(compiled) else compiled

    def _noticing(self, compiled: Callable[..., Any], what: WatchedFunction) -> Callable[..., Any]:
        import torch
        from torch._dynamo.eval_frame import skip_code

        modes: set[bool] = set()

        def notice(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            owner = getattr(what.fn, "__self__", what.fn)
            mode = not isinstance(owner, torch.nn.Module) or owner.training
            if mode not in modes:
                modes.add(mode)
                self.on_call(what, args, kwargs)

        notice_unseen = torch.compiler.disable(notice)

        def noticed(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                notice_unseen(args, kwargs)
            return compiled(*args, **kwargs)

        skip_code(noticed.__code__)
        functools.update_wrapper(noticed, compiled)
        if "_torchdynamo_wrapper_id" in vars(noticed):  # or compiling it again would not find the original
            vars(noticed)["_torchdynamo_wrapper_id"] = id(noticed)
        return noticed


def copied(options: dict[str, Any]) -> dict[str, Any]:
    """`torch.compile` takes entries out of the dict that it gets as `options=`."""
    return {name: dict(value) if type(value) is dict else value for name, value in options.items()}


def _source(given: Any) -> Callable[..., Any] | None:
    """What `check` should be given: `module.compile()` passes a method, and some compile twice."""
    if inspect.ismethod(given) and given.__name__ == "_call_impl":
        return given.__self__  # type: ignore[return-value]
    if callable(given) and hasattr(given, "get_compiler_config"):
        return _source(getattr(given, "_orig_mod", getattr(given, "__wrapped__", None)))
    return given if callable(given) and not inspect.isclass(given) else None


def _is_users(caller: FrameType) -> bool:
    module = str(caller.f_globals.get("__name__"))
    return module.partition(".")[0] not in _LIBRARIES or (module, caller.f_code.co_name) in _FOR_THE_USER


WatchStatus = Literal["findings", "undecided", "ok", "no draws", "repeated", "not checked"]


@dataclass(frozen=True)
class Checked:
    status: WatchStatus
    executor: str | None = None
    details: tuple[str, ...] = ()
