"""A straight-line program on float32 tensors, and its lowering to a Python function."""

import hashlib
import linecache
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from rngparity.errors import UsageError
from rngparity.programs.ops import OPS, Shape


@dataclass(frozen=True)
class Step:
    """One op of `OPS`, applied to earlier values."""

    op: str
    arguments: tuple[int, ...]
    parameter: float | None = None

    @property
    def operands(self) -> tuple[int, ...]:
        """The arguments whose numbers it reads: `rand_like(a)` reads none."""
        return () if OPS[self.op].role == "noise" else self.arguments

    def expression(self, names: Sequence[str]) -> str:
        """Python source, given a name for each argument."""
        return OPS[self.op].source.format(*names, p=self.parameter)


@dataclass(frozen=True)
class Program:
    """Values are numbered from 0: first the inputs, then the result of each step."""

    inputs: tuple[Shape, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def __post_init__(self) -> None:
        values = range(len(self.shapes))
        if not self.outputs or len(set(self.outputs).intersection(values)) != len(self.outputs):
            raise UsageError(
                f"outputs must be one or more distinct values from 0 to {len(values) - 1}, not {self.outputs}"
            )

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The shape of each value."""
        shapes = list(self.inputs)
        for step in self.steps:
            shapes.append(_result_shape(step, shapes))
        return tuple(shapes)

    @property
    def numbered_steps(self) -> dict[int, Step]:
        return dict(enumerate(self.steps, start=len(self.inputs)))

    def operands(self, value: int) -> tuple[int, ...]:
        """The values whose numbers `value` reads. Inputs and noise have none."""
        if value not in range(len(self.shapes)):
            raise UsageError(f"the program has values 0 to {len(self.shapes) - 1}, and no value {value}")
        return () if value < len(self.inputs) else self.steps[value - len(self.inputs)].operands

    @property
    def draws(self) -> tuple[int, ...]:
        """In program order, unused ones too. A dropout's value is its result, not its mask."""
        return tuple(value for value, step in self.numbered_steps.items() if OPS[step.op].is_draw)

    @property
    def live_draws(self) -> tuple[int, ...]:
        """The draws on which an output depends."""
        return tuple(value for value in self.draws if value in self._live)

    @property
    def intermediates(self) -> tuple[int, ...]:
        """The values on which an output depends, other than inputs, draws and outputs."""
        return tuple(sorted(self._live.intersection(self.numbered_steps) - {*self.draws, *self.outputs}))

    @cached_property
    def _live(self) -> frozenset[int]:
        live = set(self.outputs)
        for value in reversed(self.numbered_steps):
            if value in live:
                live.update(self.operands(value))
        return frozenset(live)

    def returning(self, values: Iterable[int]) -> "Program":
        """The same steps, with another ordered set of outputs."""
        return replace(self, outputs=tuple(values))

    @property
    def args(self) -> tuple[torch.Tensor, ...]:
        """Fresh CPU tensors, the same every time."""
        return example_inputs(self.inputs)

    def source(self) -> str:
        names = [f"{'x' if value < len(self.inputs) else 'v'}{value}" for value in range(len(self.shapes))]
        returned = ", ".join(names[value] for value in self.outputs)
        # With the shapes in it, programs that differ only in shape get different file names. Dynamo would
        # otherwise take them for one function, and make the second one's shapes dynamic.
        body = [
            "# " + ", ".join(f"{names[value]}: {shape}" for value, shape in enumerate(self.inputs)),
            *(
                f"{names[value]} = {step.expression([names[argument] for argument in step.arguments])}"
                for value, step in self.numbered_steps.items()
            ),
            f"return {returned}" if len(self.outputs) > 1 else f"return ({returned},)",
        ]
        header = f"import torch\n\n\ndef program({', '.join(names[: len(self.inputs)])}):\n"
        return header + "".join(f"    {line}\n" for line in body)

    @cached_property
    def fn(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        """The function in `source()`. Its attribute `program` leads back here."""
        source = self.source()
        # No `__name__`: Dynamo would import that module to look up the function's globals.
        namespace: dict[str, Any] = {}
        exec(source, namespace)
        function: Callable[..., tuple[torch.Tensor, ...]] = namespace["program"]
        vars(function).update(program=self, _lines=_Lines(function, source))
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the cached function, which plain pickle cannot take."""
        return Program, (self.inputs, self.steps, self.outputs)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """For Hypothesis's reports: an expression that rebuilds the program, then its source."""
        printer.text(repr(self))
        for line in self.source().splitlines()[3:]:
            printer.break_()
            printer.text(f"# {line}")
        printer.break_()


def example_inputs(shapes: Sequence[Shape]) -> tuple[torch.Tensor, ...]:
    """Of either sign and of size 0.5 to 1.5, so that a product with one neither hides a draw nor grows."""
    tensors = []
    for position, shape in enumerate(shapes):
        # Inputs of other shapes can come and go without changing this one's numbers.
        seed = zlib.crc32(repr((shape, shapes[:position].count(shape))).encode())
        generator = torch.Generator().manual_seed(seed)
        centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
        tensors.append(centred + torch.full_like(centred, 0.5).copysign(centred))
    return tuple(tensors)


def _result_shape(step: Step, shapes: Sequence[Shape]) -> Shape:
    if step.op not in OPS:
        raise UsageError(f"unknown op {step.op!r}; the ops are {', '.join(OPS)}")
    op = OPS[step.op]
    if len(step.arguments) != op.arity or not all(0 <= value < len(shapes) for value in step.arguments):
        raise UsageError(f"{step} needs {op.arity} of the earlier values, 0 to {len(shapes) - 1}")
    if (step.parameter is None) != (None in op.parameters):
        raise UsageError(f"{step} {'needs a' if step.parameter is None else 'takes no'} parameter")
    given = [shapes[value] for value in step.arguments]
    shape = op.shape(*given)
    if shape is None:
        raise UsageError(f"{step} does not apply to the shapes {given}")
    return shape


class _Lines:
    """Gives a function its file name, and shows its lines to tracebacks and compilers.

    cloudpickle erases a function's file name. Kept as an attribute, this does its work again on arrival.
    """

    def __init__(self, function: Callable[..., Any], source: str) -> None:
        self.function, self.source = function, source
        file = f"<program {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        function.__code__ = function.__code__.replace(co_filename=file)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lines, (self.function, self.source)
