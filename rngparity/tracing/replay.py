"""Running a program eagerly with chosen streams in the place of its draws."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from rngparity.tracing.calls import CallTracker
from rngparity.tracing.catalogue import Given
from rngparity.tracing.flow import in_backward
from rngparity.tracing.kernels import Interceptor, KernelDraw
from rngparity.tracing.recording import Recording

Source = Callable[[KernelDraw, Given], Tensor | None]
"""Gives a draw's stream, from the kernel's own draw and the arguments of the torch call around it."""


class Replay:
    """Substitutes streams by logical index, and keeps what each draw ended up with.

    Every kernel still runs, so the generators move as they would have. That also tells which draw a
    checkpoint recomputes in backward: it starts from the same generator state.

    Attributes:
        streams: By draw, on the CPU. NaN marks an element that the source could not tell; `fill`
            stood in for it.
        strayed: The run did not make the recording's draws, so the indices mean nothing.
        recomputed: The draws that backward made again.
    """

    def __init__(self, recording: Recording, sources: Mapping[int, Source], fill: float = 1.0) -> None:
        self.streams: dict[int, Tensor] = {}
        self.strayed = False
        self.recomputed: list[int] = []
        self._sources, self._fill = sources, fill
        self._expected = iter(recording.kernels.values())
        self._calls = CallTracker()
        self._by_state: dict[tuple[bytes, tuple[int, ...]], int] = {}

    @contextmanager
    def forward(self) -> Iterator[None]:
        with self._calls, Interceptor(self._on_draw):
            yield
        self.strayed |= next(self._expected, None) is not None

    def backward(self) -> Interceptor:
        return Interceptor(self._on_recomputation)

    def _on_draw(self, event: KernelDraw) -> None:
        if in_backward() and (event.before, event.shape) in self._by_state:
            self._on_recomputation(event)
            return
        expected = next(self._expected, None)
        if expected is None or expected.draw.shape != event.shape:
            self.strayed = True
            return
        index, own = expected.draw.index, event.call.stream(event.result)
        self._by_state[event.before, event.shape] = index
        if own is None:
            return
        source, call = self._sources.get(index), self._calls.current
        stream = source(event, call.given if call else Given((), {})) if source else None
        self.streams[index] = (own if stream is None else stream).detach().to("cpu", copy=True)
        if stream is not None:
            self._write(event, index)

    def _on_recomputation(self, event: KernelDraw) -> None:
        index = self._by_state.get((event.before, event.shape))
        if index is not None:
            self.recomputed.append(index)
            if index in self._sources and index in self.streams:
                self._write(event, index)

    def _write(self, event: KernelDraw, index: int) -> None:
        stream = self.streams[index]
        if event.call.kernel.family in ("mask", "slopes") and stream.is_floating_point():
            stream = torch.nan_to_num(stream, self._fill, math.inf, -math.inf)
        event.call.overwrite(event.result, stream, event.operand)
