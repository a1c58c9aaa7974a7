"""Replacing a node of Dynamo's graph by the torch calls of a Python function."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def add_call(graph: fx.Graph, like: fx.Node, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
    """A new node with the source line of `like`, and the example value that backends expect."""
    kind = "call_method" if isinstance(target, str) else "call_function"
    node = graph.create_node(kind, target, tuple(args), dict(kwargs))
    node.meta = {key: like.meta[key] for key in ("stack_trace", "nn_module_stack") if key in like.meta}
    node.meta["example_value"] = value
    return node


class _Emitter(TorchFunctionMode):
    """Runs calls on fake tensors, and writes each as a node."""

    def __init__(self, like: fx.Node) -> None:
        super().__init__()
        self.emitted: list[fx.Node] = []
        self._like = like
        self._nodes = {id(example(node)): node for node in like.all_input_nodes}

    def nodes_for(self, tree: Any) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self._nodes[id(value)]
            if isinstance(value, torch.Size):
                return tuple(map(int, value))
            kinds = {torch.SymInt: int, torch.SymFloat: float}  # specialises the graph, which is harmless
            return kinds[type(value)](value) if type(value) in kinds else value

        return tree_map(convert, tree, is_leaf=lambda value: isinstance(value, torch.Size))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            return result
        is_method = getattr(Tensor, func.__name__, None) is func or "Tensor" in func.__qualname__
        target = operator.getitem if func.__name__ == "__getitem__" else func.__name__ if is_method else func
        args, kwargs = self.nodes_for((args, kwargs or {}))
        self._remember(self._emit(target, args, kwargs, result))
        return result

    def _emit(self, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        self.emitted.append(add_call(self._like.graph, self._like, target, args, kwargs, value))
        return self.emitted[-1]

    def _remember(self, node: fx.Node) -> None:
        value = example(node)
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
            return
        for position, item in enumerate(value):
            self._remember(self._emit(operator.getitem, (node, position), {}, item))


def inline(node: fx.Node, function: Callable[..., Any]) -> list[fx.Node]:
    """Put the calls of `function` in the place of `node`, and return the new nodes."""
    args, kwargs = tree_map_only(fx.Node, example, (node.args, node.kwargs))
    emitter = _Emitter(node)
    fake_mode = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)).fake_mode  # type: ignore[attr-defined]
    with node.graph.inserting_before(node), fake_mode, emitter:
        result = function(*args, **kwargs)
    replacement = emitter.nodes_for(result)
    if isinstance(replacement, fx.Node):
        node.replace_all_uses_with(replacement)
    else:
        for item in list(node.users):
            for user in list(item.users):
                picked = replacement[item.args[1]]
                user.args, user.kwargs = fx.map_arg(
                    (user.args, user.kwargs),
                    lambda n, old=item, new=picked: new if n is old else n,  # type: ignore[misc]
                )
            node.graph.erase_node(item)
    node.graph.erase_node(node)
    return emitter.emitted
