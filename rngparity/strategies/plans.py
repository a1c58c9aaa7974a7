"""What Hypothesis draws: the plan of a program.

A plan is a list of strands. Each starts from an earlier value, mixes in a draw, and goes on through a few
more moves to an ending. Strands that end differently cannot share a kernel, so dropping or reordering
outputs moves nvFuser's cuts.

A plan holds no value numbers, only choices among whatever is there, and a move that does not fit is left
out. So every plan builds a valid program, and the shrinker can simplify any part of one.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

from hypothesis import strategies as st

from rngparity.programs.inputs import Input, has_layout
from rngparity.programs.ops import OPS, Role, Shape

T = TypeVar("T")

MIN_DRAWS = 2


@dataclass(frozen=True)
class Restrictions:
    """The options of `rngparity.strategies.programs`, checked."""

    max_draws: int
    max_ops: int
    max_outputs: int
    ops: Collection[str]
    dtypes: Sequence[str]
    shapes: Sequence[Shape]
    layouts: Sequence[str]
    unused_draws: bool
    shared_draws: bool
    checkpoints: bool
    graph_breaks: bool
    requires_grad: bool | None

    def named(self, *roles: Role) -> list[str]:
        return [name for name, op in OPS.items() if name in self.ops and op.role in roles]


@dataclass(frozen=True)
class Move:
    """Apply an op to the strand's latest value.

    Attributes:
        choice: Selects the parameter, the other operand, or the type of noise.
        mixer: The binary op that mixes noise in.
        swapped: The strand's value is the second operand; after a write, the strand goes on from the view.
        detour: An op applied to the other operand first, or the view through which a write goes.
    """

    op: str
    choice: int
    mixer: str
    swapped: bool
    detour: str | None


@dataclass(frozen=True)
class Strand:
    """One chain of steps, from a draw to an ending.

    Attributes:
        optional: Left out if there are enough others. The shrinker cannot delete a list element this long.
        spare_draw: Made first, and unused unless a binary op picks it up later.
        extra_output: Selects a draw or an intermediate to return as well.
        output_rank: Orders the outputs. A drawn permutation would make fewer outputs count as simpler.
    """

    optional: bool
    spare_draw: str | None
    start: int
    default_draw: Move
    middle: list[Move]
    ending: str | None
    checkpointed: bool
    break_after_draw: bool
    returned_even_if_used: bool
    extra_output: int | None
    output_rank: int

    def moves(self) -> list[Move]:
        """A draw comes first. Any in the middle takes that place, so shrinking keeps the one that matters."""
        rest = list(self.middle)
        first = next((position for position, move in enumerate(rest) if OPS[move.op].is_draw), None)
        return [self.default_draw if first is None else rest.pop(first), *rest]


@dataclass(frozen=True)
class Plan:
    """The inputs are two tensors of one shape, then a column and a row that broadcast against them."""

    inputs: tuple[Input, Input, Input, Input]
    strands: list[Strand]


def plans(allowed: Restrictions) -> st.SearchStrategy[Plan]:
    most = min(allowed.max_draws, allowed.max_ops)
    return st.builds(Plan, _inputs(allowed), st.lists(_strands(allowed), min_size=MIN_DRAWS, max_size=most))


def _usually(usual: T, others: Sequence[T], odds: int) -> st.SearchStrategy[T]:
    """Options are weighted by repeating them: a single choice shrinks far better than a `flatmap`."""
    return st.sampled_from([usual] * odds * len(others) + [*others] or [usual])


@st.composite
def _inputs(draw: st.DrawFn, allowed: Restrictions) -> tuple[Input, Input, Input, Input]:
    shape = draw(st.sampled_from(allowed.shapes))
    dtype = draw(_usually(allowed.dtypes[0], allowed.dtypes[1:], 1))
    trains = allowed.requires_grad is None and draw(st.booleans())

    def given(shape: Shape, dtype: str) -> Input:
        usual, *others = [layout for layout in allowed.layouts if has_layout(shape, layout)] or ["contiguous"]
        layout, is_frozen = draw(_usually(usual, others, 2)), draw(_usually(False, [True], 3))
        return Input(shape, dtype, layout, bool(allowed.requires_grad) or (trains and not is_frozen))

    first, second = given(shape, dtype), given(shape, draw(_usually(None, allowed.dtypes, 3)) or dtype)
    return first, second, given((*shape[:-1], 1), dtype), given(shape[-1:], dtype)


def _strands(allowed: Restrictions) -> st.SearchStrategy[Strand]:
    draws = allowed.named("noise", "mask")
    common_draws = draws + draws[:3]
    mixers = [name for name in allowed.named("binary") if not OPS[name].on_inputs_only]
    anything = [name for name in OPS if name in allowed.ops]
    choices = st.integers(0, 7)

    def moves(names: list[str]) -> st.SearchStrategy[Move]:
        detours = st.sampled_from([None, None, None, *allowed.named("alias", "unary")])
        return st.builds(
            Move, st.sampled_from(names), choices, st.sampled_from(mixers), st.booleans(), detours
        )

    return st.builds(
        Strand,
        st.sampled_from([True, False, False, False]),
        _usually(None, draws if allowed.unused_draws else [], 6),
        choices,
        moves(common_draws),
        st.lists(moves(anything + draws[:3] + mixers + allowed.named("write", "joining")), max_size=4),
        st.sampled_from([None, *allowed.named("reduction", "boundary")]),
        _usually(False, [True] if allowed.checkpoints else [], 9),
        _usually(False, [True] if allowed.graph_breaks else [], 15),
        st.booleans(),
        _usually(None, range(4), 5),
        choices,
    )
