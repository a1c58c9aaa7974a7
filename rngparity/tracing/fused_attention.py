"""Reading and replacing the dropout mask of CUDA's fused attention kernels, which never return it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from rngparity.generators.cuda import quiet_alias
from rngparity.simulator.attention import Attention
from rngparity.tracing.catalogue import KERNELS, Arguments, name_of

Position = tuple[int, int]
"""The seed and the offset from which a kernel made its mask."""


def is_fused_attention(op: Any) -> bool:
    """Whether it is one of those kernels, forward or backward."""
    kernel = KERNELS.get(name_of(op).removesuffix("_backward"))
    return kernel is not None and kernel.family == "attention"


def is_backward(op: OpOverload) -> bool:
    return name_of(op).endswith("_backward")


def mask_shape(arguments: Arguments) -> tuple[int, ...]:
    return (*arguments["query"].shape[:3], arguments["key"].size(2))


def position_of(op: OpOverload, arguments: Arguments, results: Sequence[Any] = ()) -> Position:
    """Forward returns it, and backward is given it. Flash attention has both numbers in the first tensor."""
    if is_backward(op):
        seed, offset = arguments["philox_seed"], arguments["philox_offset"]
    else:
        seed, offset = results[2:4] if len(results) == 4 else results[6:8]
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        first, second = seed.tolist() if seed.numel() == 2 else (int(seed), int(offset))
    return first % 2**64, second


def mask_of(op: OpOverload, arguments: Arguments, results: Sequence[Any]) -> Tensor:
    """The mask of a forward call, as the kernel itself shows it.

    It depends only on the generator and the shapes. So with equal scores, and rows of the identity matrix as
    values, the output is a slice of the mask.
    """
    seed, offset = position_of(op, arguments, results)
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        blank = {name: arguments[name].new_zeros(arguments[name].shape) for name in ("query", "key", "value")}
        plain = {
            name: value
            for name, value in {"attn_bias": None, "is_causal": False}.items()
            if name in arguments
        }
        values, keys = blank["value"], blank["value"].size(2)
        generator = quiet_alias(torch.cuda.default_generators[values.device.index])
        state, slices = generator.get_state(), []
        try:
            for start in range(0, keys, values.size(3)):
                values.zero_()[:, :, start:].diagonal(0, 2, 3).fill_(1)
                generator.manual_seed(seed).set_offset(offset)
                slices.append(op(**{**arguments, **blank, **plain})[0] != 0)
        finally:
            generator.set_state(state)
        return torch.cat(slices, -1)[..., :keys]


def recompute(op: OpOverload, arguments: Arguments, results: Sequence[Any], mask: Tensor | None) -> None:
    """Overwrite the results of a forward or backward call with those for `mask`, computed in plain ops."""
    a, query = arguments, arguments["query"]
    mask = None if mask is None else mask.to(query.device, torch.bool)
    attention = Attention(
        query, a["key"], a["value"], a.get("attn_bias"), mask, a["dropout_p"], a["is_causal"], a.get("scale")
    )
    if not is_backward(op):
        results[0].copy_(attention.forward()[0])
        return
    grad = arguments[op._schema.arguments[0].name]
    for result, gradient in zip(results, attention.backward(grad), strict=False):
        if result is not None:
            result.copy_(gradient.sum_to_size(result.shape))
