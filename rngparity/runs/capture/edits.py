"""Noticing that the script enlarges its gradients between the backward pass and the update.

This compares a run with itself, so it is exact however far two runs have drifted. Only an edit that makes
some element larger counts: clipping makes none larger, and rounding can decide whether a run clips.
"""

import math
from array import array
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from rngparity.runs.capture.optimizers import parameters_of
from rngparity.runs.capture.sketchers import Sketchers, TensorGroup, Value
from rngparity.runs.format.files import RecordWriter

_SAMPLE = 127  # a sketch of no more elements than its width holds the elements themselves
_MOST_TENSORS = 31


class _GradientSample(NamedTuple):
    """The first elements of some gradients.

    Attributes:
        lengths: Those of all the gradients.
        factors: What a `GradScaler` has multiplied them by since, which is no edit and would hide one.
    """

    values: Value
    lengths: list[int]
    factors: tuple[Tensor, ...] = ()


def _sample_of(gradients: TensorGroup) -> _GradientSample | None:
    if not gradients.tensors:
        return None
    part = slice(None, None, math.ceil(len(gradients.tensors) / _MOST_TENSORS))
    found = gradients.sketches(_SAMPLE, part, _SAMPLE // len(gradients.lengths[part]))
    return _GradientSample(found[0][0], gradients.lengths) if found else None


def _enlargement(before: bytes, after: bytes, *factors: bytes) -> float:
    """The edit's relative size, or 0 if it made no element larger."""
    for (factor,) in (array("f", each) for each in factors):
        before = array("f", [value * factor for value in array("f", before)]).tobytes()
    if before == after:
        return 0.0
    old, new = memoryview(before).cast("f"), memoryview(after).cast("f")
    if not any(abs(now) > abs(then) for then, now in zip(old, new, strict=True)):
        return 0.0
    size = math.dist(old, new) / max(math.hypot(*old), math.hypot(*new))
    return size if math.isfinite(size) else 0.0


class EditWatcher:
    """Writes an `edit` event whenever what it sees changes. It stops at the first enlargement."""

    def __init__(self, sketchers: Sketchers, writer: RecordWriter) -> None:
        self._sketchers, self._writer = sketchers, writer
        self._samples: WeakKeyDictionary[Optimizer, _GradientSample | None] = WeakKeyDictionary()
        self._last: float | None = None
        self._has_stopped = False

    def sample_after_backward(self) -> None:
        for optimizer in list(self._samples):
            gradients = [grad for each in parameters_of(optimizer) if (grad := each.grad) is not None]
            self._samples[optimizer] = _sample_of(TensorGroup(self._sketchers, gradients))

    def note_unscaling(self, optimizer: Optimizer, factor: Tensor) -> None:
        if sample := self._samples.get(optimizer):
            self._samples[optimizer] = sample._replace(factors=(*sample.factors, factor.float()))

    def samples_to_compare(self, optimizer: Optimizer, gradients: TensorGroup) -> list[Value]:
        """From the last backward pass's end and from now, then any factors. None at a first update."""
        if self._has_stopped:
            return []
        before, self._samples[optimizer] = self._samples.get(optimizer), None
        now = before and _sample_of(gradients)
        if not (before and now and before.lengths == now.lengths):
            return []
        return [before.values, now.values, *before.factors]

    def note_update(self, samples: list[bytes]) -> None:
        """Call this before the update's row is written."""
        size = _enlargement(*samples) if samples else None
        if size != self._last:
            self._last = size
            self._writer.write_event("edit", update=self._writer.rows, size=size)
        if size:
            self._has_stopped = True
            self._samples.clear()
