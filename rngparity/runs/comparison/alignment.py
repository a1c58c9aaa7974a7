"""Which update of one run is which of the other, where either may have been resumed from a checkpoint."""

from dataclasses import dataclass

import numpy as np

from rngparity.runs.comparison.distances import FLOAT32_FLOOR, apart, norm
from rngparity.runs.format.reading import RankRecord
from rngparity.runs.format.rows import Rows


@dataclass(frozen=True)
class Aligned:
    """The updates that two records of one rank have in common.

    Attributes:
        steps: Each update's step, as the run that began first counts it.
        skipped: For each record, its updates before these.
        edits: Each record's `edits` in these updates.
        overflows: Likewise its `overflows`.
        frozen: The checksum of the frozen parameters with which each record began, or 0.
    """

    a: Rows
    b: Rows
    steps: Rows
    skipped: tuple[int, int]
    edits: tuple[Rows, Rows]
    overflows: tuple[Rows, Rows]
    frozen: tuple[int, ...]


def align(a: RankRecord, b: RankRecord) -> Aligned:
    in_a, in_b = _starts(a, b) if len(a.rows) and len(b.rows) else (0, 0)
    length = max(0, min(len(a.rows) - in_a, len(b.rows) - in_b))
    earlier, start = (b, in_b) if in_b else (a, in_a)
    steps = earlier.rows["step"][start : start + length] + earlier.first_step
    edits = a.edits[in_a : in_a + length], b.edits[in_b : in_b + length]
    overflows = a.overflows[in_a : in_a + length], b.overflows[in_b : in_b + length]
    frozen = tuple(int(each.rows["frozen_checksum"][:1].sum()) for each in (a, b))
    rows = a.rows[in_a : in_a + length], b.rows[in_b : in_b + length]
    return Aligned(*rows, steps, (in_a, in_b), edits, overflows, frozen)


def _starts(a: RankRecord, b: RankRecord) -> tuple[int, int]:
    """A resume that fails to load the weights may have the very ones that the first run began with."""
    if any(starts := _starts_by_weights(a, b)):
        return starts
    in_a = _with_state_of(a.rows, b.rows) or _by_later_optimizers(a.rows, b.rows)
    return (in_a, 0) if in_a else (0, _with_state_of(b.rows, a.rows) or _by_later_optimizers(b.rows, a.rows))


def _by_later_optimizers(rows: Rows, other: Rows) -> int:
    """Where the other begins, if it has lost its first optimizer's weights but not another's, or else 0."""
    if (rows["batch_digests"][0] == other["batch_digests"][0]).all():  # both begin at the beginning
        return 0
    for first in np.unique(other["optimizer"], return_index=True)[1][1:]:
        matches = np.flatnonzero(_gaps(rows, other[first:])[:-1] <= FLOAT32_FLOOR)
        if len(matches) and matches[0] > first:
            return int(matches[0] - first)
    return 0


def _with_state_of(rows: Rows, other: Rows) -> int:
    """The first update whose optimizer has the state that the other's begins with, or else 0."""
    state = other["first_moment"][:1]
    return int((apart(rows["first_moment"], state) < FLOAT32_FLOOR * norm(state)).argmax())


def _starts_by_weights(a: RankRecord, b: RankRecord) -> tuple[int, int]:
    """By equal weights, or else by the optimizer's count of steps, or else by the nearest weights."""
    in_a, in_b = _gaps(a.rows, b.rows), _gaps(b.rows, a.rows)
    if in_a.min() <= min(FLOAT32_FLOOR, in_b.min()):
        return _best_match(in_a, a.rows, b.rows), 0
    if in_b.min() <= FLOAT32_FLOOR:
        return 0, _best_match(in_b, b.rows, a.rows)
    if ahead := b.first_step - a.first_step:
        start = int(np.searchsorted((a if ahead > 0 else b).rows["step"], abs(ahead)))
        return (start, 0) if ahead > 0 else (0, start)
    if min(in_a.min(), in_b.min()) >= in_a[0] / 2:
        return 0, 0
    return (int(in_a.argmin()), 0) if in_a.min() <= in_b.min() else (0, int(in_b.argmin()))


def _gaps(rows: Rows, other: Rows) -> Rows:
    """How far the other's first weights are from those on entry to each update, and to one after the last."""
    first = other[0]
    is_like = rows["parameter_shapes"] == first["parameter_shapes"]
    size = norm(other["weights_before"][:1])[0]
    if not size > 0:  # a loop with no weights, or weights of zero, begins at its beginning
        return np.where(np.arange(len(rows) + 1) == 0, 0.0, np.inf)
    gaps = np.where(is_like, apart(rows["weights_before"], first["weights_before"]), np.inf)
    last = rows[np.flatnonzero(is_like & (rows["step"] == rows["step"][-1]))]
    beyond = apart(last["weights_after"], first["weights_before"]).min(initial=np.inf)
    return np.nan_to_num(np.append(gaps, beyond) / size, nan=np.inf, posinf=np.inf)  # type: ignore[no-any-return]


def _best_match(gaps: Rows, rows: Rows, other: Rows) -> int:
    """A learning rate of about 0 leaves several updates with like weights: the optimizer's state decides."""
    near = np.flatnonzero(gaps[:-1] <= FLOAT32_FLOOR)
    if not len(near):
        return len(rows)
    found, first = rows[near], other[0]
    moments = np.nan_to_num(apart(found["first_moment"], first["first_moment"]))
    has_other_state = moments > norm(other["first_moment"][:1])[0] / 100
    has_other_batch = (found["batch_digests"] != first["batch_digests"]).any(axis=1)
    best = np.lexsort((has_other_batch, has_other_state, gaps[near]))[0]
    is_as_good_at_start = near[0] == 0 and not has_other_state[0] and not has_other_batch[0]
    if is_as_good_at_start:
        return 0
    return len(rows) if gaps[-1] < gaps[near[best]] else int(near[best])
