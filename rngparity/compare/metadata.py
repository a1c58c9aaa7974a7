"""What a call does that needs no tolerance: what it returns, writes to and aliases."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from rngparity.tracing.flow import memory_of


class Discrepancy(Enum):
    """A kind of mismatch, with the headline of its finding."""

    OUTPUTS = "the outputs are not those that eager returns"
    DTYPE = "a dtype is not eager's"
    SHAPE = "a shape is not eager's"
    WRITES = "the inputs are not written to as in eager"
    OVERWRITTEN = "backward overwrites an output"
    ALIASING = "the aliasing is not eager's"
    WRONG = "the values are further from eager's than rounding explains"
    NO_GRADIENT = "a gradient is missing or zero"
    NOT_FINITE = "NaNs or infinities are not where eager has them"


@dataclass(frozen=True)
class Mismatch:
    """Something that an executor does otherwise than eager to the value `name`."""

    kind: Discrepancy
    name: str
    detail: str

    @property
    def is_numeric(self) -> bool:
        """Whether it lies in the tensor's elements, and so depends on the streams."""
        return self.kind in (Discrepancy.WRONG, Discrepancy.NO_GRADIENT, Discrepancy.NOT_FINITE)


@dataclass(frozen=True)
class CallMetadata:
    """What a call did, apart from the elements of its tensors.

    Attributes:
        forms: For each value, what it is: its dtype and device if it is a tensor, and its shape.
        aliases: The pairs of an output and another output, argument or parameter that share elements.
        written: The arguments, parameters and buffers whose contents changed.
        overwritten: The outputs whose contents the backward pass changed.
    """

    forms: Mapping[str, tuple[str, tuple[int, ...]]]
    aliases: frozenset[tuple[str, str]]
    written: frozenset[str]
    overwritten: frozenset[str]

    def mismatches(self, eager: "CallMetadata") -> Iterator[Mismatch]:
        for name in {**eager.forms, **self.forms}:
            if name not in self.forms or name not in eager.forms:
                detail = f"{name} is missing" if name in eager.forms else f"eager has no {name}"
                yield Mismatch(Discrepancy.OUTPUTS, name, detail)
                continue
            (kind, shape), (eagers_kind, eagers_shape) = self.forms[name], eager.forms[name]
            if kind != eagers_kind:
                yield Mismatch(Discrepancy.DTYPE, name, f"{name} is {kind}, and in eager {eagers_kind}")
            if shape != eagers_shape:
                detail = f"{name} has the shape {shape}, and in eager {eagers_shape}"
                yield Mismatch(Discrepancy.SHAPE, name, detail)
        for name in sorted(self.written - eager.written - eager.forms.keys()):
            yield Mismatch(Discrepancy.WRITES, name, f"{name} is written to, and in eager it is not")
        for name in sorted(self.overwritten - eager.overwritten):
            yield Mismatch(Discrepancy.OVERWRITTEN, name, f"{name} has other values after the backward pass")
        for first, second in sorted(self.aliases ^ eager.aliases):
            if first in self.forms and first in eager.forms:
                where = "in eager only" if (first, second) in eager.aliases else "and in eager they do not"
                yield Mismatch(Discrepancy.ALIASING, first, f"{first} and {second} share memory, {where}")

    def comparable(self, eager: "CallMetadata") -> set[str]:
        return {name for name, form in self.forms.items() if eager.forms.get(name) == form}


def form_of(value: Any) -> tuple[str, tuple[int, ...]]:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}", tuple(getattr(value, "shape", ()))
    where = "" if value.is_cpu else f" on {value.device.type}"
    return f"{str(value.dtype).removeprefix('torch.')}{where}", () if value.is_nested else tuple(value.shape)


def aliases_of(outputs: Mapping[str, Any], inputs: Mapping[str, Tensor]) -> frozenset[tuple[str, str]]:
    by_memory = defaultdict(list)
    for name, value in {**outputs, **inputs}.items():
        is_strided = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
        if is_strided and value.numel():
            by_memory[memory_of(value)].append((name, value))
    return frozenset(
        (first, second)
        for sharers in by_memory.values()
        for (first, a), (second, b) in itertools.combinations(sharers, 2)
        if first in outputs and _overlap(a, b)
    )


def _overlap(a: Tensor, b: Tensor) -> bool:
    """A compiler may keep two outputs in one buffer. Only a common element makes them aliases."""
    if a.data_ptr() == b.data_ptr():
        return True
    unit = min(a.itemsize, b.itemsize)
    marks = torch.zeros(a.untyped_storage().nbytes() // unit, dtype=torch.bool, device="cpu")

    def place(tensor: Tensor) -> Tensor:
        width = tensor.itemsize // unit
        strides = [stride * width for stride in tensor.stride()]
        return marks.as_strided((*tensor.shape, width), (*strides, 1), tensor.storage_offset() * width)

    place(a).fill_(True)
    return bool(place(b).any())
