"""The records that name a draw."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch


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
        return self.generator == "torch" or self.generator.startswith("cuda")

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
        opened: Spell out composites such as attention, so that the draws inside can be returned.
    """

    draws: Literal["live", "all", "last", "none"]
    intermediates: bool = False
    opened: bool = False


@dataclass(frozen=True)
class Site:
    """A random call as a compiler's front end holds it.

    Attributes:
        op: The name of the torch function, or of the ATen kernel if `loose`.
        loose: It ran outside any compiled graph.
        opened: The value beside it is that of the draw inside a composite, not the composite's result.
    """

    op: str
    loose: bool = False
    opened: bool = False


Sighting = tuple[Site, torch.Tensor | None]
"""A site that ran, and its result if that was exposed."""
