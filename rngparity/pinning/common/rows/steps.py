"""Following the rows through one torch call, whether it runs eagerly or is a node of a graph."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from rngparity.pinning.common.refusals import Unpinnable, refusal
from rngparity.pinning.common.rows.counts import RowCount
from rngparity.pinning.common.rows.history import Drawn, History
from rngparity.pinning.common.rows.shadows import (
    ROWS,
    Axis,
    Form,
    Lost,
    Mark,
    Shadow,
    map_leaves,
    reshaped,
    shadow_of,
)
from rngparity.tracing.catalogue import name_of

Shape = tuple[int, ...]
_SCATTERS = "setitem", "index_put", "masked_scatter"


class Tag(NamedTuple):
    """What is known of a tensor.

    Attributes:
        drawn: The op and line of a draw that it comes from, until it has met the rows' data. That draw was
            placed by its sizes alone, which their meeting can still prove wrong.
    """

    mark: Mark = None
    drawn: Drawn | None = None


@dataclass(frozen=True)
class Operand:
    shape: Shape
    dtype: torch.dtype
    tag: Tag
    is_parameter: bool = False


def scaled(shape: Sequence[int], mark: Mark, rows: int, new_rows: int) -> Shape:
    """The shape in a batch of `new_rows`."""
    dim = mark.dim if isinstance(mark, Axis) else None
    return tuple(size // rows * new_rows if at == dim else size for at, size in enumerate(shape))


class RowStep:
    """One call, with an `Operand` for each tensor, in a part of so many `rows`. It adds to `history`.

    Attributes:
        drawn: As in `Tag`, once this call has drawn.
    """

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, rows: int, history: History
    ) -> None:
        self.function, self.rows, self._history = function, rows, history
        self.drawn: Drawn | None = None
        self._arguments, self._draws_seen, leaves = (args, kwargs), 0, list[Any]()
        map_leaves(leaves.append, self._arguments)
        self._operands = [leaf for leaf in leaves if isinstance(leaf, Operand)]
        self._counts = [leaf for leaf in leaves if isinstance(leaf, RowCount)]
        self._has_rows = bool(self._counts) or any(each.tag.mark for each in self._operands)

    @cached_property
    def _shadow(self) -> Shadow:
        return shadow_of(self.function, *map_leaves(self._in_shadow, self._arguments))

    def _in_shadow(self, leaf: Any) -> Any:
        if not isinstance(leaf, Operand):
            return leaf.shadow if isinstance(leaf, RowCount) else leaf
        mark = leaf.tag.mark
        stand_in = self._aligned(leaf.shape) if isinstance(mark, Lost) else mark
        return Form(scaled(leaf.shape, stand_in, self.rows, ROWS), leaf.dtype, mark)

    def _aligned(self, shape: Shape) -> Axis | None:
        """Where another operand's rows meet a tensor of this shape, should the two be broadcast."""
        for other in self._operands:
            if isinstance(axis := other.tag.mark, Axis):
                dim = axis.dim + len(shape) - len(other.shape)
                if dim >= 0 and shape[dim] == other.shape[axis.dim]:
                    return Axis(dim)
        return None

    def _loss(self) -> Lost:
        lost = (each.tag.mark for each in self._operands if isinstance(each.tag.mark, Lost))
        return next(lost, None) or self._shadow.error or Lost(f"{name_of(self.function)} hides the rows")

    def _mark(self, form: Form, shape: Shape) -> Mark:
        fits = isinstance(form.mark, Lost) or scaled(form.shape, form.mark, ROWS, self.rows) == shape
        return form.mark if fits else self._loss()

    def sweeps_of_next_draw(self, shape: Shape | None = None) -> int:
        """A graph does not know the shape of a draw that lies inside one of its calls."""
        mark: Mark = None
        if self._has_rows or shape is None:
            form = next(iter(self._shadow.draws[self._draws_seen :]), None)
            self._draws_seen += 1
            if form is None or any(count.shadow % ROWS for count in self._counts):
                raise Unpinnable(f"its rows cannot be told, as {self._loss().reason}")
            shape = scaled(form.shape, form.mark, ROWS, self.rows) if shape is None else shape
            mark = self._mark(form, shape)
        if isinstance(mark, Lost):
            raise Unpinnable(f"its rows cannot be told, as {mark.reason} before it")
        if mark is None:
            self._refuse_if_it_may_have_rows(shape)
            return 0
        if mark.run is None:
            raise Unpinnable(
                "its rows are merged with another dimension, in an order that its sizes do not tell: "
                "make it like a tensor, as torch.rand_like does"
            )
        return math.prod(shape[: mark.dim + 1]) // (self.rows * mark.run)

    def _refuse_if_it_may_have_rows(self, shape: Shape) -> None:
        if self._operands and all(each.is_parameter for each in self._operands):
            return
        history = self._history
        if history.escape and (self._could_hold_rows(shape) or (shape and history.has_read_data)):
            raise Unpinnable(
                f"one of its sizes may be the number of rows, which cannot be followed through "
                f"{history.escape}: take the size from x.shape at the draw, or use a *_like function"
            )
        assert self.drawn is not None
        history.shares(self.drawn)

    def _could_hold_rows(self, shape: Shape) -> bool:
        return any(size % self.rows == 0 for size in shape)

    def tags(self, shapes: Sequence[Shape], *, of_first: bool = False) -> list[Tag]:
        """Those of the results, whose real shapes are given, or that of the first operand afterwards."""
        marks = self._marks(shapes, of_first) if self._has_rows else [None] * len(shapes)
        drawn = self.drawn or next((each.tag.drawn for each in self._operands if each.tag.drawn), None)
        if drawn:
            self._refuse_misplaced_draws()
        if self._has_rows and self._shadow.picks_rows:
            self._history.picks_rows(name_of(self.function))
        if self._counts and name_of(self.function) in ("tensor", "as_tensor"):
            self._history.escapes("a tensor of sizes")
        is_loose = [mark is None or (isinstance(mark, Axis) and not mark.is_anchored) for mark in marks]
        return [Tag(mark, drawn if loose else None) for mark, loose in zip(marks, is_loose, strict=True)]

    def _marks(self, shapes: Sequence[Shape], of_first: bool) -> list[Mark]:
        forms = [self._shadow.first] if of_first and self._shadow.first else self._shadow.results
        if len(forms) == len(shapes):
            return list(map(self._mark, forms, shapes))
        return [self._after_plain_reshape(shape) or self._loss() for shape in shapes]

    def _after_plain_reshape(self, shape: Shape) -> Axis | None:
        """A reshape to plain numbers has no shadow, but with several rows only one dimension can fit."""
        if name_of(self.function) not in ("view", "reshape", "unflatten", "_unsafe_view"):
            return None
        before, axis = self._operands[0].shape, self._operands[0].tag.mark
        if not isinstance(axis, Axis) or axis.run is None:
            return None
        fitting = list(filter(None, (reshaped(axis, before, shape, d, self.rows) for d in range(len(shape)))))
        return replace(fitting[0], counts=False) if len(fitting) == 1 else None

    def _refuse_misplaced_draws(self) -> None:
        """A draw was placed by its sizes. The way in which it now meets the rows can prove that wrong."""
        marks = [each.tag.mark for each in self._operands]
        lost = next((mark for mark in marks if isinstance(mark, Lost)), None)
        name = name_of(self.function).strip("_")
        is_one_for_each_row = name in ("stack", "cat") and len(marks) == self.rows and not any(marks)
        fills_picked_rows = name in _SCATTERS and any(
            each.tag.mark and each.dtype == torch.bool for each in self._operands[1:]
        )
        for each in self._operands:
            if each.tag.drawn is None:
                continue
            if each.tag.mark and lost:
                raise refusal(*each.tag.drawn, f"it is made for each row, but {lost.reason} before its use")
            meets_rows = self._has_rows and not lost and self._shadow.is_mismatch
            is_for_rows = (meets_rows and self._could_hold_rows(each.shape)) or (
                fills_picked_rows and each.shape
            )
            if not each.tag.mark and (is_one_for_each_row or is_for_rows):
                reason = "it is used for each row, but its size was not taken from a tensor that has the rows"
                raise refusal(*each.tag.drawn, reason)
