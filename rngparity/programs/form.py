"""A typed straight-line program. One that can be constructed runs, in every grad mode that it asks for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from rngparity.core.errors import UsageError
from rngparity.programs import function
from rngparity.programs.inputs import Input, example_inputs
from rngparity.programs.ops import OPS, Shape
from rngparity.programs.steps import Step, TensorType, brief_repr, result_type


@dataclass(frozen=True, init=False, repr=False)
class Program:
    """Values are numbered from 0: first the inputs, then the result of each step.

    Attributes:
        inputs: A bare shape stands for a contiguous float32 `Input`.
        cuts: The values after which the raw fusion is forced to begin a new segment.
    """

    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    cuts: tuple[int, ...] = ()

    __repr__ = brief_repr

    def __init__(
        self,
        inputs: Iterable[Input | Shape],
        steps: Iterable[Step],
        outputs: Iterable[int],
        cuts: Iterable[int] = (),
    ) -> None:
        typed = tuple(given if isinstance(given, Input) else Input(tuple(given)) for given in inputs)
        vars(self).update(inputs=typed, steps=tuple(steps), outputs=tuple(outputs), cuts=tuple(cuts))
        values = range(len(self.types))
        if not self.outputs or len(set(self.outputs).intersection(values)) != len(self.outputs):
            raise UsageError(
                f"outputs must be one or more distinct values from 0 to {len(values) - 1}, not {self.outputs}"
            )
        if not set(self.cuts) <= set(self.numbered_steps):
            raise UsageError(f"cuts must be results of steps, not {self.cuts}")
        for write in self.writes:
            if reason := self._why_unwritable(write):
                raise UsageError(f"{self.numbered_steps[write]} {reason}")
        if self.requires_grad and not self.is_differentiable:
            raise UsageError("an input requires grad, and a step writes to a value that backward needs")

    @cached_property
    def numbered_steps(self) -> dict[int, Step]:
        return dict(enumerate(self.steps, start=len(self.inputs)))

    @cached_property
    def types(self) -> tuple[TensorType, ...]:
        """Of each value, as in eager PyTorch on the CPU."""
        types = [given.type for given in self.inputs]
        for step in self.steps:
            types.append(_checked_type(step, types))
        return tuple(types)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(each.shape for each in self.types)

    @cached_property
    def bases(self) -> tuple[int, ...]:
        """For each value, the first one that may share its memory."""
        bases = list(range(len(self.inputs)))
        for value, step in self.numbered_steps.items():
            bases.append(bases[step.arguments[0]] if step.definition.role in ("alias", "write") else value)
        return tuple(bases)

    @cached_property
    def writes(self) -> tuple[int, ...]:
        return tuple(value for value, step in self.numbered_steps.items() if step.definition.role == "write")

    def operands(self, value: int) -> tuple[int, ...]:
        """The values whose numbers `value` reads, writes to them included. Inputs and noise have none."""
        if value not in range(len(self.types)):
            raise UsageError(f"the program has values 0 to {len(self.types) - 1}, and no value {value}")
        direct = self.numbered_steps[value].operands if value in self.numbered_steps else ()
        return (*direct, *(write for write in self._writes_to(direct) if write < value))

    @cached_property
    def draws(self) -> tuple[int, ...]:
        """In program order, unused ones too. A dropout's value is its result, not its mask."""
        return tuple(value for value, step in self.numbered_steps.items() if step.definition.is_draw)

    @cached_property
    def live(self) -> frozenset[int]:
        """The values on which an output depends."""
        live = {*self.outputs, *self._writes_to(self.outputs)}
        for value in reversed(self.numbered_steps):
            if value in live:
                live.update(self.operands(value))
        return frozenset(live)

    @property
    def live_draws(self) -> tuple[int, ...]:
        return tuple(value for value in self.draws if value in self.live)

    @property
    def intermediates(self) -> tuple[int, ...]:
        """The live values other than inputs, draws and outputs."""
        return tuple(sorted(self.live.intersection(self.numbered_steps) - {*self.draws, *self.outputs}))

    @property
    def requires_grad(self) -> bool:
        return any(given.requires_grad for given in self.inputs)

    @cached_property
    def is_differentiable(self) -> bool:
        """No write touches memory that autograd may have kept."""
        kept: set[int] = set()
        for value, step in self.numbered_steps.items():
            if step.definition.role == "write" and self.bases[value] in kept:
                return False
            if step.definition.saves == "arguments" or step.checkpointed:
                kept.update(self.bases[argument] for argument in step.arguments)
            if step.definition.saves == "result" or step.checkpointed:
                kept.add(self.bases[value])
        return True

    def returning(self, values: Iterable[int]) -> "Program":
        """The same steps, with another ordered set of outputs."""
        return replace(self, outputs=tuple(values))

    def cut_after(self, values: Iterable[int]) -> "Program":
        """The same steps, with other forced segment boundaries."""
        return replace(self, cuts=tuple(values))

    def requiring_grad(self, inputs: Iterable[int]) -> "Program":
        """The same steps, with just these inputs requiring grad."""
        chosen = set(inputs)
        marked = tuple(replace(x, requires_grad=at in chosen) for at, x in enumerate(self.inputs))
        return replace(self, inputs=marked)

    def keeping(self, values: Iterable[int]) -> "Program":
        """Without the other inputs and steps, to which nothing may refer."""
        number = {old: new for new, old in enumerate(sorted(set(values)))}
        return Program(
            (given for value, given in enumerate(self.inputs) if value in number),
            (
                replace(step, arguments=tuple(number[old] for old in step.arguments))
                for value, step in self.numbered_steps.items()
                if value in number
            ),
            (number[old] for old in self.outputs),
            (number[old] for old in self.cuts if old in number),
        )

    def name(self, value: int) -> str:
        """As in the source."""
        return f"{'v' if value in self.numbered_steps else 'x'}{value}"

    @property
    def args(self) -> tuple[torch.Tensor, ...]:
        """Fresh CPU tensors, the same every time."""
        return example_inputs(self.inputs)

    def source(self) -> str:
        return function.module_source(self)

    @cached_property
    def fn(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        """The function in `source()`. Its attribute `program` leads back here."""
        return function.lower(self)

    def _writes_to(self, values: Sequence[int]) -> list[int]:
        return [w for w in self.writes if any(self.bases[w] == self.bases[value] for value in values)]

    def _why_unwritable(self, write: int) -> str | None:
        step, base = self.numbered_steps[write], self.bases[write]
        if base not in self.numbered_steps or base in self.draws:
            return "may not write to an input or a draw"
        if step.checkpointed:
            return "may not write inside a checkpoint"
        if self.bases[step.arguments[1]] == base:
            return "may not read the memory that it writes to"
        if any(
            self.bases[value] == base and not self.types[other.arguments[0]].is_contiguous
            for value, other in self.numbered_steps.items()
            if other.op in ("flatten", "reshape")
        ):
            return "may not write where a reshape could be either a view or a copy"
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the cached function, which plain pickle cannot take."""
        return Program, (self.inputs, self.steps, self.outputs, self.cuts)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """For Hypothesis's reports: an expression that rebuilds the program, then its source."""
        printer.text(repr(self))
        for line in function.definitions(self).splitlines():
            printer.break_()
            printer.text(f"# {line}")
        printer.break_()


def _checked_type(step: Step, types: Sequence[TensorType]) -> TensorType:
    if step.op not in OPS:
        raise UsageError(f"unknown op {step.op!r}; the ops are {', '.join(OPS)}")
    op = step.definition
    if len(step.arguments) != op.arity or not all(0 <= value < len(types) for value in step.arguments):
        raise UsageError(f"{step} needs {op.arity} of the earlier values, 0 to {len(types) - 1}")
    if (step.parameter is None) != (None in op.parameters):
        raise UsageError(f"{step} {'needs a' if step.parameter is None else 'takes no'} parameter")
    # The parameter becomes source text.
    if step.parameter not in op.parameters and not type(step.parameter) is type(op.parameters[0]) is float:
        raise UsageError(f"{step} needs a parameter like {', '.join(map(repr, op.parameters))}")
    given = [types[value] for value in step.arguments]
    found = result_type(step.op, step.parameter, *given)
    if found is None:
        raise UsageError(f"{step} does not apply to {' and '.join(f'{t.dtype} {t.shape}' for t in given)}")
    return found
