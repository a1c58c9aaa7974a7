"""The tensors that a run leaves behind in Python state, such as an auxiliary loss appended to a list."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

Read = Callable[[], Mapping[Any, Any] | Sequence[Any]]
_ABSENT = object()


def _entries(holder: Mapping[Any, Any] | Sequence[Any]) -> dict[Any, Any]:
    return dict(holder.items() if isinstance(holder, Mapping) else enumerate(holder))


def _new_entries(
    holder: Mapping[Any, Any] | Sequence[Any], before: Mapping[Any, Any]
) -> Iterator[tuple[Any, str, Any]]:
    """Each new key and value, with a subscript that is the same in every run, as a `repr` need not be.

    Positions count from the end, so the last call's item has one name however many calls came before.
    """
    entries = _entries(holder)
    for position, (key, value) in enumerate(entries.items(), -len(entries)):
        # An optimizer's state, whose keys are tensors, shows in its parameters.
        if not issubclass(type(key), Tensor) and before.get(key, _ABSENT) is not value:
            yield key, f"[{key!r}]" if type(key) is str else f"[{position}]", value


class StoredTensors:
    """Watches variables and containers. `attributes_of` gives those of an object that may be looked into."""

    def __init__(self, attributes_of: Callable[[Any], Mapping[str, Any]]) -> None:
        self._attributes_of = attributes_of
        self._watched: list[tuple[int, Read, dict[Any, Any]]] = []
        self._names: dict[int, str] = {}  # by id, the variable in which a container was first seen

    def watch(self, holder: object, read: Read) -> None:
        """`read` gives what the holder has at the time."""
        before = _entries(read())
        self._watched.append((id(holder), read, before))
        for key, value in before.items():
            if type(key) is str and issubclass(type(value), dict | list | deque):
                self._names.setdefault(id(value), key)

    def __iter__(self) -> Iterator[tuple[int, str, Tensor]]:
        """Each tensor that is new in its place, after the number of its holder and the place's name."""
        for number, (holder, read, before) in enumerate(self._watched):
            for key, subscript, value in _new_entries(read(), before):
                name = key if type(key) is str else self._names.get(holder, "item") + subscript
                yield from ((number, *each) for each in self._inside(name, value, set()))

    def _inside(self, name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
        kind = type(value)  # `isinstance` would run the code of a lazy proxy
        if issubclass(kind, Tensor):
            yield name, value
        elif id(value) not in seen:
            seen.add(id(value))
            if issubclass(kind, dict | list | tuple | deque):
                for _, subscript, item in _new_entries(value, {}):
                    yield from self._inside(name + subscript, item, seen)
            else:
                for key, item in self._attributes_of(value).items():
                    yield from self._inside(f"{name}.{key}", item, seen)
