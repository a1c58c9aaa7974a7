"""Changing upstream's code or settings for the length of a block, safely across threads."""

import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from functools import lru_cache, partial, wraps
from typing import Any, TypeVar

T = TypeVar("T")
Hook = Callable[..., Any]
"""Runs in the place of a function. It is given that function, and then the arguments of the call."""

PERMANENT = {
    "general_jit_lookaside": "Thunder calls no method of `pin_transform` before it traces",
    "fusion_pass": "Thunder fuses when it likes, and `pin_backend` and `pin_transform` see no calls",
    "create_fd": "nvFuser builds a fusion on its first run, which for backward follows the pinned call",
    "inline_asm_elementwise": "it is the C++ of our own op, and Inductor compiles backward after the call",
    "__init__": "that of Inductor's cache key, which for backward is made after the call",
}
"""The patches that must stay once they are made, and why. Those of pinning leave unpinned code alone.

Entering our own ops in the tables of torch, Inductor and Thunder is for good too, but patches nothing.
"""

_Hooks = list[tuple[int | None, Hook]]  # each with the thread that it serves
_lock = threading.RLock()
_changes: dict[Hashable, tuple[Callable[[], object], Any]] = {}  # how to undo each, and what it gave
_blocks: list[Hashable] = []  # the key of each open block


@contextmanager
def shared(key: Hashable, change: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
    """A change to the whole process. The first block with this key enters it, and the last one leaves it."""
    with _lock:
        if key not in _changes:
            manager, run = change(), copy_context().run  # another thread may leave it, in the same context
            _changes[key] = partial(run, manager.__exit__, None, None, None), run(manager.__enter__)
        _blocks.append(key)
    try:
        yield _changes[key][1]
    finally:
        with _lock:
            _blocks.remove(key)
            if key not in _blocks:
                undo, _ = _changes.pop(key)
                undo()


@contextmanager
def setting(read: Callable[[], T], write: Callable[[T], object], value: T) -> Iterator[None]:
    """Another value for a setting. Where threads can overlap, use it under `shared` or a lock."""
    original = read()
    write(value)
    try:
        yield
    finally:
        write(original)


class replaced(AbstractContextManager[None]):
    """A `setting` that is an attribute. Each pinned call enters several, and a generator is slower."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value

    def __enter__(self) -> None:
        own = vars(self._owner)
        self._was_own = self._name in own
        self._original = own[self._name] if self._was_own else getattr(self._owner, self._name)
        setattr(self._owner, self._name, self._value)

    def __exit__(self, *_: object) -> None:
        if not self._was_own and self._name in vars(self._owner):  # it hides an inherited attribute
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)


@contextmanager
def patched(owner: Any, name: str, hook: Hook, *, all_threads: bool = False) -> Iterator[None]:
    """Send this thread's calls of a function or method to `hook`. The innermost block's hook runs first."""
    entry = (None if all_threads else threading.get_ident(), hook)
    with shared((id(owner), name), partial(_dispatching, owner, name)) as hooks:
        hooks.append(entry)
        try:
            yield
        finally:
            hooks.remove(entry)


def patch_for_good(owner: Any, name: str, hook: Hook) -> None:
    """Send every thread's calls to `hook` from now on."""
    assert name in PERMANENT, f"say in PERMANENT why the patch of {name} cannot end"
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs)))


@contextmanager
def _dispatching(owner: Any, name: str) -> Iterator[_Hooks]:
    found = getattr(owner, name)
    is_classmethod = isinstance(owner, type) and getattr(found, "__self__", None) is owner
    if is_classmethod:  # take it unbound, so that a subclass's call keeps its class; one in C has no __func__
        found = getattr(found, "__func__", None) or inspect.getattr_static(owner, name)
    dispatch, hooks = _dispatcher(id(owner), name, found)
    with replaced(owner, name, classmethod(dispatch) if is_classmethod else dispatch):
        yield hooks


@lru_cache(256)  # pinned calls patch and restore, each time
def _dispatcher(owner: int, name: str, original: Callable[..., Any]) -> tuple[Callable[..., Any], _Hooks]:
    hooks: _Hooks = []

    @wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        own = [hook for thread, hook in hooks.copy() if thread in (None, threading.get_ident())]
        inner = original
        for hook in own[:-1]:
            inner = partial(hook, inner)
        return own[-1](inner, *args, **kwargs) if own else original(*args, **kwargs)

    return dispatch, hooks
