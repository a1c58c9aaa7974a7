"""Stand-ins for the collectives of `torch.distributed`, in which the other ranks contribute zeros.

Gathering and scattering so are each other's adjoints, so a program keeps true gradients. Functional
collectives, and those in compiled code, all end in these ops.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils._pytree import tree_leaves

from rngparity.compat.patches import replaced, shared
from rngparity.core.errors import ProgramError


class _Solitude(threading.local):
    is_alone = False


_local = _Solitude()
Fill = Callable[[Any, Any, Sequence[Any]], None]
"""Takes the process group, the first argument and the others, and writes the results."""


def _pieces(tensors: Any, ranks: int, splits: Sequence[int] = ()) -> Sequence[Tensor]:
    """One for each rank, from a list of them or from one tensor."""
    if not isinstance(tensors, Tensor):
        return list(tensors)
    return tensors.split(list(splits)) if splits else tensors.view(ranks, -1).unbind()


def _pairs(outputs: Any, inputs: Any) -> Any:
    return [(outputs, inputs)] if isinstance(outputs, Tensor) else zip(outputs, inputs, strict=True)


def _keep(*_: object) -> None:
    pass


def _gather(group: Any, outputs: Any, others: Sequence[Any]) -> None:
    for output, own in _pairs(outputs, others[0]):
        _only_own(_pieces(output, group.size()), own, group.rank())


def _scatter(group: Any, outputs: Any, others: Sequence[Any]) -> None:
    for output, whole in _pairs(outputs, others[0]):
        whole = whole.contiguous() if isinstance(whole, Tensor) else whole
        output.copy_(_pieces(whole, group.size())[group.rank()].reshape(output.shape))


def _exchange(group: Any, outputs: Any, others: Sequence[Any]) -> None:
    splits = others[2:4] if isinstance(outputs, Tensor) else ((), ())
    own = _pieces(others[0], group.size(), splits[1])[group.rank()]
    _only_own(_pieces(outputs, group.size(), splits[0]), own, group.rank())


def _only_own(pieces: Sequence[Tensor], own: Tensor, rank: int) -> None:
    own = own.clone()  # it may be a view of its own piece
    for piece in pieces:
        piece.zero_()
    pieces[rank].copy_(own.reshape(pieces[rank].shape))


_FILLS: dict[str, Fill | None] = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "barrier"), _keep),
    **dict.fromkeys(("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"), _gather),
    **dict.fromkeys(
        ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"), _scatter
    ),
    **dict.fromkeys(("alltoall_", "alltoall_base_"), _exchange),
    **dict.fromkeys(("send", "recv_", "recv_any_source_", "gather_", "scatter_", "allgather_coalesced_")),
    "monitored_barrier_": None,
}


def _stand_in(name: str, keys: torch._C.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    op, fill = getattr(torch.ops.c10d, name).default, _FILLS[name]
    if not _local.is_alone:
        return op.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)
    if fill is None:
        raise ProgramError(
            f"the function calls c10d's {name.rstrip('_')}, which a check on one rank cannot do"
        )
    boxed = next(argument for argument in args if isinstance(argument, torch.ScriptObject))
    with torch.no_grad():
        fill(distributed.ProcessGroup.unbox(boxed), args[0], args[1:])
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result(tree_leaves(args[0]))
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()  # type: ignore[attr-defined]
    return work if len(op._schema.returns) == 1 else (args[0], work)


@contextmanager
def _registered() -> Iterator[None]:
    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in _FILLS:
            library.impl(name, partial(_stand_in, name), "BackendSelect", with_keyset=True)
        yield


@contextmanager
def without_other_ranks() -> Iterator[None]:
    """In the block, no collective of this thread waits for another rank."""
    with shared("collectives", _registered), replaced(_local, "is_alone", True):
        yield


def is_without_other_ranks() -> bool:
    return _local.is_alone


def with_other_ranks() -> AbstractContextManager[None]:
    return replaced(_local, "is_alone", False)
