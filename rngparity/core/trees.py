"""The one walker of a program's arguments and results. Naming and copying tensors both use it.

Unlike pytree it enters objects that nobody has registered, such as dataclasses, so no tensor goes unseen.
"""

import copy
import gc
from collections import UserString, deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from enum import Enum
from logging import Logger
from numbers import Number
from types import CellType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from rngparity.core.errors import UsageError


class Key(NamedTuple):
    """One step into a container: `container.name`, or else `container[name]`."""

    is_attribute: bool
    name: Any


Path = tuple[Key, ...]

_VALUES = (Tensor, np.ndarray, np.generic, Number, str, bytes)
# Modules and optimizers are state that the program shares with its caller, and not data that it is given.
_NEVER_ENTERED = (
    *_VALUES, torch.nn.Module, torch.optim.Optimizer, ModuleType, FunctionType, MethodType, type, Enum,
    Logger, UserString,
)  # fmt: skip
_MOST_OBJECTS_SEARCHED = 2**14


def _children(node: Any) -> list[tuple[Key, Any]]:
    if isinstance(node, _NEVER_ENTERED):
        return []
    if not isinstance(node, Mapping | Sequence):
        return _attributes(node)
    items = _items(node)
    # Attributes that only store or mirror the items, as a Hugging Face output's do, are not named again.
    attributes = _attributes(node)
    named = {id(tensor) for _, item in items for tensor in _direct_tensors(item)} if attributes else set()
    return items + [each for each in attributes if not named.issuperset(map(id, _direct_tensors(each[1])))]


def _direct_tensors(value: Any) -> list[Tensor]:
    """Through plain containers only, as another object may refer back to the one that holds it."""
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _items(node: Any) -> list[tuple[Key, Any]]:
    pairs = (
        node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, Sequence) else ()
    )
    return [(Key(False, key), value) for key, value in pairs]


def _attributes(node: Any) -> list[tuple[Key, Any]]:
    slots = [
        name
        for base in type(node).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and hasattr(node, name)
    ]
    names = dict.fromkeys([*getattr(node, "__dict__", ()), *slots])
    return [(Key(True, name), getattr(node, name, None)) for name in names]


def walk(tree: Any, path: Path = (), inside: frozenset[int] = frozenset()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path. A reference back to an enclosing container is not followed."""
    if id(tree) in inside:
        return
    children = _children(tree)
    if not children:
        yield path, tree
    for key, child in children:
        yield from walk(child, (*path, key), inside | {id(tree)})


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for _, leaf in walk(tree) if isinstance(leaf, Tensor)]


def hidden_tensors(tree: Any) -> Iterator[tuple[Any, Tensor]]:
    """The tensors that the tree refers to and `walk` cannot name, as in a set, each with what holds it."""
    seen = set(map(id, tensors_of(tree)))
    waiting = deque([(tree, tree)])
    while waiting and len(seen) < _MOST_OBJECTS_SEARCHED:
        holder, node = waiting.popleft()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, Tensor):
            yield holder, node
        elif isinstance(node, FunctionType):
            waiting.extend((node, each) for each in (node.__closure__, node.__defaults__))
        elif not isinstance(node, _NEVER_ENTERED):
            is_part = node is not tree and type(node) in (tuple, list, dict, CellType)
            waiting.extend((holder if is_part else node, each) for each in gc.get_referents(node))


def map_tensors(replace: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """A copy of the tree with each tensor replaced, once however often it occurs.

    An object that holds no tensor and that pytree does not know, such as a configuration, is not copied.
    """
    done: dict[int, tuple[Any, Any]] = {}  # holds each original too, or its id could be reused

    def visit(node: Any) -> Any:
        if id(node) not in done:
            done[id(node)] = node, rebuilt(node)  # noqa: F821
        return done[id(node)][1]

    def rebuilt(node: Any) -> Any:
        if isinstance(node, Tensor):
            return replace(node)
        if not pytree.tree_is_leaf(node) and not isinstance(node, torch.Size):
            return pytree.tree_map(visit, node, is_leaf=lambda child: child is not node)
        if not tensors_of(node):
            return node
        if isinstance(node, MappingProxyType):
            return MappingProxyType(visit(dict(node)))
        try:
            twin = copy.copy(node)
            if twin is node:
                raise TypeError("its copy is the object itself")
            done[id(node)] = node, twin
            for key, child in _attributes(node):
                object.__setattr__(twin, key.name, visit(child))  # a frozen dataclass allows no other way
            for key, child in _items(node):
                if twin[key.name] is child and visit(child) is not child:  # no attribute holds it
                    twin[key.name] = visit(child)
                    if node[key.name] is not child:
                        node[key.name] = child
                        raise TypeError("its copy shares its items")
        except TypeError as error:
            raise UsageError(
                f"a {type(node).__name__} among the arguments holds tensors, and cannot be copied ({error}): "
                "register it with torch.utils._pytree.register_pytree_node"
            ) from error
        return twin

    try:
        return visit(tree)
    finally:
        del rebuilt  # the two closures are a cycle, which would keep every copy until the collector runs


def name_of_path(root: str, path: Path) -> str:
    """Such as "output 0", "output 1['mean']" or "output.logits"."""
    if not path or (not path[0].is_attribute and isinstance(path[0].name, int)):
        root, path = f"{root} {path[0].name if path else 0}", path[1:]
    return root + "".join(f".{name}" if is_attribute else f"[{name!r}]" for is_attribute, name in path)


def output_paths(result: Any) -> dict[str, Path]:
    return {
        name_of_path("output", path): path for path, leaf in walk(result) if isinstance(leaf, (*_VALUES, Set))
    }


def follow(tree: Any, path: Path) -> Any:
    for is_attribute, name in path:
        tree = getattr(tree, name) if is_attribute else tree[name]
    return tree


def outputs_of(result: Any) -> dict[str, Any]:
    return {name: follow(result, path) for name, path in output_paths(result).items()}
