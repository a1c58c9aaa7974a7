"""Draws on a DTensor: the call on this rank's shard, and where that shard lies in the whole."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from rngparity.core.draws import Line
from rngparity.core.errors import PinError
from rngparity.pinning.common.refusals import Unpinnable
from rngparity.tracing.catalogue import Given
from rngparity.tracing.flow import is_distributed
from rngparity.tracing.kernels import KernelCall, tensors_in
from rngparity.tracing.recording import is_dtensor_factory

_ALONG_THE_LAST = ("multinomial", "_sample_dirichlet")
Spans = list[tuple[int, int]]


class Part(NamedTuple):
    """What a shard holds of one dimension, whose size is `whole`: spans, each a start and a stop."""

    whole: int
    spans: Spans


Parts = Mapping[int, Part]
"""By dimension. The others are whole."""


def positions(shape: Sequence[int], parts: Parts, device: torch.device) -> Tensor:
    """The row-major index in the whole tensor of each element of a shard."""
    index = torch.zeros((), dtype=torch.int64, device=device)
    for dim, size in enumerate(shape):
        whole, spans = parts.get(dim, (size, [(0, size)]))
        own = [torch.arange(start, stop, device=device) for start, stop in spans or [(0, 0)]]
        index = index[..., None] * whole + (own[0] if len(own) == 1 else torch.cat(own))
    return index


def whole_shape(shape: Sequence[int], parts: Parts) -> list[int]:
    return [parts[dim].whole if dim in parts else size for dim, size in enumerate(shape)]


def _length(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def _chunk(spans: Spans, chunks: int, which: int) -> Spans:
    """As `torch.chunk` cuts: the last chunks may be short or empty."""
    size = -(-_length(spans) // chunks)
    skip, left, taken = which * size, size, []
    for start, stop in spans:
        first, skip = start + min(skip, stop - start), max(0, skip - (stop - start))
        if (count := min(left, stop - first)) > 0:
            taken.append((first, first + count))
            left -= count
    return taken


def parts_of(tensor: Any) -> Parts:
    mesh, parts = tensor.device_mesh, dict[int, Part]()
    if (coordinate := mesh.get_coordinate()) is None:
        raise Unpinnable("this rank is not in its DTensor's mesh")
    for ranks, rank, placement in zip(mesh.shape, coordinate, tensor.placements, strict=True):
        if placement.is_replicate() or placement.is_partial():
            continue
        whole, spans = parts.get(placement.dim, (tensor.shape[placement.dim], None))
        spans, groups = [(0, whole)] if spans is None else spans, getattr(placement, "split_factor", 1)
        own = [span for group in range(groups) for span in _chunk(_chunk(spans, groups, group), ranks, rank)]
        parts[placement.dim] = Part(whole, own)
    if any(_length(part.spans) != tensor._local_tensor.shape[dim] for dim, part in parts.items()):
        raise Unpinnable(f"the shard of its DTensor has not the size that {tensor.placements} gives it")
    return parts


def distributed_in(tree: Any) -> list[Any]:
    return list(filter(is_distributed, tensors_in(tree))) if "torch.distributed.tensor" in sys.modules else []


def meshes_in(tree: Any) -> list[Any]:
    return list(dict.fromkeys(each.device_mesh for each in distributed_in(tree)))


def refuse_dtensor_factory(stack: Iterable[Line | None]) -> None:
    if is_dtensor_factory(stack):
        raise Unpinnable("it draws each shard by itself; make an empty DTensor, and fill that in place")


def _require_alike(tensors: Sequence[Any], forms: Iterable[Any]) -> None:
    if len({(each.device_mesh, each.placements) for each in tensors}) > 1 or len(set(forms)) > 1:
        raise Unpinnable("its tensors are not all laid out alike over the ranks; redistribute them first")


def on_shard(call: KernelCall, draw: Callable[[KernelCall, Parts], Any]) -> Any:
    """The result of a kernel on DTensors, from `draw` on this rank's shard."""
    from torch.distributed.tensor import DTensor, Replicate
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    tensors = distributed_in((call.args, call.kwargs))
    shaped = [each for each in tensors_in((call.args, call.kwargs)) if each.dim() or is_distributed(each)]
    _require_alike(tensors, (is_distributed(each) and str(each.shape) for each in shaped))
    like, parts = tensors[0], parts_of(tensors[0])
    is_partial = any(placement.is_partial() for placement in like.placements)
    is_linear = call.name == "native_dropout" and all(
        placement.reduce_op in ("sum", "avg") for placement in like.placements if placement.is_partial()
    )
    if is_partial and not is_linear and not call.name.endswith("_like"):
        raise Unpinnable("its DTensor holds partial results; redistribute it first")
    if call.name in _ALONG_THE_LAST and like.dim() - 1 in parts:
        raise Unpinnable("its DTensor is sharded along the categories; redistribute it first")

    local = KernelCall(
        call.op, *tree_map_only(DTensor, lambda each: each._local_tensor, (call.args, call.kwargs))
    )
    result = draw(local, parts)
    replicated = tuple(Replicate() if placement.is_partial() else placement for placement in like.placements)

    def whole(shard: Tensor, placements: Any = replicated) -> Any:
        for given in tensors:
            if shard is given._local_tensor:
                return given
        shape = torch.Size(whole_shape(shard.shape, parts))
        strides = like.stride() if call.name != "multinomial" else (shape[-1], 1)[-len(shape) :]
        spec = DTensorSpec(like.device_mesh, placements, TensorMeta(shape, strides, shard.dtype))
        return DTensor(shard, spec, requires_grad=False)

    if call.name == "native_dropout":
        return whole(result[0], like.placements), whole(result[1])
    return tree_map_only(Tensor, whole, result)


def attention_on_shard(attend: Callable[[Parts, Any, Any], Tensor], args: Any, kwargs: Any) -> Any:
    """Attention on DTensors that are sharded by batch and heads, from `attend` on this rank's shard."""
    from torch.distributed.tensor import DTensor

    given = Given(args, kwargs)
    operands, mask = [given(*each) for each in enumerate(("query", "key", "value"))], given(3, "attn_mask")
    if not all(map(is_distributed, operands)):
        raise Unpinnable("only some of its query, key and value are DTensors")
    _require_alike(operands, ())
    query, parts = operands[0], parts_of(operands[0])
    if any(each.is_partial() for each in query.placements) or any(dim >= query.dim() - 2 for dim in parts):
        raise Unpinnable("it is sharded otherwise than by batch and heads")
    if mask is not None:
        lead = query.dim() - mask.dim()
        spans = {
            dim - lead: part for dim, part in parts.items() if dim >= lead and mask.shape[dim - lead] > 1
        }
        if spans != (parts_of(mask) if is_distributed(mask) else {}):
            raise Unpinnable("its mask is not sharded as its query is")
    shard = attend(parts, *tree_map_only(DTensor, DTensor.to_local, (args, kwargs))).contiguous()
    shape = torch.Size([*query.shape[:-1], shard.shape[-1]])
    strides = torch._prims_common.make_contiguous_strides_for(shape)
    return DTensor.from_local(shard, query.device_mesh, query.placements, shape=shape, stride=strides)


def require_one_place(mesh: Any, key: int, draw: int, first_row: int) -> bool:
    """Raise on every rank of the mesh unless all are at this place of the stream. It is collective.

    Returns:
        Whether they have the same rows of the batch too. Noise on sharded weights does not need that.
    """
    with _disable_current_modes():
        extremes = torch.tensor([key, -key, draw, -draw, first_row, -first_row], device=mesh.device_type)
        for dim in (dim for dim, ranks in enumerate(mesh.shape) if ranks > 1):
            distributed.all_reduce(extremes, distributed.ReduceOp.MAX, mesh.get_group(dim))
        highest_key, lowest_key, last_draw, first_draw, *first_rows = extremes.abs().tolist()
    if highest_key != lowest_key:
        raise PinError(
            "the ranks of a DTensor's mesh have different keys, so its shards would not be of one draw: "
            "seed them alike, or give them the same integers in rngparity.keyed"
        )
    if last_draw != first_draw:
        raise PinError(
            f"the ranks of a DTensor's mesh have made {first_draw} to {last_draw} draws before this one"
        )
    return bool(first_rows[0] == first_rows[1])
