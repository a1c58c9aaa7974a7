"""Composite torch functions spelled out in plain torch calls, so that the draw inside can be seen."""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def attention_weights(
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor | None,
    scale: float,
    *,
    is_causal: bool = False,
    ones: Callable[..., Tensor] = torch.ones,
    torch_dtype: Callable[[Tensor], torch.dtype] = lambda tensor: tensor.dtype,
) -> Tensor:
    """Those of `attention`, before dropout."""
    scores = query @ key.transpose(-2, -1) * scale
    if is_causal:
        future = ones(scores.shape[-2:], device=scores.device).tril() == 0
        scores = scores.masked_fill(future, -math.inf)
    if attn_mask is None:
        return scores.softmax(-1)
    boolean = torch_dtype(attn_mask) == torch.bool
    scores = scores.masked_fill(~attn_mask, -math.inf) if boolean else scores + attn_mask
    blind = scores.amax(-1, keepdim=True) == -math.inf  # such a row gives zeros, not NaN
    return scores.masked_fill(blind, 0.0).softmax(-1).masked_fill(blind, 0.0)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    dropout: Callable[[Tensor, float], Tensor] = F.dropout,
    ones: Callable[..., Tensor] = torch.ones,
    torch_dtype: Callable[[Tensor], torch.dtype] = lambda tensor: tensor.dtype,
) -> Tensor:
    """`scaled_dot_product_attention`, with its dropout as a call of its own.

    Given Thunder's versions of the last three arguments, it runs on Thunder's proxies too.
    """
    if enable_gqa:
        key = key.repeat_interleave(query.size(-3) // key.size(-3), -3)
        value = value.repeat_interleave(query.size(-3) // value.size(-3), -3)
    dtype = query.dtype
    if torch_dtype(query) in (torch.float16, torch.bfloat16):  # as torch's own math kernel does
        query, key, value = (tensor.to(torch.float32) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights = attention_weights(
        query, key, attn_mask, scale, is_causal=is_causal, ones=ones, torch_dtype=torch_dtype
    )
    return (dropout(weights, dropout_p) @ value).to(dtype)


def own_source(name: str, attention: Callable[..., Tensor] = attention) -> Callable[..., Any]:
    """Torch's own Python function, with this `attention`. A function mode sees its inner calls."""
    original = getattr(F, name)

    def never(*_: Any) -> bool:
        return False

    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = vars(F) | dict.fromkeys(checks, never) | {"scaled_dot_product_attention": attention}
    return FunctionType(original.__code__, scope, name, original.__defaults__)


def _pool(dimensions: int, indices: bool) -> Callable[..., Any]:
    with_indices = own_source(f"fractional_max_pool{dimensions}d_with_indices")
    return with_indices if indices else lambda *args, **kwargs: with_indices(*args, **kwargs)[0]


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": attention,
    "multi_head_attention_forward": own_source("multi_head_attention_forward"),
    "gumbel_softmax": own_source("gumbel_softmax"),
    "fractional_max_pool2d": _pool(2, indices=False),
    "fractional_max_pool3d": _pool(3, indices=False),
    "fractional_max_pool2d_with_indices": _pool(2, indices=True),
    "fractional_max_pool3d_with_indices": _pool(3, indices=True),
}
