"""The part of a batch that a keyed block is given, and its elements' positions in the whole batch's draws.

In row-major order, a draw that has rows is some *sweeps* over them, with a fixed number of elements for each
row. (B, T, D) and (B * T, D) are one sweep, and (T, B, D) is T. A draw with no rows has no sweeps.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from rngparity.core.errors import PinError, UsageError
from rngparity.core.trees import tensors_of
from rngparity.pinning.common.refusals import Unpinnable

BatchDim = int | None | Sequence[int | None] | Mapping[int | str, int | None]
Span = tuple[int, int, int, int]
"""Of one draw: its sweeps, the first row, the number of rows, and that of the whole batch."""
WHOLE: Span = (1, 0, 1, 1)

NOT_FOLLOWED = (
    "the keyed block has rows, which are followed only from the arguments of a call that rngparity.pin has "
    "pinned, under an executor other than Thunder's"
)


def in_whole_batch(positions: Tensor, elements: Any, span: Tensor) -> Tensor:
    """Positions in a part's draw of so many elements, as positions in the whole batch's."""
    sweeps, start, rows, total = span.unbind()
    per_row = (span.new_full((), elements) // (sweeps * rows)).clamp(min=1)
    return positions + (positions // (per_row * rows) * (total - rows) + start) * per_row


def _integer(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError
    return operator.index(value)


@dataclass(eq=False)
class BatchPart:
    """Rows `start` to `stop - 1` of `total`.

    Attributes:
        default_dim: Where an argument has its rows, unless `dims` has its position or name.
        matched: The keys of `dims` that some call had an argument for, or None before any call.
        sweeps: Those of each draw so far, by key and number. Backward's recomputations look them up.
    """

    start: int
    stop: int
    total: int
    default_dim: int | None
    dims: Mapping[int | str, int | None]
    matched: set[int | str] | None = None
    sweeps: dict[tuple[int, int], int] = field(default_factory=dict)

    @classmethod
    def checked(cls, rows: Any, batch_dim: Any) -> "BatchPart":
        try:
            start, stop, total = map(_integer, rows)
        except (TypeError, ValueError):
            raise UsageError(f"rows must be three integers, (start, stop, total), not {rows!r:.80}") from None
        if not 0 <= start < stop <= total < 2**32:
            raise UsageError(f"rows must have 0 <= start < stop <= total < 2**32, but it is {rows!r}")
        by_argument = dict(enumerate(batch_dim)) if isinstance(batch_dim, tuple | list) else batch_dim
        default, dims = (0, by_argument) if isinstance(by_argument, Mapping) else (batch_dim, {})
        try:
            default, *values = (None if dim is None else _integer(dim) for dim in (default, *dims.values()))
            names = [name if isinstance(name, str) else _integer(name) for name in dims]
        except TypeError:
            raise UsageError(
                "batch_dim must be a dimension or None, a tuple with one for each argument, or a dict from "
                f"arguments' positions or names to one, not {batch_dim!r:.80}"
            ) from None
        return cls(start, stop, total, default, dict(zip(names, values, strict=True)))

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def batch_dims(
        self, parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[tuple[Tensor, int | None]]:
        """Each tensor among a call's arguments, with the dimension that holds its rows."""
        positions = {name: position for position, name in enumerate(parameters)}
        given: list[tuple[tuple[int | str, ...], Any]]
        given = [((n, *parameters[n : n + 1]), value) for n, value in enumerate(args)]
        given += [((positions.get(name, name), name), value) for name, value in kwargs.items()]
        self.matched = {*(self.matched or ()), *range(max(len(args), len(parameters))), *parameters, *kwargs}
        for names, value in given:
            dim = next((self.dims[name] for name in reversed(names) if name in self.dims), self.default_dim)
            for tensor in tensors_of(value):
                yield tensor, self._checked_dim(tensor, dim, names[-1])

    def _checked_dim(self, tensor: Tensor, dim: int | None, name: int | str) -> int | None:
        if dim is None or not tensor.dim():
            return None
        if not -tensor.dim() <= dim < tensor.dim() or tensor.shape[dim] != self.rows:
            raise PinError(
                f"the keyed block is for {self.rows} of {self.total} rows, but argument {name!r} has a "
                f"tensor of shape {tuple(tensor.shape)}, with another size in dimension {dim}. Name its "
                f"dimension, or say that it has none, as in batch_dim={{{name!r}: None}}"
            )
        return dim % tensor.dim()

    def require_all_matched(self) -> None:
        for name in self.dims.keys() - self.matched if self.matched is not None else ():
            raise PinError(f"batch_dim names {name!r}, but no pinned call of the block has such an argument")

    def span(self, key: int, draw: int, sweeps: int | None) -> Span:
        """That of one draw. With no `sweeps`, it is to be a repetition of an earlier one."""
        if sweeps is None and (key, draw) not in self.sweeps:
            raise Unpinnable(NOT_FOLLOWED)
        known = self.sweeps.setdefault((key, draw), sweeps or 0)
        if sweeps not in (None, known):
            raise Unpinnable("it rewinds to an earlier draw's numbers, but has its rows elsewhere")
        return (known, self.start, self.rows, self.total) if known else WHOLE
