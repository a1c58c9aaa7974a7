"""The records that name a draw, and the choice of draws to return from a compiled function."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import torch

UNSEEN = "unknown"
"""The op of a draw that shows only in its generator."""


def is_torchs_default(generator: str) -> bool:
    """Whether this name of a generator is that of one of torch's default ones."""
    return generator == "torch" or generator.startswith("cuda")


class Line(NamedTuple):
    file: str
    number: int


@dataclass(frozen=True)
class Draw:
    """One random operation of one call.

    Attributes:
        index: Its place in program order, from 0.
        op: The function that the program called, such as "dropout" or "random.gauss". It is
            "unknown" where a generator moved and no draw was seen.
        shape: The shape of its stream: for attention, that of the mask.
        dtype: None for Python's and NumPy's draws.
        file, line: The innermost call outside torch or, in a model made of torch's layers alone, inside it.
        module: The path of the innermost module, as in `named_modules()`; "" outside any submodule.
        generator: "torch", "cuda:0"..., "python", "numpy" or "private".
    """

    index: int
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    file: str
    line: int
    module: str
    generator: str = "torch"

    @property
    def is_torchs(self) -> bool:
        """Whether it comes from a default torch generator, which a compiler may use in its own way."""
        return is_torchs_default(self.generator)

    @property
    def was_seen(self) -> bool:
        """Otherwise all that is known is that its generator moved."""
        return self.op != UNSEEN

    @property
    def place(self) -> str:
        place = f"{Path(self.file).name}:{self.line}"
        return f"{place} ({self.module})" if self.module else place

    def __str__(self) -> str:
        return f"draw {self.index}  {self.op}  {self.place}"


@dataclass(frozen=True)
class Exposure:
    """What a compiler's front end is asked to return beside the program's own outputs.

    Attributes:
        draws: "live" leaves unused draws unused, and "last" is the last live one alone.
        decomposed: Spell out composites such as attention, so that the draws inside can be returned.
    """

    draws: Literal["live", "all", "last", "none"]
    intermediates: bool = False
    decomposed: bool = False


@dataclass(frozen=True)
class Site:
    """A random call as a compiler's front end holds it.

    Attributes:
        op: The name of the torch function, or of the ATen kernel if `loose`.
        loose: It ran outside any compiled graph.
        decomposed: The value beside it is that of the draw inside a composite, not the composite's result.
    """

    op: str
    loose: bool = False
    decomposed: bool = False


ObservedDraw = tuple[Site, torch.Tensor | None]
"""A site that ran, and its result if that was exposed."""

T = TypeVar("T")

MAX_INTERMEDIATES = 8


def chosen_draws(exposure: Exposure, draws: Sequence[T], live: Sequence[T]) -> list[T]:
    return list({"all": draws, "live": live, "last": live[-1:], "none": ()}[exposure.draws])


def spread(values: Sequence[T], count: int = MAX_INTERMEDIATES) -> list[T]:
    """At most `count` of the values, evenly spaced from the first to the last."""
    if len(values) <= count:
        return list(values)
    return [values[i * (len(values) - 1) // (count - 1)] for i in range(count)]
