"""Matching what ran under a compiler with the draws of the eager run."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rngparity.tracing.catalogue import CALLS, Given, canonical
from rngparity.tracing.draw import Sighting, Site
from rngparity.tracing.kernels import KernelDraw
from rngparity.tracing.recording import RecordedKernel, Recording
from rngparity.tracing.replay import Source


def align(recording: Recording, sightings: Sequence[Sighting]) -> dict[int, Sighting]:
    """For each draw that was seen, its sighting. Front ends keep program order, so one pass does it."""
    waiting = list(recording.kernels.values())
    found: dict[int, Sighting] = {}
    for site, value in sightings:
        position = next((i for i, kernel in enumerate(waiting) if _matches(kernel, site, value)), None)
        if position is None:
            continue
        first, *waiting = waiting[position:]
        found[first.draw.index] = (site, value)
        while not site.loose and waiting and waiting[0].call.number == first.call.number:
            found[waiting.pop(0).draw.index] = (site, None)  # the further layers of an RNN
    return found


def _matches(recorded: RecordedKernel, site: Site, value: Tensor | None) -> bool:
    if site.loose:
        return recorded.kernel.name == site.op and (value is None or value.shape == recorded.draw.shape)
    return canonical(recorded.draw.op) == canonical(site.op)


def source_from(sighting: Sighting) -> Source | None:
    """A replay source that reads a draw's stream off an exposed value, if that can be done."""
    site, value = sighting
    call = CALLS["rand" if site.loose else canonical(site.op)]  # a loose value is the stream itself
    reveal = call.reveal_opened if site.opened else call.reveal
    if value is None or reveal is None:
        return None

    def source(event: KernelDraw, given: Given) -> Tensor | None:
        if event.call.kernel.family == "slopes":  # an in-place rrelu has overwritten its argument by now
            given = Given((event.operand, *given.args[1:]), given.kwargs)
        operand = given(0, "input", "self")
        applied = event.call.kernel.family in ("mask", "slopes") and not site.opened and not site.loose
        if applied and isinstance(operand, Tensor) and operand.shape != value.shape:
            return None
        return _fitted(reveal(value.to(event.call.device), given), event.shape)

    return source


def _fitted(stream: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    size = math.prod(shape)
    if stream.numel() == size:
        return stream.reshape(shape)
    if not size or stream.numel() % size or not stream.is_floating_point():
        return None
    # Channel dropout: one number for all the trailing elements, any of which may tell it.
    told = torch.nan_to_num(stream.reshape(size, -1), nan=-1.0).amax(1)
    return told.masked_fill(told < 0, math.nan).reshape(shape)
