"""The torch calls of one eager run as an FX graph, each with its line and module."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from rngparity.tracing.calls import Place, current_place
from rngparity.tracing.catalogue import name_of
from rngparity.tracing.kernels import tensors_in

_REFLECTED = {
    f"__r{name}__": getattr(operator, name) for name in ("sub", "truediv", "floordiv", "pow", "mod")
}
_OPERATORS = {"__getitem__": operator.getitem, "__setitem__": operator.setitem, "__rdiv__": operator.truediv}


@dataclass(frozen=True)
class RecordedCall:
    """One call.

    Attributes:
        operands: The node of each tensor that it took, with that tensor.
        results: The same for what it returned or wrote to.
        last: The last node that belongs to it.
    """

    op: str
    place: Place
    node: fx.Node
    last: fx.Node
    operands: dict[fx.Node, Tensor]
    results: dict[fx.Node, Tensor]
    written: list[Tensor]


class CallGraph(TorchFunctionMode):
    """Records the calls. Outside tensors become arguments; sizes and numbers that Python reads, constants."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.steps: list[RecordedCall] = []
        self.arguments: dict[fx.Node, Tensor] = {}
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}  # holds each tensor, or its id would be reused

    def argument(self, value: Tensor) -> fx.Node:
        """A new argument of the graph's function, after those in `arguments`."""
        before = next(reversed(self.arguments), None)
        with self.graph.inserting_after(before) if before else self.graph.inserting_before():
            node = self.graph.placeholder(f"argument{len(self.arguments)}")
        self.arguments[node] = value
        return node

    def node_of(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            self._nodes[id(tensor)] = (tensor, self.argument(copy))
        return self._nodes[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = {self.node_of(tensor): tensor for tensor in tensors_in((args, kwargs))}
        versions = [tensor._version for tensor in operands.values()]
        result = func(*args, **kwargs)
        written = [t for t, version in zip(operands.values(), versions, strict=True) if t._version != version]
        if not written and not tensors_in(result):
            return result

        op = func.__self__.__name__ if name_of(func) == "__get__" else name_of(func)
        node = last = self._call(func, op, *tree_map_only(Tensor, self.node_of, (args, kwargs)))
        for position, tensor in enumerate(result) if isinstance(result, tuple | list) else [(None, result)]:
            if isinstance(tensor, Tensor):
                last = node
                if position is not None:
                    last = self.graph.call_function(operator.getitem, (node, position))
                if not tensor.requires_grad and not torch.is_grad_enabled() and not written:
                    last = self.graph.call_method("detach", (last,))
                self._nodes[id(tensor)] = (tensor, last)
        results = {self.node_of(tensor): tensor for tensor in (*written, *tensors_in(result))}
        self.steps.append(RecordedCall(op, current_place(), node, last, operands, results, written))
        return result

    def _call(self, func: Any, op: str, args: Any, kwargs: Any) -> fx.Node:
        if name_of(func) == "__get__":
            return self.graph.call_function(getattr, (args[0], op))
        if op in _OPERATORS or op in _REFLECTED:
            function: Any = _OPERATORS.get(op) or _REFLECTED[op]
            return self.graph.call_function(function, args[::-1] if op.startswith("__r") else args)
        if getattr(Tensor, op, None) is func or getattr(func, "__qualname__", "").startswith("TensorBase."):
            return self.graph.call_method(op, args, kwargs)
        return self.graph.call_function(func, args, kwargs)
