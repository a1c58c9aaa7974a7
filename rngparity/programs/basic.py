"""The strategy of basic programs: float32, pointwise ops and reductions.

A program is drawn as a list of strands. Each starts from an earlier value, mixes in a draw, and goes on
through a few more moves to an ending. Strands that end differently cannot share a kernel, so dropping or
reordering outputs moves nvFuser's cuts.

A plan holds no value numbers, only choices among whatever is there, and a move that does not fit is left
out. So every plan builds a valid program, and the shrinker can simplify any part of one.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from hypothesis import strategies as st

from rngparity.errors import UsageError
from rngparity.programs.form import Program, Step, example_inputs
from rngparity.programs.ops import OPS, Role, Shape
from rngparity.programs.tameness import Sample, sample_step

T = TypeVar("T")

# One that vectorises, one that cannot, and one whose rows straddle Philox blocks. Larger ones get unrolled
# kernels, which are slow to build.
_SHAPES = ((8, 16), (9, 13), (12, 10))
_MIN_DRAWS = 2


def basic_programs(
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
    optional: bool
    """Left out if there are enough others. The shrinker cannot delete a list element as long as a strand."""
    spare_draw: str | None
    """Made first, and unused unless a binary op picks it up later."""
    start: int
    default_draw: _Move
    middle: list[_Move]
    ending: str | None
    returned_even_if_used: bool
    output_rank: int
    """Orders the outputs. A drawn permutation would make programs with fewer outputs count as simpler."""

    def moves(self) -> list[_Move]:
        """A draw comes first. Any in the middle takes that place, so shrinking keeps the one that matters."""
        rest = list(self.middle)
        first = next((position for position, move in enumerate(rest) if OPS[move.op].is_draw), None)
        return [self.default_draw if first is None else rest.pop(first), *rest]


def _named(names: Collection[str], *roles: Role) -> list[str]:
    return [name for name, op in OPS.items() if name in names and op.role in roles]


def _strands(allowed: Collection[str]) -> st.SearchStrategy[_Strand]:
    """Options are weighted by repeating them: a single choice shrinks far better than a `flatmap`."""
    draws, binary = _named(allowed, "noise", "mask"), _named(allowed, "binary")
    anything = [name for name in OPS if name in allowed]
    choices = st.integers(0, 7)

    def moves(names: list[str]) -> st.SearchStrategy[_Move]:
        return st.builds(_Move, st.sampled_from(names), choices, st.sampled_from(binary), st.booleans())

    return st.builds(
        _Strand,
        st.sampled_from([True, False, False, False]),
        st.sampled_from([None] * 4 * len(draws) + [*draws]),
        choices,
        moves(draws),
        st.lists(moves(anything + draws + binary), max_size=4),
        st.sampled_from([None, *_named(allowed, "reduction", "boundary")]),
        st.booleans(),
        choices,
    )


@st.composite
def _programs(draw: st.DrawFn, max_draws: int, max_ops: int, strands: st.SearchStrategy[_Strand]) -> Program:
    builder = _Builder(draw(st.sampled_from(_SHAPES)), max_draws, max_ops)
    plan = draw(st.lists(strands, min_size=_MIN_DRAWS, max_size=min(max_draws, max_ops)))
    surplus = len(plan) - _MIN_DRAWS
    for strand in plan:
        if strand.optional and surplus:
            surplus -= 1
        else:
            builder.add_strand(strand)
    return builder.program()


class _Builder:
    """Grows a program step by step, and refuses each step that is ill-shaped, untame or over the limits.

    A step's value number is never 0, so `or` can supply what to use when one is refused.
    """

    def __init__(self, shape: Shape, max_draws: int, max_ops: int) -> None:
        rows, columns = shape
        self.inputs = (shape, shape, (rows, 1), (columns,))
        self.max_draws, self.max_ops = max_draws, max_ops
        self.samples = [Sample(tensor) for tensor in example_inputs(self.inputs)]
        self.steps: list[Step] = []
        self.spare: list[int] = []
        self.ends: dict[int, _Strand] = {}
        """Each strand, under its last value."""
        self.owed = _MIN_DRAWS
        """Strands yet to be opened. One draw and one op are held back for each."""

    def add_strand(self, strand: _Strand) -> None:
        if strand.spare_draw and (spare := self._add(strand.spare_draw, (0,))):
            self.spare.append(spare)
        self.owed = max(0, self.owed - 1)
        opening, *rest = strand.moves()
        start = _pick([0, 0, 1, *reversed(self.ends)], strand.start)
        # Any draw is tame on the first input.
        value = self._move(opening, start) or self._move(opening, 0)
        if value is not None:
            for move in rest:
                value = self._move(move, value) or value
            if strand.ending:
                value = self._add(strand.ending, (value,)) or value
            self.ends[value] = strand

    def program(self) -> Program:
        read = {operand for step in self.steps for operand in step.operands}
        outputs = [
            end for end, strand in self.ends.items() if strand.returned_even_if_used or end not in read
        ]
        outputs.sort(key=lambda end: self.ends[end].output_rank)
        return _without_unused_inputs(Program(self.inputs, tuple(self.steps), tuple(outputs)))

    def _move(self, move: _Move, value: int) -> int | None:
        """The value after the move, or None, with nothing added, if the move does not fit."""
        role = OPS[move.op].role
        if role == "binary":
            # Draws come first, so that some are used late and some are shared.
            draws = [earlier for earlier, sample in enumerate(self.samples) if earlier in sample.redrawn]
            others = [*self.spare, *draws, *reversed(range(len(self.samples)))]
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
