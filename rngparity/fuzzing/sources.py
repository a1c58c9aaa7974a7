"""The stretches of random numbers that a call consumed, and the streams that a draw can make of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rngparity.backends.stream_models import inductor_numbers
from rngparity.programs import Step
from rngparity.programs.steps import TensorType
from rngparity.simulator import philox


@dataclass(frozen=True, eq=False)
class Stream:
    """What one draw may have received.

    Attributes:
        place: Which of the call's stretches it is, in the generator's order; None if it is none of them.
        label: The same for a reader.
        method: How the numbers were made.
        strides: How they were put in order.
        numbers: In float64, laid out like the draw's result.
    """

    place: int | None
    label: str
    method: str
    strides: tuple[int, ...]
    numbers: Tensor


class Source(Protocol):
    @property
    def place(self) -> int: ...

    def streams(self, step: Step, result: TensorType) -> Iterator[Stream]:
        """The likeliest first."""


@dataclass(frozen=True)
class PhiloxOffset:
    """nvFuser's layout, which is also that of the pinned `philox` streams."""

    place: int
    seed: int

    def streams(self, step: Step, result: TensorType) -> Iterator[Stream]:
        kind = step.definition.stream
        model = philox.nvfuser_normal if kind == "normal" else philox.nvfuser_uniform
        # Coins come from float32 uniforms, but Thunder's from uniforms of the tensor's dtype.
        for dtype in dict.fromkeys(["float32"] * (kind == "coins") + [result.dtype]):
            wide = np.float64 if dtype == "float64" else np.float32
            numbers = torch.from_numpy(model(self.seed, self.place, result.size, wide))
            numbers = numbers.to(getattr(torch, dtype))
            numbers = numbers if kind == "normal" else numbers % 1  # what rounds up to 1 becomes 0
            if kind == "coins":
                numbers = numbers < _chance_of_one(step)
            method = f"Philox in {dtype}"
            yield _stream(self.place, f"offset {self.place}", method, numbers.view(result.shape), result)


@dataclass(frozen=True)
class KernelResult:
    """What one of PyTorch's own kernels was seen to draw. `family` is as in `tracing.catalogue`."""

    place: int
    label: str
    family: str
    method: str
    numbers: Tensor

    def streams(self, step: Step, result: TensorType) -> Iterator[Stream]:
        numbers, kind = self.numbers, step.definition.stream
        if kind == "coins" and self.family == "uniform":
            numbers = numbers < _chance_of_one(step)
        elif self.family != ("mask" if kind == "coins" else kind):
            return
        if numbers.numel() == result.size:
            in_memory = numbers.permute(sorted(range(numbers.dim()), key=numbers.stride, reverse=True))
            arranged = [numbers] * (numbers.shape == result.shape) + _arranged(in_memory.flatten(), result)
            for each in {_order(each): each for each in arranged}.values():
                yield _stream(self.place, self.label, self.method, each, result)


@dataclass(frozen=True)
class InductorSeed:
    place: int
    seed: int

    def streams(self, step: Step, result: TensorType) -> Iterator[Stream]:
        numbers = inductor_numbers(self.seed, result.size, normal=step.definition.stream == "normal")
        if step.definition.role == "mask":
            numbers = numbers > 1 - _chance_of_one(step)
        elif step.definition.stream == "coins":
            numbers = numbers < _chance_of_one(step)
        for each in {_order(each): each for each in _arranged(numbers, result)}.values():
            yield _stream(self.place, f"Inductor's seed {self.place}", "Inductor", each, result)


def unrecognised(numbers: Tensor, result: TensorType) -> Stream:
    return _stream(None, "no known stream", "unknown", numbers, result)


def _chance_of_one(step: Step) -> float:
    assert isinstance(step.parameter, float)
    return 1 - step.parameter


def _arranged(flat: Tensor, result: TensorType) -> list[Tensor]:
    """In the order of the result's memory, and in row-major order."""
    return [flat.as_strided(result.shape, result.strides), flat.view(result.shape)]


def _order(tensor: Tensor) -> tuple[int, ...]:
    return tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _stream(place: int | None, label: str, method: str, numbers: Tensor, result: TensorType) -> Stream:
    laid_out = torch.empty_strided(result.shape, result.strides, dtype=torch.float64).copy_(numbers)
    return Stream(place, label, method, _order(numbers), laid_out)
