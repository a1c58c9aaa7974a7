"""Naming the values inside whatever a program returns."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

Path = tuple[tuple[bool, Any], ...]
"""Steps into a result: (True, attribute name) or (False, key)."""

_VALUES = (Tensor, np.ndarray, np.generic, Number, str, bytes)


def walk(tree: Any, path: Path = (), inside: frozenset[int] = frozenset()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path. Unlike pytree it enters unregistered objects, so no tensor goes unseen."""
    steps: list[tuple[bool, Any, Any]] = []
    if id(tree) in inside:
        return
    if isinstance(tree, Mapping):
        steps = [(False, key, value) for key, value in tree.items()]
    elif isinstance(tree, Sequence) and not isinstance(tree, _VALUES):
        steps = [(False, position, value) for position, value in enumerate(tree)]
    elif not isinstance(tree, (*_VALUES, torch.nn.Module, ModuleType, type, Enum)):
        names = [*getattr(tree, "__dict__", ()), *getattr(tree, "__dataclass_fields__", ())]
        steps = [(True, name, getattr(tree, name, None)) for name in dict.fromkeys(names)]
    if not steps:
        yield path, tree
    for is_attribute, key, value in steps:
        yield from walk(value, (*path, (is_attribute, key)), inside | {id(tree)})


def name_of_path(root: str, path: Path) -> str:
    """ "output 0", "output 1['mean']", "output.logits"."""
    if not path or (not path[0][0] and isinstance(path[0][1], int)):
        root, path = f"{root} {path[0][1] if path else 0}", path[1:]
    return root + "".join(f".{key}" if is_attribute else f"[{key!r}]" for is_attribute, key in path)


def output_paths(result: Any) -> dict[str, Path]:
    return {name_of_path("output", path): path for path, leaf in walk(result) if isinstance(leaf, _VALUES)}


def follow(tree: Any, path: Path) -> Any:
    for is_attribute, key in path:
        tree = getattr(tree, key) if is_attribute else tree[key]
    return tree


def outputs_of(result: Any) -> dict[str, Any]:
    return {name: follow(result, path) for name, path in output_paths(result).items()}


def frozen(value: Any) -> Tensor:
    """A dense CPU copy that nothing else can write to."""
    if isinstance(value, Tensor):
        dense = value.to_padded_tensor(0.0) if value.is_nested else value.to_dense()
        return dense.detach().to("cpu", copy=True)
    array = np.array(value)
    if array.dtype.kind in "biufc":
        return torch.from_numpy(array)
    return torch.tensor(list(repr(value).encode()))
