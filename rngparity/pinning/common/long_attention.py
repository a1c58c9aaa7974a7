"""Attention with Philox dropout, a block of queries at a time, so that memory is linear in the sequence.

An element's number depends only on its place in the whole matrix of weights. So each block makes its own part
of the mask, and backward makes it again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rngparity.pinning.common import recipes
from rngparity.pinning.common.shards import Part
from rngparity.tracing.decompositions import attention_weights
from rngparity.tracing.kernels import KernelCall

LONGEST_WHOLE = 1024
"""Up to so many queries by so many keys, the weights are held whole, where a compiler can fuse them."""

_WEIGHTS_AT_ONCE_ON_A_CPU = 2**19
_WEIGHTS_AT_ONCE_ON_A_GPU = 2**25
_FEWEST_QUERIES_AT_ONCE = 16  # with fewer, the products would wait for memory


def may_be_long(queries: int, keys: int) -> bool:
    """A dynamic size may be, and a guard on it could break the range that the user has declared."""
    return not statically_known_true(queries * keys <= LONGEST_WHOLE**2)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether nothing but autograd's reverse mode has a say in what an op does with it."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not torch._C._are_functorch_transforms_active()
        and forward_ad.unpack_dual(tensor).tangent is None
    )


def long_attention(
    source_of: Callable[[KernelCall], recipes.PhiloxSource],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """`scaled_dot_product_attention`, or None for a call that is left to torch: a short, odd or wrong one."""
    operands, masks = [query, key, value], [] if attn_mask is None else [attn_mask]
    if not all(is_ordinary(each) and each.dim() >= 2 for each in operands + masks):
        return None
    if not (may_be_long(query.shape[-2], key.shape[-2]) and 0 < dropout_p < 1 and query.numel()):
        return None
    if key.shape[-2] != value.shape[-2]:
        return None
    if attn_mask is not None and (is_causal or attn_mask.requires_grad):
        return None
    query, key, value, *masks = map(_autocast, operands + masks)
    dtype, batch = query.dtype, query.shape[:-2]
    if not (dtype.is_floating_point and dtype == key.dtype == value.dtype):
        return None
    if any(mask.dtype not in (torch.bool, torch.float32, dtype) for mask in masks):
        return None
    if enable_gqa:
        key, value = (each.repeat_interleave(batch[-1] // each.size(-3), -3) for each in (key, value))
    if torch.broadcast_shapes(*(each.shape[:-2] for each in (query, key, value, *masks))) != batch:
        return None

    working = torch.promote_types(dtype, torch.float32)  # as in torch's own math kernel
    # That kernel keeps copies of these for backward, so the program may overwrite them.
    query, key = (each.to(working, copy=True) for each in (query, key))
    masks = [_copied(mask) if mask.is_inference() or mask.dtype == torch.bool else mask for mask in masks]
    query, key, value = (each.to(working).expand(*batch, -1, -1) for each in (query, key, value))
    p = float(dropout_p)
    source = source_of(_dropout_call(query.new_empty(()).expand(*query.shape[:-1], key.shape[-2]), p))
    spans = [n for dim, part in source.parts.items() for span in part.spans for n in (dim, part.whole, *span)]
    settings = source.draw, spans, p, bool(is_causal), None if scale is None else float(scale)
    result: Tensor = _attend(query, key, value, masks[0] if masks else None, source.state, *settings)
    return result.to(dtype)


def _copied(mask: Tensor) -> Tensor:
    """The copy stays expanded where the mask is, and so takes no more memory."""
    stored = tuple(slice(1 if statically_known_true(step == 0) else None) for step in mask.stride())
    return mask[stored].clone().expand(mask.shape)


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64 and device != "meta"
    return (
        tensor.to(torch.get_autocast_dtype(device))
        if is_cast and torch.is_autocast_enabled(device)
        else tensor
    )


def _dropout_call(weights: Tensor, p: float) -> KernelCall:
    """The kernel that draws for torch's unfused attention."""
    if weights.is_cuda:
        return KernelCall(torch.ops.aten.native_dropout.default, (weights, p, True), {})
    return KernelCall(torch.ops.aten.bernoulli_.float, (weights, 1 - p), {})


class _QueryBlock(NamedTuple):
    """Some queries, the keys that they can see, their weights, and what dropout multiplies those by."""

    queries: slice
    keys: slice
    weights: Tensor
    factors: Tensor


def _scale_of(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _blocks(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    state: Tensor,
    draw: int,
    spans: Sequence[int],
    p: float,
    is_causal: bool,
    scale: float | None,
) -> Iterator[_QueryBlock]:
    """`spans` says which heads and samples of a sharded draw these are: a dimension, its size, and a span."""
    parts: dict[int, Part] = {}
    for dim, whole, start, stop in zip(*[iter(spans)] * 4, strict=True):
        parts.setdefault(dim, Part(whole, [])).spans.append((start, stop))
    (*batch, queries, _), keys, device = query.shape, key.shape[-2], query.device
    at_once = _WEIGHTS_AT_ONCE_ON_A_CPU if query.is_cpu else _WEIGHTS_AT_ONCE_ON_A_GPU
    step = max(_FEWEST_QUERIES_AT_ONCE, at_once // max(1, math.prod(batch) * keys))
    state, kept = state.to(device), recipes.dropout_scale(p, query.dtype, device)
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        seen = min(stop, keys) if is_causal else keys
        own_mask = None if mask is None else mask.expand(*batch, queries, keys)[..., start:stop, :]
        if is_causal:
            own_mask = torch.ones(stop - start, seen, dtype=torch.bool, device=device).tril_(start)
        weights = attention_weights(
            query[..., start:stop, :], key[..., :seen, :], own_mask, _scale_of(query, scale)
        )
        place = {len(batch): Part(queries, [(start, stop)]), len(batch) + 1: Part(keys, [(0, seen)])}
        source = recipes.PhiloxSource(state, draw, weights.shape, weights.dtype, device, parts | place)
        factors = recipes.stream_of("native_dropout", {"p": p}, source).mul_(kept)
        yield _QueryBlock(slice(start, stop), slice(seen), weights, factors)


def _empty_result(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])


def _forward(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
    result = _empty_result(query, key, value)
    with torch.autocast(query.device.type, enabled=False):
        for queries, keys, weights, factors in _blocks(query, key, *settings):
            result[..., queries, :] = factors.mul_(weights) @ value[..., keys, :]
    return result


def _zero_gradients(grad: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_zeros(each.shape) for each in operands[:3])


def _gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    to_query, to_key, to_value = gradients = _zero_gradients(grad, query, key, value)
    scale = _scale_of(query, settings[-1])
    with torch.autocast(query.device.type, enabled=False):
        for queries, keys, weights, factors in _blocks(query, key, *settings):
            dropped, own_grad = weights * factors, grad[..., queries, :]
            to_value[..., keys, :] += dropped.mT @ own_grad
            shares = (own_grad @ value[..., keys, :].mT) * dropped
            to_scores = shares - weights * shares.sum(-1, keepdim=True)
            to_query[..., queries, :] = to_scores @ key[..., keys, :] * scale
            to_key[..., keys, :] += to_scores.mT @ (query[..., queries, :] * scale)
    return gradients


def _define(name: str, first: str, result: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    rest = "Tensor? mask, Tensor state, int draw, SymInt[] spans, float p, bool is_causal, float? scale"
    torch.library.define(
        f"rngparity::{name}", f"({first}Tensor query, Tensor key, Tensor value, {rest}) -> {result}"
    )
    torch.library.impl(f"rngparity::{name}", "default", torch.compiler.disable(run))
    torch.library.register_fake(f"rngparity::{name}", fake)
    return getattr(torch.ops.rngparity, name).default


_attend = _define("long_attention", "", "Tensor", _forward, _empty_result)
_attend_backward = _define(
    "long_attention_backward", "Tensor grad, ", "(Tensor, Tensor, Tensor)", _gradients, _zero_gradients
)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    # For a second derivative, autograd must see the steps, and so holds all the weights.
    gradients = _gradients if torch.is_grad_enabled() else _attend_backward
    nothing = (
        None if isinstance(needed, bool) else [None] * len(needed) for needed in ctx.needs_input_grad[3:]
    )
    return *gradients(grad, *ctx.saved_tensors, *ctx.settings), *nothing


torch.library.register_autograd(_attend, _backward, setup_context=_save)
