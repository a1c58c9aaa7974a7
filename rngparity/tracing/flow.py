"""Which draws reach which tensors in an eager run."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from rngparity.tracing.catalogue import name_of
from rngparity.tracing.kernels import is_seeded, tensors_in, wraps_local_tensors

_MAKE_COPIES = "all_reduce", "allreduce", "all_gather", "allgather"
_NOTHING: frozenset[int] = frozenset()
BACKWARD = frozenset({-1})
"""Follows a backward pass that the program runs itself, as if it were a draw."""


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def memory_of(tensor: Tensor) -> int:
    """One number for a tensor and all its views."""
    tensor = local_of(tensor)
    return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else id(tensor)


def is_distributed(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: Any) -> Any:
    """What this rank holds of a DTensor, or the result of a collective. Anything else is given back."""
    while wraps_local_tensors([type(tensor)]):
        tensor = tensor._local_tensor if is_distributed(tensor) else tensor.trigger_wait()
    return tensor


class Shard(NamedTuple):
    """Which part of a DTensor a rank holds.

    Attributes:
        among: The ranks of its mesh, and which of the partial results this is, if it holds such.
        which: The rank's coordinates in those dimensions of the mesh that shard it.
    """

    among: tuple[tuple[int, ...], tuple[int, ...]]
    which: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Shard":
        mesh = tensor.device_mesh
        placed = list(zip(mesh.get_coordinate() or (), tensor.placements, strict=False))
        with _disable_current_modes():
            ranks = tuple(mesh.mesh.flatten().tolist())
        partial = tuple(at for at, placement in placed if placement.is_partial())
        which = tuple(at for at, each in placed if not (each.is_partial() or each.is_replicate()))
        return cls((ranks, partial), which)


def _is_sharded(tensor: Any) -> bool:
    return is_distributed(tensor) and any(each.is_shard() for each in tensor.placements)


def _reads_only_shape(op: Any) -> bool:
    return name_of(op).startswith("new_") or name_of(op).endswith("_like")


class Flow(TorchDispatchMode):
    """Follows draws through memory. It may overstate what a tensor depends on, and never understates it.

    Attributes:
        escaped: Draws that Python read. They can steer anything that follows.
        pending: Set from within an op that draws: the draw, and any tensor beside the result that it fills.
        shard: That of the DTensor on which a draw is about to be made.
        is_on_a_shard: The op in progress has an operand that was computed from a shard of a DTensor.
    """

    supports_higher_order_operators = True

    def __init__(self, on_outside_tensor: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.escaped = _NOTHING
        self.pending: tuple[frozenset[int], list[Tensor]] = (_NOTHING, [])
        self.ops = 0
        self.shard: Shard | None = None
        self.is_on_a_shard = False
        self._from_shards: set[int] = set()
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
        inputs = tensors_in((args, kwargs))
        for tensor in inputs:
            if memory_of(tensor) not in self._made_here and local_of(tensor)._cdata not in self._results:
                self._on_outside_tensor(tensor)
        if wraps_local_tensors(types):
            self.shard = next(map(Shard.of, filter(is_distributed, inputs)), None) if is_seeded(op) else None
            self._from_shards.update(memory_of(each) for each in inputs if _is_sharded(each))
            return NotImplemented
        self.ops += 1
        is_on_a_shard = bool(self._from_shards) and not self._from_shards.isdisjoint(map(memory_of, inputs))
        self.is_on_a_shard = is_on_a_shard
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
            self._from_shards.discard(memory)
        if is_on_a_shard and name_of(op).startswith(_MAKE_COPIES):
            self._from_shards.difference_update(map(memory_of, outputs))
        elif is_on_a_shard:
            self._from_shards.update(map(memory_of, outputs))
        self._mark(outputs, sources)
        if name_of(op).endswith("_"):  # the `_foreach_` ops return nothing
            self._mark(tensors_in(args[:1]), sources)
        elif "batch_norm" in name_of(op):  # its schema hides that it writes the running statistics
            self._mark(tensors_in(args[3:5]), sources)
        return result
