"""Hypothesis strategies of programs with several draws.

A program is drawn as a list of strands. Each starts from an earlier value, mixes in a draw, and goes on
through a few more moves to an ending. Strands that end differently cannot share a kernel, so dropping or
reordering outputs moves nvFuser's cuts.

A plan holds no value numbers, only choices among whatever is there, and a move that does not fit is left
out. So every plan builds a valid program, and the shrinker can delete any part of one.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from hypothesis import strategies as st

from rngparity.errors import UsageError
from rngparity.programs.form import Program, Step, example_inputs
from rngparity.programs.ops import OPS, Role, Shape
from rngparity.programs.tameness import Sample, sample_step

__all__ = ["programs"]

T = TypeVar("T")

# One that vectorises, one that cannot, and one whose rows straddle Philox blocks. Larger ones get unrolled
# kernels, which are slow to build.
_SHAPES = ((8, 16), (9, 13), (12, 10))
_MIN_DRAWS = 2


def programs(
    *, max_draws: int = 5, max_ops: int = 10, ops: Collection[str] | None = None
) -> st.SearchStrategy[Program]:
    """Programs with at least two live draws, in which every live draw visibly affects an output.

    `max_draws` counts unused draws too. `max_ops` counts the steps that are not draws. `ops` restricts
    the steps to those names of `rngparity.programs.ops.OPS`.
    """
    for name, limit in ("max_draws", max_draws), ("max_ops", max_ops):
        if not isinstance(limit, int) or limit < _MIN_DRAWS:
            raise UsageError(f"{name} must be an integer of at least {_MIN_DRAWS}, not {limit!r}")
    allowed = set(OPS if ops is None else ops)
    if unknown := allowed - set(OPS):
        raise UsageError(f"unknown ops {sorted(unknown)}; the ops are {', '.join(OPS)}")
    if not _named(allowed, "noise", "mask") or not _named(allowed, "binary"):
        raise UsageError(
            f"ops must hold a draw ({', '.join(_named(OPS, 'noise', 'mask'))}) "
            f"and a binary op ({', '.join(_named(OPS, 'binary'))})"
        )
    return _programs(max_draws, max_ops, _strands(allowed))


@dataclass(frozen=True)
class _Move:
    """Apply an op to the strand's latest value."""

    op: str
    choice: int
    """Selects the parameter, the other operand of a binary op, or the shape of noise."""
    mixer: str
    """The binary op that mixes noise in."""
    swapped: bool


@dataclass(frozen=True)
class _Strand:
    spare_draws: list[_Move]
    """Made first, and unused unless a binary op picks them up later."""
    start: int
    moves: list[_Move]
    returned_even_if_used: bool


def _named(names: Collection[str], *roles: Role) -> list[str]:
    return [name for name, op in OPS.items() if name in names and op.role in roles]


def _strands(allowed: Collection[str]) -> st.SearchStrategy[_Strand]:
    choices = st.integers(0, 7)
    mixers = st.sampled_from(_named(allowed, "binary"))

    def moves(*roles: Role, at_least: int = 0, at_most: int = 1) -> st.SearchStrategy[list[_Move]]:
        names = _named(allowed, *roles)
        if not names:
            return st.just([])
        move = st.builds(_Move, st.sampled_from(names), choices, mixers, st.booleans())
        return st.lists(move, min_size=at_least, max_size=at_most)

    def seldom(strategy: st.SearchStrategy[list[_Move]]) -> st.SearchStrategy[list[_Move]]:
        return st.integers(0, 3).flatmap(lambda n: strategy if n == 3 else st.just([]))

    def mostly(strategy: st.SearchStrategy[list[_Move]]) -> st.SearchStrategy[list[_Move]]:
        return st.integers(0, 3).flatmap(lambda n: strategy if n else st.just([]))

    opening = moves("noise", "mask", at_least=1)
    middle = moves("noise", "mask", "binary", "unary", "reduction", "boundary", at_most=2)
    ending = mostly(moves("reduction", "boundary", at_least=1))
    return st.builds(
        _Strand,
        seldom(moves("noise", "mask", at_least=1)),
        choices,
        st.tuples(opening, middle, ending).map(lambda parts: [move for part in parts for move in part]),
        st.booleans(),
    )


@st.composite
def _programs(draw: st.DrawFn, max_draws: int, max_ops: int, strands: st.SearchStrategy[_Strand]) -> Program:
    builder = _Builder(draw(st.sampled_from(_SHAPES)), max_draws, max_ops)
    for strand in draw(st.lists(strands, min_size=_MIN_DRAWS, max_size=min(max_draws, max_ops))):
        builder.add_strand(strand)
    program = builder.program()
    return program.returning(draw(st.permutations(program.outputs)))


class _Builder:
    """Grows a program step by step, and refuses each step that is ill-shaped, untame or over the limits."""

    def __init__(self, shape: Shape, max_draws: int, max_ops: int) -> None:
        rows, columns = shape
        self.inputs = (shape, shape, (rows, 1), (columns,))
        self.max_draws, self.max_ops = max_draws, max_ops
        self.samples = [Sample(tensor) for tensor in example_inputs(self.inputs)]
        self.steps: list[Step] = []
        self.spare: list[int] = []
        self.ends: dict[int, bool] = {}
        """The last value of each strand, and whether to return it even if a later strand reads it."""
        self.owed = _MIN_DRAWS
        """Strands yet to be opened. One draw and one op are held back for each."""

    def add_strand(self, strand: _Strand) -> None:
        for move in strand.spare_draws:
            spare = self._add(move.op, (0,), move.choice)
            self.spare += [] if spare is None else [spare]
        self.owed = max(0, self.owed - 1)
        opening, *rest = strand.moves
        start = _pick([0, 0, 1, *reversed(self.ends)], strand.start)
        # Any draw is tame on the first input.
        value = self._move(opening, start) or self._move(opening, 0)
        if value is not None:
            for move in rest:
                value = self._move(move, value) or value
            self.ends[value] = strand.returned_even_if_used

    def program(self) -> Program:
        read = {operand for step in self.steps for operand in step.operands}
        outputs = [end for end, even_if_used in self.ends.items() if even_if_used or end not in read]
        return _without_unused_inputs(Program(self.inputs, tuple(self.steps), tuple(outputs)))

    def _move(self, move: _Move, value: int) -> int | None:
        """The value after the move, or None, with nothing added, if the move does not fit."""
        role = OPS[move.op].role
        if role == "binary":
            others = [*self.spare, *reversed(range(len(self.samples)))]
            return self._combine(move.op, value, _pick([v for v in others if v != value], move.choice), move)
        if role != "noise":
            return self._add(move.op, (value,), move.choice)
        column, row = 2, 3
        noise = self._add(move.op, (_pick([value, value, value, 0, 0, 0, column, row], move.choice),))
        if noise is None:
            return None
        mixed = self._combine(move.mixer, value, noise, move)
        if mixed is None:
            del self.steps[-1], self.samples[-1]
        return mixed

    def _combine(self, op: str, value: int, other: int, move: _Move) -> int | None:
        return self._add(op, (other, value) if move.swapped else (value, other))

    def _add(self, name: str, arguments: tuple[int, ...], choice: int = 0) -> int | None:
        op = OPS[name]
        used = sum(OPS[step.op].is_draw == op.is_draw for step in self.steps)
        if used + self.owed >= (self.max_draws if op.is_draw else self.max_ops):
            return None
        tensors = [self.samples[argument].numbers for argument in arguments]
        if op.shape(*(tuple(each.shape) for each in tensors)) is None or tensors[0].numel() < op.min_elements:
            return None
        step = Step(name, arguments, _pick(op.parameters, choice))
        sample = sample_step(step, self.samples)
        if not sample.is_tame():
            return None
        self.steps.append(step)
        self.samples.append(sample)
        return len(self.samples) - 1


def _pick(options: Sequence[T], choice: int) -> T:
    return options[choice % len(options)]


def _without_unused_inputs(program: Program) -> Program:
    mentioned = {argument for step in program.steps for argument in step.arguments}
    # The first input stays: without it, the second would get its numbers.
    inputs = [value for value in range(len(program.inputs)) if value in mentioned or value == 0]
    number = {old: new for new, old in enumerate([*inputs, *program.numbered_steps])}
    return Program(
        tuple(program.inputs[value] for value in inputs),
        tuple(
            replace(step, arguments=tuple(number[old] for old in step.arguments)) for step in program.steps
        ),
        tuple(number[old] for old in program.outputs),
    )
