"""An executor that rounds as a compiler does, and into which a fault can be planted.

It rewrites ATen ops as they run: norms, activations and their gradients become torch's own decompositions,
and products are summed in another order. Unlike a compiler it costs nothing to set up for a new model.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

aten = torch.ops.aten

KINDS = ("one wrong element", "1% scale", "dropped term", "one op in bfloat16", "swapped masks")
_DECOMPOSED = [
    *(f"{name}{part}" for name in ("gelu", "silu", "mish", "softplus") for part in ("", "_backward")),
    *(f"native_{name}_norm{part}" for name in ("layer", "group", "batch") for part in ("", "_backward")),
    *(f"_{name}{part}" for name in ("softmax", "log_softmax") for part in ("", "_backward_data")),
    "tanh_backward",
    "sigmoid_backward",
]
_DECOMPOSITIONS = get_decompositions([getattr(aten, name) for name in _DECOMPOSED])
_PRODUCTS = ("mm", "bmm", "addmm")
_SUMS = ("add", "sum", *_PRODUCTS)
_ARITHMETIC = {
    *_SUMS,
    *_DECOMPOSED,
    "mul",
    "div",
    "tanh",
    "sigmoid",
    "rsqrt",
    "cumsum",
    "mean",
    "convolution",
}

Site = tuple[bool, str, tuple[int, ...], int]
"""Whether in backward, the op, its first operand's shape, and how many like it came before."""


@dataclass(frozen=True)
class Fault:
    kind: str
    backward: bool
    site: Site | None = None


def can_take(site: Site, kind: str, backward: bool) -> bool:
    return site[0] == backward and (kind != "dropped term" or site[1] in _SUMS)


def _rounded_otherwise(op: Any, args: Any, kwargs: Any) -> Any:
    if op.overloadpacket.__name__ in _PRODUCTS:
        *bias, left, right = args
        return op(*bias, left.flip(-1), right.flip(-2), **kwargs)
    return _DECOMPOSITIONS.get(op, op)(*args, **kwargs)


def _without_a_term(op: Any, args: Any, kwargs: Any) -> Any:
    name = op.overloadpacket.__name__
    if name == "add":
        return op(args[0], args[1] * 0, **kwargs)
    position = 0 if name == "sum" else len(args) - 2
    operand = args[position].clone()
    operand.select(args[1][0] if name == "sum" and len(args) > 1 else -1, -1).zero_()
    return op(*args[:position], operand, *args[position + 1 :], **kwargs)


def _faulty(kind: str, op: Any, args: Any, kwargs: Any) -> Any:
    def coarse(tensor: Tensor) -> Tensor:
        return tensor.bfloat16().to(tensor.dtype) if tensor.is_floating_point() else tensor

    if kind == "dropped term":
        return _without_a_term(op, args, kwargs)
    if kind == "one op in bfloat16":
        kept = 3 if "batch_norm" in op.__name__ else len(args)  # it writes to its running statistics
        narrow = (*tree_map_only(Tensor, coarse, args[:kept]), *args[kept:])
        return tree_map_only(Tensor, coarse, _rounded_otherwise(op, narrow, kwargs))
    result = _rounded_otherwise(op, args, kwargs)
    first = next(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
    if kind == "1% scale":
        first.mul_(1.01)
    else:
        first[torch.unravel_index(torch.tensor(first.numel() // 3), first.shape or (1,))[: first.ndim]] += (
            first.square().mean().sqrt()
        )
    return result


class Rewriter(TorchDispatchMode):
    """For one call and its backward pass.

    Attributes:
        sites: The ops that could have taken a fault.
    """

    def __init__(self, fault: Fault | None) -> None:
        super().__init__()
        self.in_backward = False
        self.sites: list[Site] = []
        self._fault = fault
        self._counts: Counter[Any] = Counter()
        self._masks: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, fault = op.overloadpacket.__name__, kwargs or {}, self._fault
        if fault and fault.kind == "swapped masks":
            if name == "bernoulli_" and not self.in_backward:
                return self._draw_mask(op, args, kwargs, swap=not fault.backward)
            if name == "mul" and self.in_backward and fault.backward:
                args = [self._other_mask(arg) for arg in args]
        if name in _ARITHMETIC and isinstance(args[0], Tensor) and args[0].is_floating_point():
            key = (self.in_backward, name, tuple(args[0].shape))
            self.sites.append(site := (*key, self._counts[key]))
            self._counts[key] += 1
            if fault and fault.site == site:
                return _faulty(fault.kind, op, args, kwargs)
        return _rounded_otherwise(op, args, kwargs)

    def _draw_mask(self, op: Any, args: Any, kwargs: Any, swap: bool) -> Tensor:
        mask: Tensor = args[0]
        if swap and not self._masks:  # the first numbers are kept for the second dropout
            self._masks.append(op(torch.empty_like(mask), *args[1:], **kwargs))
        elif swap:
            return mask.copy_(self._masks.pop())
        else:
            self._masks.append(mask)
        return op(*args, **kwargs)

    def _other_mask(self, arg: Any) -> Any:
        places = [mask.data_ptr() for mask in self._masks]
        if isinstance(arg, Tensor) and len(places) == 2 and arg.data_ptr() in places:
            return self._masks[1 - places.index(arg.data_ptr())]
        return arg


class _BackwardUnder(torch.autograd.Function):
    """Cuts the graph at the outputs, so that the rest of the backward pass runs inside the mode."""

    @staticmethod
    def forward(ctx: Any, mode: Rewriter, inner: list[Tensor], _: Tensor) -> Any:
        ctx.mode, ctx.inner = mode, inner
        return tuple(output.detach() for output in inner)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        ctx.mode.in_backward = True
        with ctx.mode:
            torch.autograd.backward(ctx.inner, cotangents)
        return None, None, None


def rewritten(fn: Callable[..., Any], fault: Fault | None, modes: list[Rewriter] | None = None) -> Any:
    """`fn` under a `Rewriter`. The mode of each call is appended to `modes`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with Rewriter(fault) as mode:
            leaves, structure = tree_flatten(fn(*args, **kwargs))
        if modes is not None:
            modes.append(mode)
        places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
        if places:
            cut = _BackwardUnder.apply(mode, [leaves[n] for n in places], torch.zeros((), requires_grad=True))
            for place, output in zip(places, cut, strict=True):
                leaves[place] = output
        return tree_unflatten(leaves, structure)

    return call
