"""How far apart two tensors are, and how to say so."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rngparity.core.shelf import Shelf

_PIECE = 2**15
"""In elements. Temporaries of this size stay in the processor's cache."""


@dataclass(frozen=True)
class Distance:
    """In two norms: one changed element hides in the first, and a slight change everywhere in the second."""

    rms: float = 0.0
    largest: float = 0.0

    def within(self, factor: float, other: "Distance") -> bool:
        return self.rms <= factor * other.rms and self.largest <= factor * other.largest

    def __or__(self, other: "Distance") -> "Distance":
        return Distance(max(self.rms, other.rms), max(self.largest, other.largest))

    def __mul__(self, factor: float) -> "Distance":
        return Distance(self.rms * factor, self.largest * factor)

    def __bool__(self) -> bool:
        return self.largest > 0


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _agree(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def identical(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.shape != b.shape:
        return a is b
    if torch.equal(a, b):
        return True
    if a.dtype == b.dtype and a.dtype in (torch.float32, torch.float64) and not a.sum().isnan():
        return False  # there is no NaN to excuse, and the sum is far quicker to tell
    return bool(_agree(a, b).all())


def identical_in(a: Mapping[str, Tensor], b: Mapping[str, Tensor], name: str) -> bool:
    """`identical` for the values of this name. Copies, and tensors that begin differently, are not loaded."""
    if isinstance(a, Shelf) and isinstance(b, Shelf):
        if a.shares(name, b):
            return True
        first, second = a.head(name), b.head(name)
        if first is not None and second is not None and not identical(first, second):
            return False
    return identical(a.get(name), b.get(name))


def _gaps(a: Tensor, b: Tensor) -> Tensor:
    gaps = torch.nan_to_num((_wide(a) - _wide(b)).abs(), nan=math.inf, posinf=math.inf)
    if not a.is_floating_point() and not a.is_complex():
        gaps = gaps.clamp(min=1)  # large integers may be one double
    return gaps.masked_fill(_agree(a, b), 0)


def _norms(values: Tensor) -> Distance:
    """Of real values. It copies none of ordinary size."""
    low, high = map(float, values.aminmax()) if values.numel() else (0.0, 0.0)
    largest = max(abs(low), abs(high))
    if not 0 < largest < math.inf:
        return Distance(largest, largest)
    scaled, unit = (values, 1.0) if 1e-12 < largest < 1e12 else (values.double() / largest, largest)
    return Distance(unit * torch.linalg.vector_norm(scaled).item() / math.sqrt(scaled.numel()), largest)


def _computable(tensor: Tensor) -> Tensor:
    """float32 is as good as float64 for a difference or a norm of float32 values, and spares a copy."""
    return tensor if tensor.dtype == torch.float32 else _wide(tensor)


def distance(a: Tensor | None, b: Tensor | None, *, finite_only: bool = False) -> Distance:
    """Infinite if shapes differ, or the places of NaNs and infinities; `finite_only` overlooks those."""
    if a is None or b is None or a.shape != b.shape:
        return Distance() if finite_only or a is b else Distance(math.inf, math.inf)
    if a.is_floating_point() and b.is_floating_point():  # the usual case, in few passes over the elements
        plain = _norms(_computable(a) - _computable(b))
        if math.isfinite(plain.largest):
            return plain
    gaps = _gaps(a, b)
    return _norms(gaps.nan_to_num(posinf=0) if finite_only else gaps)


def size(tensor: Tensor) -> Distance:
    """The distance of the finite elements from zero."""
    if tensor.is_floating_point() and math.isfinite((plain := _norms(_computable(tensor))).largest):
        return plain
    return _norms(_computable(tensor).abs().nan_to_num_(posinf=0))


def last_place(tensor: Tensor) -> Distance:
    """The distance of one ulp in every element. An ulp is no smaller among the subnormal numbers."""
    if not tensor.is_floating_point() and not tensor.is_complex():
        return Distance()
    whole, limits = size(tensor), torch.finfo(tensor.dtype)
    return (whole and whole | Distance(limits.tiny, limits.tiny)) * limits.eps


def cosine(a: Tensor, b: Tensor) -> float:
    """Over the elements that are finite in both; 0 if those of either are all zero."""
    a, b = _wide(a).flatten(), _wide(b).flatten()
    if not (a.sum() + b.sum()).isfinite():
        a, b = (tensor[a.isfinite() & b.isfinite()] for tensor in (a, b))
    unit_a, unit_b = size(a).rms or 1.0, size(b).rms or 1.0
    pieces = zip(a.split(_PIECE), b.split(_PIECE), strict=True)
    product = math.fsum(torch.vdot(x / unit_a, y / unit_b).real.item() for x, y in pieces)
    return max(-1.0, min(1.0, product / max(1, len(a))))


def describe_difference(name: str, a: Tensor | None, b: Tensor | None, noise: float = 0.0) -> str:
    if a is None or b is None:
        return f"{name} is missing on one side"
    if a.shape != b.shape:
        return f"{name} has the shapes {tuple(a.shape)} and {tuple(b.shape)}"
    gaps = _gaps(a, b)
    differing = gaps > (noise if (gaps > noise).any() else 0)
    index = tuple(int(i) for i in torch.unravel_index(differing.flatten().byte().argmax(), a.shape or (1,)))
    first, second = (torch.atleast_1d(tensor)[index].item() for tensor in (a, b))
    digits = next((n for n in (5, 9) if f"{first:.{n}g}" != f"{second:.{n}g}"), 17)
    where = f", first at {index}" if a.ndim else ""
    return (
        f"{name}: {int(differing.sum()):,} of {a.numel():,} elements differ{where}: "
        f"{first:.{digits}g} and {second:.{digits}g}"
    )
