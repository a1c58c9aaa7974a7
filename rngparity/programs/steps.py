"""One step of a generated program, and the type of its result."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from rngparity.programs.ops import OPS, Op, Parameter, Shape


def brief_repr(record: Any) -> str:
    """A dataclass's `repr` without the fields that have their default."""
    values = [(field, getattr(record, field.name)) for field in fields(record)]
    given = [repr(v) if f.default is MISSING else f"{f.name}={v!r}" for f, v in values if v != f.default]
    return f"{type(record).__name__}({', '.join(given)})"


class TensorType(NamedTuple):
    shape: Shape
    dtype: str
    strides: tuple[int, ...]
    is_contiguous: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorType":
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(tuple(tensor.shape), dtype, tensor.stride(), tensor.is_contiguous())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def ones(self) -> torch.Tensor:
        dtype = getattr(torch, self.dtype)
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device="cpu").fill_(1)


@dataclass(frozen=True, repr=False)
class Step:
    """One op of `OPS`, applied to earlier values.

    Attributes:
        checkpointed: Neighbouring steps with this mark form one activation checkpoint.
        after_break: A graph break comes before it.
    """

    op: str
    arguments: tuple[int, ...]
    parameter: Parameter = None
    checkpointed: bool = False
    after_break: bool = False

    __repr__ = brief_repr

    @property
    def definition(self) -> Op:
        return OPS[self.op]

    @property
    def operands(self) -> tuple[int, ...]:
        """The arguments whose numbers it reads: `rand_like(a)` reads none."""
        return () if self.definition.role == "noise" else self.arguments

    def expression(self, names: Sequence[str]) -> str:
        """Python source, given a name for each argument."""
        return self.definition.source.format(*names, p=self.parameter)

    def on_stream(self, names: Sequence[str], stream: str, *, rounding: bool) -> str:
        """The same with a draw's stream given. Without `rounding`, a cast keeps its argument's dtype."""
        if self.definition.is_draw:
            return self.definition.given.format(*names, p=self.parameter, s=stream)
        return f"{names[0]}.clone()" if self.op == "cast" and not rounding else self.expression(names)


@cache
def function_of(expression: str) -> Callable[..., torch.Tensor]:
    """Of the arguments `a` and `b`, and the stream `s`."""
    return eval(f"lambda a=None, b=None, s=None: {expression}", {"torch": torch})  # type: ignore[no-any-return]


@contextmanager
def generator_kept() -> Iterator[torch.Generator]:
    """`rand_like` and `dropout` take no generator, so the CPU's own is borrowed."""
    state = torch.default_generator.get_state()
    try:
        yield torch.default_generator
    finally:
        torch.default_generator.set_state(state)


@lru_cache(maxsize=2**14)
def result_type(op: str, parameter: Parameter, *arguments: TensorType) -> TensorType | None:
    """None if the op does not apply to these."""
    if not OPS[op].fits(*arguments) or parameter == arguments[0].dtype:  # such a cast would be an alias
        return None
    try:
        with generator_kept(), torch.autocast("cpu", enabled=False):
            function = function_of(OPS[op].source.format(*"ab", p=parameter))
            return TensorType.of(function(*(argument.ones() for argument in arguments)))
    except (RuntimeError, IndexError):
        return None
