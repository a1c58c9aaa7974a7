"""Which draws reach which tensors in an eager run."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rngparity.tracing.catalogue import name_of
from rngparity.tracing.kernels import tensors_in

_NOTHING: frozenset[int] = frozenset()
BACKWARD = frozenset({-1})
"""Follows a backward pass that the program runs itself, as if it were a draw."""


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def memory_of(tensor: Tensor) -> int:
    """One number for a tensor and all its views."""
    return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else id(tensor)


def is_distributed(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor: a storage, an offset and strides describe it."""
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not tensor.is_nested and not tensor.is_quantized


def _reads_only_shape(op: Any) -> bool:
    return name_of(op).startswith("new_") or name_of(op).endswith("_like")


class Flow(TorchDispatchMode):
    """Follows draws through memory. It may overstate what a tensor depends on, and never understates it.

    Attributes:
        escaped: Draws that Python read. They can steer anything that follows.
        pending: Set from within an op that draws: the draw, and any tensor beside the result that it fills.
    """

    supports_higher_order_operators = True

    def __init__(self, on_outside_tensor: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.escaped = _NOTHING
        self.pending: tuple[frozenset[int], list[Tensor]] = (_NOTHING, [])
        self.ops = 0
        self._on_outside_tensor = on_outside_tensor
        self._sources: dict[int, frozenset[int]] = {}
        self._made_here: set[int] = set()
        self._results: set[int] = set()  # a view of an outside tensor is not one itself

    def sources(self, tensors: Iterable[Tensor]) -> frozenset[int]:
        return _NOTHING.union(*(self._sources.get(memory_of(tensor), _NOTHING) for tensor in tensors))

    def _mark(self, tensors: Iterable[Tensor], draws: frozenset[int]) -> None:
        for memory in map(memory_of, tensors):
            self._sources[memory] = self._sources.get(memory, _NOTHING) | draws

    def adopt(self, tensors: Iterable[Tensor]) -> None:
        """Count these as the run's own, not as tensors from outside."""
        self._made_here.update(map(memory_of, tensors))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops += 1
        inputs = tensors_in((args, kwargs))
        for tensor in inputs:
            if memory_of(tensor) not in self._made_here and tensor._cdata not in self._results:
                self._on_outside_tensor(tensor)
        result = op(*args, **(kwargs or {}))

        (drawn, filled), self.pending = self.pending, (_NOTHING, [])
        sources = drawn | self.sources(inputs[1:] if _reads_only_shape(op) else inputs)
        sources |= BACKWARD if in_backward() else _NOTHING
        outputs = tensors_in(result) + filled
        if not outputs and result is not None:
            self.escaped |= sources
        self._results.update(tensor._cdata for tensor in outputs)
        old = set(map(memory_of, inputs))
        for memory in set(map(memory_of, outputs)) - old:
            self._made_here.add(memory)
            self._sources[memory] = _NOTHING  # the address may have been another tensor's
        self._mark(outputs, sources)
        if name_of(op).endswith("_"):  # the `_foreach_` ops return nothing
            self._mark(tensors_in(args[:1]), sources)
        elif "batch_norm" in name_of(op):  # its schema hides that it writes the running statistics
            self._mark(tensors_in(args[3:5]), sources)
        return result
