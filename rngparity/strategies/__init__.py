"""Hypothesis strategies of programs with several draws."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from hypothesis import reject
from hypothesis import strategies as st

from rngparity.core.errors import UsageError
from rngparity.programs.form import Program
from rngparity.programs.inputs import LAYOUTS, Input, has_layout
from rngparity.programs.ops import DTYPES, OPS, Shape
from rngparity.strategies.builder import build
from rngparity.strategies.plans import MIN_DRAWS, Restrictions, plans

__all__ = ["basic_programs", "programs"]

# One that vectorises, one that cannot, and one whose rows straddle Philox blocks.
_MATRICES = ((8, 16), (9, 13), (12, 10))
_SHAPES = (*_MATRICES, (8, 8), (4, 3, 2, 8), (5, 4, 3, 3), (8, 1, 12), (72,))
_MIN_ELEMENTS = 16
_BASIC_OPS = (
    *("uniform", "normal", "dropout", "mul", "add", "sub", "neg", "scale", "tanh", "sigmoid"),
    *("inner_sum", "outer_sum", "inner_sum_keepdim", "boundary"),
)


def programs(
    *,
    max_draws: int = 8,
    max_ops: int = 12,
    max_outputs: int = 6,
    ops: Collection[str] | None = None,
    without: Collection[str] = (),
    dtypes: Collection[torch.dtype | str] | None = None,
    shapes: Collection[Shape] | None = None,
    layouts: Collection[str] | None = None,
    unused_draws: bool = True,
    shared_draws: bool = True,
    checkpoints: bool = True,
    graph_breaks: bool = True,
    requires_grad: bool | None = None,
) -> st.SearchStrategy[Program]:
    """Programs with at least two live draws, each of which visibly affects an output.

    Args:
        max_draws: Unused draws count too.
        max_ops: The most steps that are not draws.
        ops: Names from `rngparity.programs.ops.OPS`, or roles there, such as "reduction". None means all.
        without: The names or roles to leave out, such as "write" for the in-place ops.
        shapes: Of the main inputs. Rows and columns that broadcast against them are added.
        layouts: Of the inputs: "contiguous", "transposed", "sliced" or "channels_last".
        requires_grad: Whether all inputs require grad or none does. None means any of them. Only with
            False may a write spoil a value that backward would need.
    """
    for name, limit, least in (
        ("max_draws", max_draws, MIN_DRAWS),
        ("max_ops", max_ops, MIN_DRAWS),
        ("max_outputs", max_outputs, 1),
    ):
        if not isinstance(limit, int) or limit < least:
            raise UsageError(f"{name} must be an integer of at least {least}, not {limit!r}")
    chosen_layouts = _chosen("layouts", layouts, LAYOUTS)
    allowed = Restrictions(
        max_draws,
        max_ops,
        max_outputs,
        _named_ops(OPS if ops is None else ops) - _named_ops(without),
        _chosen("dtypes", dtypes, DTYPES),
        _shapes(shapes, chosen_layouts),
        chosen_layouts,
        bool(unused_draws),
        bool(shared_draws),
        bool(checkpoints),
        bool(graph_breaks),
        None if requires_grad is None else bool(requires_grad),
    )
    if not allowed.named("noise", "mask") or allowed.named("binary") in ([], ["div"]):
        draws = ", ".join(name for name, op in OPS.items() if op.is_draw)
        raise UsageError(f"ops must hold a draw ({draws}) and a binary op (mul, add, sub)")
    return plans(allowed).map(lambda plan: build(plan, allowed) or reject())


def basic_programs(
    *, max_draws: int = 5, max_ops: int = 10, ops: Collection[str] | None = None
) -> st.SearchStrategy[Program]:
    """Pointwise ops and reductions on contiguous float32 matrices. This kind stays as `programs` grows."""
    return programs(
        max_draws=max_draws,
        max_ops=max_ops,
        ops=_chosen("ops", ops, _BASIC_OPS),
        dtypes=["float32"],
        shapes=_MATRICES,
        layouts=["contiguous"],
        checkpoints=False,
        graph_breaks=False,
        requires_grad=False,
    )


def _chosen(what: str, given: Any, known: Collection[str], *, may_be_empty: bool = False) -> list[str]:
    """In the order of `known`, which is simplest first."""
    if given is None:
        return list(known)
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    names = {str(each).removeprefix("torch.") for each in listed}
    if unknown := names - set(known):
        raise UsageError(f"unknown {what} {sorted(unknown)}; the {what} are {', '.join(known)}")
    if not names and not may_be_empty:
        raise UsageError(f"{what} is empty; None means all")
    return [name for name in known if name in names]


def _named_ops(given: Collection[str]) -> set[str]:
    known = dict.fromkeys([*OPS, *(op.role for op in OPS.values())])
    names = _chosen("ops", given, known, may_be_empty=True)
    return {name for name, op in OPS.items() if name in names or op.role in names}


def _shapes(given: Collection[Shape] | None, layouts: Collection[str]) -> list[Shape]:
    try:
        shapes = [Input(tuple(shape)).shape for shape in (_SHAPES if given is None else given)]
    except TypeError:
        raise UsageError(f"shapes must be a list of shapes such as (8, 16), not {given!r}") from None
    if small := [shape for shape in shapes if math.prod(shape) < _MIN_ELEMENTS]:
        raise UsageError(
            f"{small[0]} is too small to tell streams apart: use {_MIN_ELEMENTS} elements or more"
        )
    fitting = [shape for shape in shapes if any(has_layout(shape, layout) for layout in layouts)]
    if not fitting:
        raise UsageError(f"none of the shapes {shapes} can be {' or '.join(layouts)}")
    return fitting
