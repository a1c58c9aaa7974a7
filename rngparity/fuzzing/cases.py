"""A program, or two variants of one, and what can be wrong with it."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rngparity.backends.executor import Executor
from rngparity.programs import Program

Change = Literal["requires_grad", "output order", "marked outputs", "forced boundary"]


@dataclass(frozen=True)
class Case:
    """One program, or two that have the same steps."""

    programs: tuple[Program, ...]

    @property
    def first(self) -> Program:
        return self.programs[0]

    def edited(self, edit: Callable[[Program], Program]) -> "Case":
        return Case(tuple(map(edit, self.programs)))


class Kind(NamedTuple):
    """What duplicates have in common. `detail` parts the faults that share a property and a cause."""

    property: str
    cause: str
    detail: str = ""


@dataclass(frozen=True)
class Symptom:
    """Attributes:
    draws: The values of those involved.
    streams: For a fault in the arithmetic, the numbers that each live draw got, as nested lists.
    """

    kind: Kind
    case: Case
    message: str
    draws: tuple[int, ...] = ()
    streams: Mapping[int, Any] = field(default_factory=dict)


def change(first: Program, second: Program) -> Change:
    if first.inputs != second.inputs:
        return "requires_grad"
    if first.outputs == second.outputs:
        return "forced boundary"
    return "output order" if set(first.outputs) == set(second.outputs) else "marked outputs"


def shared_outputs(first: Program, second: Program) -> list[int]:
    return [value for value in first.outputs if value in second.outputs]


def are_comparable(first: Program, second: Program) -> bool:
    """They have an output in common, and a difference between them has one thing to blame."""
    changes = first.inputs != second.inputs, first.outputs != second.outputs, first.cuts != second.cuts
    return sum(changes) == 1 and bool(shared_outputs(first, second))


def variants(program: Program, executor: Executor, chance: random.Random) -> list[Program]:
    """The same steps with what moves cuts changed, in a random order. None may change a stream."""
    found = list(_variants(program, executor, chance))
    chance.shuffle(found)
    return [variant for variant in dict.fromkeys(found) if variant != program]


def _variants(program: Program, executor: Executor, chance: random.Random) -> Iterator[Program]:
    outputs, inputs = program.outputs, range(len(program.inputs))
    yield program.returning(outputs[::-1])
    if len(outputs) > 1:
        kept = chance.sample(outputs, chance.choice([1, len(outputs) - 1]))
        yield program.returning(value for value in outputs if value in kept)
    if hidden := [value for value in (*program.draws, *program.intermediates) if value not in outputs]:
        extended = list(outputs)
        extended.insert(chance.randint(0, len(outputs)), chance.choice(hidden))
        yield program.returning(extended)
    if not executor.front_end.takes_any_function and (
        inner := [value for value in hidden if value in program.live]
    ):
        yield program.cut_after([chance.choice(inner)])
    if executor.has_autograd and program.is_differentiable:
        yield program.requiring_grad(() if program.requires_grad else inputs)
        yield program.requiring_grad(() if program.requires_grad else [chance.choice(inputs)])
