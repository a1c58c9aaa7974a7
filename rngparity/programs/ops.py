"""The ops of generated programs. One row gives an op its shape rule, both lowerings and its strategy."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal

Shape = tuple[int, ...]
Role = Literal["noise", "mask", "unary", "binary", "reduction", "boundary"]


def _same(shape: Shape) -> Shape:
    return shape


def _broadcast(*shapes: Shape) -> Shape | None:
    sizes = [set(axis) - {1} or {1} for axis in zip_longest(*map(reversed, shapes), fillvalue=1)]
    return None if any(len(size) > 1 for size in sizes) else tuple(min(size) for size in reversed(sizes))


def _is_matrix(shape: Shape) -> bool:
    return len(shape) == 2 and min(shape) > 1


def _reduced(axis: int, keepdim: bool = False) -> Callable[[Shape], Shape | None]:
    kept = (1,) if keepdim else ()
    return lambda shape: shape[:axis] + kept + shape[axis + 1 :] if _is_matrix(shape) else None


@dataclass(frozen=True)
class Op:
    role: Role
    """Where the strategy may put it. Noise takes only its shape from its argument; a mask reads it too."""
    source: str
    """A Python expression. `{0}` and `{1}` are the arguments and `{p}` is the parameter."""
    fusion: Callable[..., Any]
    """The same in nvFuser, from a `fusion.Emitter` and the arguments."""
    shape: Callable[..., Shape | None] = _same
    """The result's shape from the arguments' shapes, or None where the op does not apply."""
    parameters: tuple[float | None, ...] = (None,)
    """The parameters that the strategy tries, simplest first."""
    min_elements: int = 1
    """The strategy applies it to no smaller tensor."""

    @property
    def is_draw(self) -> bool:
        return self.role in ("noise", "mask")

    @property
    def arity(self) -> int:
        return 2 if self.role == "binary" else 1


def _dropout(nv: Any, a: Any) -> Any:
    keep = 1 - nv.parameter
    mask = nv.ops.lt(nv.draw(nv.ops.uniform), nv.scalar(keep))
    return nv.ops.mul(nv.ops.mul(a, nv.ops.cast(mask, nv.dtype)), nv.scalar(1 / keep))


# Programs shrink toward the earlier rows. Every op is finite and smooth for all real arguments, because
# `tameness` looks only at a sample and would miss a rare pole.
OPS: dict[str, Op] = {
    "uniform": Op("noise", "torch.rand_like({0})", lambda nv, a: nv.draw(nv.ops.uniform)),
    "normal": Op("noise", "torch.randn_like({0})", lambda nv, a: nv.draw(nv.ops.normal)),
    # Two streams too often give the same mask on a few elements.
    "dropout": Op(
        "mask", "torch.nn.functional.dropout({0}, {p})", _dropout, parameters=(0.5, 0.25), min_elements=64
    ),
    "mul": Op("binary", "{0} * {1}", lambda nv, a, b: nv.ops.mul(a, b), _broadcast),
    "add": Op("binary", "{0} + {1}", lambda nv, a, b: nv.ops.add(a, b), _broadcast),
    "sub": Op("binary", "{0} - {1}", lambda nv, a, b: nv.ops.sub(a, b), _broadcast),
    "neg": Op("unary", "-{0}", lambda nv, a: nv.ops.neg(a)),
    "scale": Op(
        "unary", "{0} * {p}", lambda nv, a: nv.ops.mul(a, nv.scalar(nv.parameter)), parameters=(2.0, 0.75)
    ),
    "tanh": Op("unary", "torch.tanh({0})", lambda nv, a: nv.ops.tanh(a)),
    "sigmoid": Op("unary", "torch.sigmoid({0})", lambda nv, a: nv.ops.sigmoid(a)),
    "inner_sum": Op("reduction", "{0}.sum(1)", lambda nv, a: nv.ops.sum(a, [1]), _reduced(1)),
    "outer_sum": Op("reduction", "{0}.sum(0)", lambda nv, a: nv.ops.sum(a, [0]), _reduced(0)),
    "inner_sum_keepdim": Op(
        "reduction",
        "{0}.sum(1, keepdim=True)",
        lambda nv, a: nv.ops.sum(a, [1], keepdim=True),
        _reduced(1, keepdim=True),
    ),
    # PyTorch has no way to ask for a cut, so only the raw fusion is cut here.
    "boundary": Op("boundary", "{0}.clone()  # segment boundary", lambda nv, a: nv.ops.segment_set(a)),
}
