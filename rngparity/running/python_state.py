"""The Python state that a program can reach: closure variables, globals, attributes and containers.

It is found by following references, since no hook tells of a write to it. The search stays in the user's own
code and data: to rewind a logger, a queue or a compiler's cache would do harm.
"""

import argparse
import dataclasses
import operator
import sys
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rngparity.core.blame import is_harness
from rngparity.generators import is_generator
from rngparity.running.stored_tensors import StoredTensors
from rngparity.tracing.calls import is_standard_library

_ABSENT = object()
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = (dict, list, set, deque)
_ALWAYS_ENTERED = (torch.nn.Module, torch.optim.Optimizer, SimpleNamespace, argparse.Namespace)
# Anything larger is a data set, and comparing it before each run would cost more than the run.
_MOST_ITEMS_ENTERED, _MOST_ARRAY_BYTES = 2**12, 2**24


def _is_users_file(file: object) -> bool:
    if not isinstance(file, str):
        return False
    return "-packages" not in file and not is_standard_library(file) and not is_harness(file)


def _is_users_class(kind: type) -> bool:
    name = str(kind.__module__)
    package = sys.modules.get(name.partition(".")[0])
    if package is None or name == "__main__":  # a file that was loaded by its path, or a notebook
        return True
    return _is_users_file(getattr(sys.modules.get(name, package), "__file__", None))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _attributes(thing: Any) -> dict[str, Any]:
    """Its `__dict__`, got without running any of its code."""
    with suppress(AttributeError, TypeError):
        found = object.__getattribute__(thing, "__dict__")
        return found if isinstance(found, dict) else {}
    return {}


def _holds_state(thing: Any, depth: int = 4) -> bool:
    """Whether a library's object keeps tensors or generators, as a cache of keys and values does."""
    kind = type(thing)
    if issubclass(kind, Tensor) or is_generator(thing):
        return True
    if not depth or issubclass(kind, ModuleType | type | FunctionType):
        return False
    inside = _items(thing) if issubclass(kind, dict | list | tuple) else list(_attributes(thing).values())
    return any(_holds_state(each, depth - 1) for each in inside[:32] if type(each) not in _ATOMS)


def _is_data(thing: Any) -> bool:
    kind = type(thing)
    if issubclass(kind, Enum):
        return False
    if issubclass(kind, _ALWAYS_ENTERED) or _is_users_class(kind):
        return True
    package = str(kind.__module__).partition(".")[0]
    if package in ("torch", "thunder", "rngparity", "_pytest") or package in sys.stdlib_module_names:
        return issubclass(kind, torch.optim.lr_scheduler.LRScheduler | UserDict | UserList)
    return dataclasses.is_dataclass(kind) or _holds_state(thing)


def _data_attributes(thing: Any) -> dict[str, Any]:
    """A module or optimizer that a run has made is no result of it."""
    kind = type(thing)
    is_code_or_state = issubclass(kind, (type, ModuleType, torch.nn.Module, torch.optim.Optimizer))
    return {} if kind in _ATOMS or is_code_or_state or not _is_data(thing) else _attributes(thing)


class PythonState:
    """What was found, with how to put each piece back. `on_state` hears of each tensor and generator."""

    def __init__(self, on_state: Callable[[Any], None]) -> None:
        self._on_state = on_state
        self._seen: dict[int, Any] = {}  # holds each object too, or its id could be reused
        self._bound: set[tuple[int, str]] = set()
        self._undo: list[Callable[[], None]] = []
        self.stored = StoredTensors(_data_attributes)

    def save(self, root: Any) -> None:
        """Save all that can be reached from `root`, but for what has been saved before."""
        waiting = deque([root])
        while waiting:
            thing = waiting.popleft()
            if type(thing) not in _ATOMS and id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                waiting.extend(self._enter(thing))

    @property
    def reached(self) -> list[Any]:
        return list(self._seen.values())

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _watch(self, holder: object, name: str, read: Callable[[], Any]) -> None:
        self.stored.watch(holder, lambda: {name: read()})

    def _enter(self, thing: Any) -> Iterator[Any]:
        """Saves one object, and gives those that it refers to."""
        kind = type(thing)  # `isinstance` would run the code of a lazy proxy
        if issubclass(kind, Tensor) or is_generator(thing):
            self._on_state(thing)
        elif kind is FunctionType:
            yield from self._enter_function(thing)
        elif kind is MethodType:
            yield from (thing.__func__, thing.__self__)
        elif kind is BuiltinMethodType:
            yield thing.__self__
        elif kind in (staticmethod, classmethod):
            yield thing.__func__
        elif kind is property:
            yield from (thing.fget, thing.fset)
        elif issubclass(kind, partial):
            yield from (thing.func, thing.args, thing.keywords)
        elif kind is np.ndarray:
            if thing.flags.writeable and not thing.dtype.hasobject and thing.nbytes <= _MOST_ARRAY_BYTES:
                self._undo.append(partial(_refill_array, thing, thing.copy()))
        elif issubclass(kind, type):
            yield from self._enter_class(thing)
        elif not issubclass(kind, ModuleType):
            yield from self._enter_object(thing)

    def _enter_function(self, function: FunctionType) -> Iterator[Any]:
        if not _is_users_file(function.__code__.co_filename):
            yield vars(function).get("__wrapped__")
            return
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._undo.append(partial(_refill_cell, cell, _contents(cell)))
                self._watch(cell, name, partial(_contents, cell))
                yield _contents(cell)
        # The code's names are those of its globals and of attributes, as in `settings.step += 1`.
        names, spaces = dict.fromkeys(_names_in(function.__code__)), [function.__globals__]
        for space in spaces:
            for name in names:
                value = space.get(name, _ABSENT)
                if issubclass(type(value), ModuleType):
                    is_new = all(vars(value) is not each for each in spaces)
                    if is_new and _is_users_file(vars(value).get("__file__")):
                        spaces.append(vars(value))
                elif (id(space), name) not in self._bound:
                    self._bound.add((id(space), name))
                    self._undo.append(partial(_rebind_global, space, name, value))
                    self._watch(space, name, partial(space.get, name))
                    yield value

    def _enter_class(self, kind: type) -> Iterator[Any]:
        if _is_users_class(kind) and not issubclass(kind, Enum):
            self._undo.append(partial(_drop_new_names, kind, set(vars(kind))))
            self.stored.watch(kind, partial(vars, kind))
            for name, value in list(vars(kind).items()):
                if name == "__call__" or not name.startswith(("__", "_abc_")):
                    self._undo.append(partial(_rebind_in_class, kind, name, value))
                    yield value
        yield from kind.__bases__

    def _enter_object(self, thing: Any) -> Iterator[Any]:
        kind = type(thing)
        if issubclass(kind, _CONTAINERS):
            keys = list(thing) if isinstance(thing, dict) else None
            self._undo.append(partial(_refill, thing, keys, _items(thing)))
            if not issubclass(kind, set) and len(thing) <= _MOST_ITEMS_ENTERED:
                self.stored.watch(thing, lambda: thing if keys is None else dict(dict.items(thing)))
        if issubclass(kind, (*_CONTAINERS, tuple, frozenset)) and len(thing) <= _MOST_ITEMS_ENTERED:
            yield from _items(thing)
        if kind not in (*_CONTAINERS, OrderedDict, tuple) and _is_data(thing):
            yield from (_attributes(thing), kind)
            for base in kind.__mro__:
                for slot in vars(base).values() if "__slots__" in vars(base) else ():
                    if isinstance(slot, MemberDescriptorType):
                        self._undo.append(partial(_refill_slot, thing, slot, _in_slot(thing, slot)))
                        self._watch(thing, slot.__name__, partial(_in_slot, thing, slot))
                        yield _in_slot(thing, slot)


# Each of these writes only what has changed, since compilers guard on the versions of dicts and classes.


def _refill(container: Any, keys: list[Any] | None, items: list[Any]) -> None:
    now = _items(container)
    is_same = len(now) == len(items) and all(map(operator.is_, now, items))
    if is_same and (keys is None or all(map(operator.is_, container, keys))):
        return
    if keys is not None and list(container) == keys:  # some mappings refuse to be emptied
        for key, old, new in zip(keys, items, now, strict=True):
            if old is not new:
                container[key] = old
        return
    container.clear()
    if keys is not None:
        for key, item in zip(keys, items, strict=True):
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _refill_array(array: Any, contents: Any) -> None:
    if array.tobytes() != contents.tobytes():
        np.copyto(array, contents)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _refill_cell(cell: CellType, value: Any) -> None:
    if value is not _ABSENT:
        cell.cell_contents = value
    elif _contents(cell) is not _ABSENT:
        del cell.cell_contents


def _in_slot(thing: Any, slot: MemberDescriptorType) -> Any:
    try:
        return slot.__get__(thing)
    except AttributeError:
        return _ABSENT


def _refill_slot(thing: Any, slot: MemberDescriptorType, value: Any) -> None:
    if _in_slot(thing, slot) is value:
        return
    if value is _ABSENT:
        slot.__delete__(thing)
    else:
        slot.__set__(thing, value)


def _rebind_global(space: dict[str, Any], name: str, value: Any) -> None:
    now = space.get(name, _ABSENT)
    if now is value or issubclass(type(now), ModuleType):  # an import is not made twice
        return
    if value is _ABSENT:
        del space[name]
    else:
        space[name] = value


def _drop_new_names(kind: type, known: set[str]) -> None:
    for name in vars(kind).keys() - known:
        if not name.startswith(("__", "_abc_")):
            delattr(kind, name)


def _rebind_in_class(kind: type, name: str, value: Any) -> None:
    if vars(kind).get(name, _ABSENT) is not value:
        setattr(kind, name, value)
