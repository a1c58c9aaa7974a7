"""Build a program from its plan."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from rngparity.core.errors import UsageError
from rngparity.programs.form import Program
from rngparity.programs.ops import OPS, Parameter
from rngparity.programs.steps import Step, result_type
from rngparity.programs.tameness import is_tame
from rngparity.strategies.plans import MIN_DRAWS, Move, Plan, Restrictions, Strand

T = TypeVar("T")

_COLUMN, _ROW = 2, 3
_MOST_GROWTH = 4
"""No value has more than this many times the first input's elements."""


def build(plan: Plan, allowed: Restrictions) -> Program | None:
    """None for the rare plan in which too few draws fit."""
    builder = _Builder(plan, allowed)
    surplus = len(plan.strands) - MIN_DRAWS
    for strand in plan.strands:
        if strand.optional and surplus:
            surplus -= 1
        else:
            builder.add_strand(strand)
    return builder.finish()


class _Builder:
    """Grows a program step by step, and refuses each step that is ill-typed, untame or over the limits.

    A step's value number is never 0, so `or` can supply what to use when one is refused.

    Attributes:
        ends: Each strand, under its last value.
        owed: Strands yet to be opened. One draw and one op are held back for each.
    """

    def __init__(self, plan: Plan, allowed: Restrictions) -> None:
        self.allowed = allowed
        self.program = Program(plan.inputs, (), (0,))
        self.spare: list[int] = []
        self.ends: dict[int, Strand] = {}
        self.extras: dict[int, Strand] = {}
        self.owed = MIN_DRAWS
        self.in_checkpoint = self.break_is_due = False

    def add_strand(self, strand: Strand) -> None:
        first = len(self.program.types)
        self.in_checkpoint = strand.checkpointed
        if strand.spare_draw and (spare := self._add(strand.spare_draw, (0,))):
            self.spare.append(spare)
        self.owed = max(0, self.owed - 1)
        draw, *rest = strand.moves()
        if len(unread := self._unread_ends()) >= self.allowed.max_outputs:
            value = self._move(draw, unread[-1])
        else:
            start = _pick([0, 0, 1, 0, *reversed(self.ends)], strand.start)
            value = self._move(draw, start) or self._move(draw, 0)
        if value is None:
            return
        self.break_is_due = strand.break_after_draw
        for move in rest:
            value = self._move(move, value) or value
        if strand.ending:
            value = self._add(strand.ending, (value,)) or value
        self.ends[value] = strand
        if strand.extra_output is not None:
            self.extras[_pick(range(first, len(self.program.types)), strand.extra_output)] = strand

    def finish(self) -> Program | None:
        optional = [*(end for end, strand in self.ends.items() if strand.returned_even_if_used), *self.extras]
        outputs = list(dict.fromkeys(self._unread_ends() + optional))[: self.allowed.max_outputs]
        outputs.sort(key=lambda value: (self.extras | self.ends)[value].output_rank)
        program = self.program.returning(outputs or [0])
        fewest = MIN_DRAWS if self.allowed.unused_draws else max(MIN_DRAWS, len(program.draws))
        if len(program.live_draws) < fewest or not is_tame(program):
            return None
        mentioned = {argument for step in program.steps for argument in step.arguments}
        # The first input stays: without it, the second would get its numbers.
        return program.keeping({0, *mentioned, *program.numbered_steps})

    def _unread_ends(self) -> list[int]:
        read = {operand for step in self.program.steps for operand in step.operands}
        return [end for end in self.ends if end not in read]

    def _move(self, move: Move, value: int) -> int | None:
        """The value after the move, or None, with nothing added, if the move does not fit."""
        op = OPS[move.op]
        make: Callable[[Move, int], int | None] = {"noise": self._mix, "write": self._write}.get(
            op.role, self._combine if op.arity == 2 else lambda m, v: self._add(m.op, (v,), m.choice)
        )
        before = self.program, self.break_is_due
        result = make(move, value)
        if result is None:
            self.program, self.break_is_due = before
        return result

    def _mix(self, move: Move, value: int) -> int | None:
        like = _pick([value, value, value, value, 0, 0, _COLUMN, _ROW], move.choice)
        if not self._fits(move.mixer, (value, like)):
            like = value
        noise = self._add(move.op, (like,), move.choice)
        return noise and self._add(move.mixer, (noise, value) if move.swapped else (value, noise))

    def _combine(self, move: Move, value: int) -> int | None:
        swapped = move.swapped and not OPS[move.op].on_inputs_only
        others = [v for v in self._others(move.op, value) if self._fits(move.op, (value, v), move.choice)]
        if not others:
            return None
        other = _pick(others, move.choice)
        if move.detour and OPS[move.detour].role == "unary" and not OPS[move.op].on_inputs_only:
            other = self._add(move.detour, (other,)) or other
        return self._add(move.op, (other, value) if swapped else (value, other), move.choice)

    def _write(self, move: Move, value: int) -> int | None:
        """Usually through a view, and the strand goes on from the base, which must show the new numbers."""
        target, view = value, move.detour if move.detour and OPS[move.detour].role == "alias" else None
        if view:
            target = self._add(view, (value,), move.choice) or value
        others = self._others(move.op, value)
        if fitting := [v for v in others if self._fits(move.op, (target, v))]:
            other: int | None = _pick(fitting, move.choice)
        elif view and (alike := [v for v in others if self.program.shapes[v] == self.program.shapes[value]]):
            other = self._add(view, (_pick(alike, move.choice),), move.choice)
        else:
            return None
        written = None if other is None else self._add(move.op, (target, other))
        return written and (written if move.swapped else value)

    def _others(self, op: str, value: int) -> list[int]:
        """Draws come first, so that some are used late and some are shared."""
        program = self.program
        if OPS[op].on_inputs_only:
            return list(range(len(program.inputs)))
        everything = dict.fromkeys([*self.spare, *program.draws, *reversed(range(len(program.types)))])
        return [v for v in everything if program.bases[v] != program.bases[value]]

    def _fits(self, name: str, arguments: Iterable[int], choice: int = 0) -> bool:
        types = self.program.types
        found = result_type(name, self._parameter(name, choice), *(types[v] for v in arguments))
        return found is not None and found.size <= _MOST_GROWTH * types[0].size

    def _parameter(self, name: str, choice: int) -> Parameter:
        return _pick(self.allowed.dtypes if name == "cast" else OPS[name].parameters, choice)

    def _add(self, name: str, arguments: tuple[int, ...], choice: int = 0) -> int | None:
        if not self._may_add(name, arguments) or not self._fits(name, arguments, choice):
            return None
        step = Step(name, arguments, self._parameter(name, choice), self.in_checkpoint, self.break_is_due)
        value = len(self.program.types)
        try:
            longer = replace(self.program, steps=(*self.program.steps, step), outputs=(value,))
        except UsageError:
            return None
        # Unless it is ruled out, a check may make any input require grad.
        if not (longer.is_differentiable or self.allowed.requires_grad is False) or not is_tame(longer):
            return None
        self.program, self.break_is_due = longer, False
        return value

    def _may_add(self, name: str, arguments: tuple[int, ...]) -> bool:
        op, program = OPS[name], self.program
        used = len(program.draws) if op.is_draw else len(program.steps) - len(program.draws)
        if used + self.owed >= (self.allowed.max_draws if op.is_draw else self.allowed.max_ops):
            return False
        if op.on_inputs_only and program.bases[arguments[-1]] in program.numbered_steps:
            return False
        if not self.allowed.shared_draws and op.role != "noise":
            read = {operand for step in program.steps for operand in step.operands}
            if read.intersection(arguments, program.draws):
                return False
        return program.types[arguments[0]].size >= op.min_elements


def _pick(options: Sequence[T], choice: int) -> T:
    return options[choice % len(options)]
