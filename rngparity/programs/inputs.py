"""The inputs of generated programs, and their numbers."""

import inspect
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from rngparity.core.errors import UsageError
from rngparity.programs.ops import DTYPES, Shape
from rngparity.programs.steps import TensorType, brief_repr, function_of

# Each keeps the numbers, and puts them elsewhere in memory.
LAYOUTS = {
    "contiguous": "{0}",
    "transposed": "{0}.transpose(0, -1).contiguous().transpose(0, -1)",
    "sliced": "{0}.repeat_interleave(2, -1)[..., ::2]",
    "channels_last": "{0}.contiguous(memory_format=torch.channels_last)",
}


def has_layout(shape: Shape, layout: str) -> bool:
    return {"transposed": len(shape) > 1, "channels_last": len(shape) == 4}.get(layout, layout in LAYOUTS)


@dataclass(frozen=True, repr=False)
class Input:
    shape: Shape
    dtype: str = "float32"
    layout: str = "contiguous"
    requires_grad: bool = False

    __repr__ = brief_repr

    def __post_init__(self) -> None:
        if not self.shape or not all(isinstance(size, int) and size > 0 for size in self.shape):
            raise UsageError(f"a shape is one or more positive sizes, not {self.shape!r}")
        if self.dtype not in DTYPES:
            raise UsageError(f"unknown dtype {self.dtype!r}; the dtypes are {', '.join(DTYPES)}")
        if not has_layout(self.shape, self.layout):
            fitting = [layout for layout in LAYOUTS if has_layout(self.shape, layout)]
            raise UsageError(f"the layouts of {self.shape} are {', '.join(fitting)}, not {self.layout!r}")

    def __str__(self) -> str:
        unusual = [word for word in (self.dtype, self.layout) if word not in ("float32", "contiguous")]
        return " ".join([str(self.shape), *unusual]) + (" requires grad" if self.requires_grad else "")

    @property
    def type(self) -> TensorType:
        return _type(self)

    def laid_out(self, contiguous: torch.Tensor) -> torch.Tensor:
        return function_of(LAYOUTS[self.layout].format("a"))(contiguous)


@lru_cache(maxsize=2**10)
def _type(given: Input) -> TensorType:
    empty = torch.empty(given.shape, dtype=getattr(torch, given.dtype), device="cpu")
    return TensorType.of(given.laid_out(empty))


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


EXAMPLE_SOURCE = inspect.getsource(example)


def example_inputs(inputs: Sequence[Input], device: str = "cpu") -> tuple[torch.Tensor, ...]:
    """Of either sign and of size 0.5 to 1.5, so that a product with one neither hides a draw nor grows."""
    return tuple(
        given.laid_out(example(given.shape, seed).to(device, getattr(torch, given.dtype)))
        .detach()
        .requires_grad_(given.requires_grad)
        for given, seed in zip(inputs, _seeds(inputs), strict=True)
    )


def example_sources(inputs: Sequence[Input], device: str) -> list[str]:
    """The same tensors as `example_inputs`, as expressions that call `example`."""
    sources = []
    for given, seed in zip(inputs, _seeds(inputs), strict=True):
        moves = [] if device == "cpu" else [repr(device)]
        if given.dtype != "float32":
            moves.append(f"torch.{given.dtype}")
        tensor = f"example({given.shape}, {seed})" + (f".to({', '.join(moves)})" if moves else "")
        tensor = LAYOUTS[given.layout].format(tensor)
        sources.append(f"{tensor}.requires_grad_()" if given.requires_grad else tensor)
    return sources


def _seeds(inputs: Sequence[Input]) -> list[int]:
    """Inputs of other shapes can come and go without changing one's numbers."""
    shapes = [given.shape for given in inputs]
    return [zlib.crc32(repr((shape, shapes[:at].count(shape))).encode()) for at, shape in enumerate(shapes)]
