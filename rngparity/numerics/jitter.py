"""Eager PyTorch with other, equally honest rounding. Uses private torch names: dispatch modes."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rngparity.tracing.catalogue import KERNELS, canonical, name_of
from rngparity.tracing.kernels import tensors_in

_ROUNDING_PARTS = (
    "mm", "mv", "dot", "matmul", "linear", "conv", "norm", "softmax", "attention", "avg_pool", "upsample",
    "rnn", "loss", "sum", "mean", "var", "std", "prod", "fft", "linalg", "gelu", "silu", "glu", "_add",
    "dist",
)  # fmt: skip
_EXACT = frozenset(
    {
        "abs", "ceil", "clamp", "clamp_max", "clamp_min", "clone", "copysign", "floor", "hardtanh",
        "masked_fill", "maximum", "minimum", "fmax", "fmin", "nan_to_num", "neg", "relu", "round", "sgn",
        "sign", "threshold", "threshold_backward", "trunc", "where", "cummax", "cummin",
    }
)  # fmt: skip
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _rounds(op: Any) -> bool:
    """Ops that only move or choose values must stay exact, or `x == x.max()` would break."""
    name = canonical(name_of(op))
    if name in _EXACT or getattr(op, "is_view", True):
        return False
    return name in KERNELS or torch.Tag.pointwise in op.tags or any(part in name for part in _ROUNDING_PARTS)


class Jitter(TorchDispatchMode):
    """Moves each inexact result by about `ulps` units in its last place; by one in 16-bit types.

    The direction is a hash of the value and `salt`, so equal values stay equal.
    """

    supports_higher_order_operators = True

    def __init__(self, salt: int, ulps: float = 1.0) -> None:
        super().__init__()
        self._multiplier, self._ulps = (0x9E3779B1 * (2 * salt + 1)) % 2**31, ulps

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if _rounds(op):
            size = max((tensor.numel() for tensor in tensors_in(args)), default=1)
            for tensor in tensors_in(result):
                if tensor.is_floating_point() and tensor.itemsize in _BITS and tensor.layout == torch.strided:
                    self._move(tensor, terms=max(1.0, size / max(1, tensor.numel())))
        return result

    def _move(self, tensor: Tensor, terms: float) -> None:
        if 0 in tensor.stride() and tensor.numel() > 1:
            return  # an expanded view of what was moved already
        bits = tensor.view(_BITS[tensor.itemsize]).long()
        if tensor.itemsize == 2:  # kernels accumulate these in float32
            ulps, exact = 1.0, tensor == tensor.round()
        else:  # the order of a long sum costs more than one ulp
            ulps, exact = self._ulps * terms**0.25, bits & 0x3FF == 0
        direction = ((bits * self._multiplier >> 20) & 1) * 2 - 1
        moved = tensor.double() * (1 + direction.double() * ulps * torch.finfo(tensor.dtype).eps)
        tensor.copy_(torch.where(exact, tensor, moved.to(tensor.dtype)))
