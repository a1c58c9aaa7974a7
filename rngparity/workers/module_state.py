"""The present state of the user's modules, for a process that imports them from their files."""

import importlib
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from rngparity.compat.patches import replaced
from rngparity.core.errors import UsageError
from rngparity.workers import transfer


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    )


def _lines_of(function: FunctionType) -> str:
    """Enough of its code to tell an edit. Pytest rewrites a test module's assertions in one process only."""
    code = function.__code__
    return "" if "@pytest_ar" in code.co_names else repr((code.co_code, code.co_names, _constants(code)))


def _constants(code: CodeType) -> list[Any]:
    return [each for each in code.co_consts if isinstance(each, int | float | str)]


def _is_state(value: Any, module: str) -> bool:
    """Whether importing the module again may give it another value."""
    if isinstance(value, FunctionType):
        return value.__module__ != module
    is_definition = isinstance(value, ModuleType) or callable(value) or hasattr(type(value), "__get__")
    return isinstance(value, nn.Module | partial) or not is_definition


def _can_be_pickled(value: Any) -> bool:
    try:
        transfer.dumps(value)
    except Exception:  # such as a lock, which importing makes anew
        return False
    return True


@dataclass(frozen=True)
class ModuleState:
    """What the functions that ran can read from their modules and classes. Owners go by "module:Class".

    Attributes:
        code: By path, the code of each function that can be looked up.
    """

    values: dict[str, dict[str, Any]]
    code: dict[str, str]

    @classmethod
    def of(cls, functions: Iterable[FunctionType], but_for: set[str]) -> "ModuleState":
        functions = [f for f in functions if f.__module__ not in but_for and transfer.is_users(f.__module__)]
        names = set().union(*(_names_in(function.__code__) for function in functions))
        state = cls({}, {})
        for function in functions:
            module, path = function.__module__, f"{function.__module__}:{function.__qualname__}"
            if _found(path) is function:
                state.code[path] = _lines_of(function)
            for owner in {
                f"{module}:",
                f"{module}:{function.__qualname__.rpartition('.')[0]}",
            } - state.values.keys():
                held = getattr(_found(owner), "__dict__", {})
                named = {name: held[name] for name in names & held.keys() if not name.startswith("__")}
                if values := {k: v for k, v in named.items() if _is_state(v, module) and _can_be_pickled(v)}:
                    state.values[owner] = values
        return state

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, values in self.values.items():
                owner = pkgutil.resolve_name(path)
                for name, value in values.items():
                    if not hasattr(owner, name):  # the caller's process has added it
                        setattr(owner, name, value)
                    stack.enter_context(replaced(owner, name, value))
            yield


def reload_if_edited(code: dict[str, str]) -> None:
    """Before a program is unpickled: a worker outlives a check, and may hold an older import."""
    for path, expected in code.items():
        for is_reloaded in False, True:
            found = _found(path)
            if not expected or (isinstance(found, FunctionType) and _lines_of(found) == expected):
                break
            if is_reloaded or (module := sys.modules.get(path.partition(":")[0])) is None:
                raise UsageError(f"{path} is not what its file defines: reload its module, or restart Python")
            importlib.reload(module)


def _found(path: str) -> Any:
    with suppress(AttributeError, ValueError, ImportError):
        return pkgutil.resolve_name(path)
    return None
