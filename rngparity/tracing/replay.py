"""Running a program eagerly with chosen streams in the place of its draws."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rngparity.core.draws import Draw, ObservedDraw, Site
from rngparity.tracing import fused_attention
from rngparity.tracing.calls import CallTracker
from rngparity.tracing.catalogue import CALLS, Given, canonical
from rngparity.tracing.flow import in_backward
from rngparity.tracing.kernels import Interceptor, KernelCall, KernelDraw, tensors_in
from rngparity.tracing.recording import RecordedKernel, Recording

StreamSource = Callable[[KernelDraw, Given], Tensor | None]
"""Gives a draw's stream, from the kernel's own draw and the arguments of the torch call around it."""
OnReplayedDraw = Callable[[Draw, KernelDraw, Given, Tensor], None]
"""Hears of a draw, with the stream that it ends up with."""


class _Substituting(Interceptor):
    """Fused attention's backward kernel would make its own mask again. This gives it the one in `masks`."""

    def __init__(
        self,
        on_draw: Callable[[KernelDraw], None],
        enters: Callable[[Any], bool],
        masks: Mapping[fused_attention.Position, Tensor],
    ) -> None:
        super().__init__(on_draw, enters)
        self._masks = masks

    def other(self, call: KernelCall) -> Any:
        result = call.run()
        if self._masks and fused_attention.is_fused_attention(call.op) and call.arguments["dropout_p"]:
            mask = self._masks.get(fused_attention.position_of(call.op, call.arguments))
            if mask is not None:
                fused_attention.recompute(call.op, call.arguments, result, mask)
        return result


class Replay:
    """Substitutes streams by logical index, and keeps what each draw ended up with.

    Every kernel still runs, so the generators move as they would have. That also tells which draw a
    checkpoint recomputes in backward: it starts from the same generator state.

    Attributes:
        streams: By draw, on the CPU. NaN marks an element that the source could not tell; `fill`
            stood in for it.
        diverged: The run did not make the recording's draws, so the indices mean nothing.
        recomputed: The draws that backward made again.
    """

    def __init__(
        self,
        recording: Recording,
        sources: Mapping[int, StreamSource],
        fill: float = 1.0,
        on_stream: OnReplayedDraw | None = None,
    ) -> None:
        self.streams: dict[int, Tensor] = {}
        self.diverged = False
        self.recomputed: list[int] = []
        self._sources, self._fill, self._on_stream = sources, fill, on_stream
        self._expected = iter(recording.kernels.values())
        self._enters = recording.hosts.__contains__
        self._calls = CallTracker()
        self._by_state: dict[tuple[bytes, tuple[int, ...]], int] = {}
        self._fused_masks: dict[fused_attention.Position, Tensor] = {}

    @contextmanager
    def forward(self) -> Iterator[None]:
        with self._calls, _Substituting(self._on_draw, self._enters, self._fused_masks):
            yield
        self.diverged |= next(self._expected, None) is not None

    def backward(self) -> Interceptor:
        return _Substituting(self._on_recomputation, self._enters, self._fused_masks)

    def _on_draw(self, event: KernelDraw) -> None:
        if in_backward() and (event.before, event.shape) in self._by_state:
            self._on_recomputation(event)
            return
        expected = next(self._expected, None)
        if expected is None or expected.draw.shape != event.shape:
            self.diverged = True
            return
        index, own = expected.draw.index, event.call.stream(event.result)
        self._by_state[event.before, event.shape] = index
        if own is None:
            return
        source, call = self._sources.get(index), self._calls.current
        given = _as_kernels_see_them(call.given) if call else Given((), {})
        stream = source(event, given) if source else None
        self.streams[index] = (own if stream is None else stream).detach().to("cpu", copy=True)
        if self._on_stream is not None:
            self._on_stream(expected.draw, event, given, self.streams[index])
        if stream is not None:
            self._write(event, index)

    def _on_recomputation(self, event: KernelDraw) -> None:
        index = self._by_state.get((event.before, event.shape))
        if index is not None:
            self.recomputed.append(index)
            if index in self._sources and index in self.streams:
                self._write(event, index)

    def _write(self, event: KernelDraw, index: int) -> None:
        stream, call = self.streams[index], event.call
        if call.kernel.family in ("mask", "attention", "slopes") and stream.is_floating_point():
            stream = torch.nan_to_num(stream, self._fill, math.inf, -math.inf)
        call.overwrite(event.result, stream.to(call.device), event.operand)
        if call.kernel.family == "attention":
            self._fused_masks[fused_attention.position_of(call.op, call.arguments, event.result)] = stream


def _as_kernels_see_them(given: Given) -> Given:
    """Without the wrappers of `torch.func`. Under `vmap` they do not line up with the kernel's: none."""
    functorch = torch._C._functorch

    def unwrapped(tensor: Tensor) -> Tensor:
        while functorch.is_gradtrackingtensor(tensor):
            tensor = functorch.get_unwrapped(tensor)
        return tensor

    arguments = tree_map_only(Tensor, unwrapped, (given.args, given.kwargs))
    is_batched = any(map(functorch.is_functorch_wrapped_tensor, tensors_in(arguments)))
    return Given((), {}) if is_batched else Given(*arguments)


def align(recording: Recording, observed_draws: Sequence[ObservedDraw]) -> dict[int, ObservedDraw]:
    """The observed draws, by their index in the recording. Front ends keep program order."""
    waiting = list(recording.kernels.values())
    found: dict[int, ObservedDraw] = {}
    for site, value in observed_draws:
        position = next((i for i, kernel in enumerate(waiting) if _matches(kernel, site, value)), None)
        if position is None:
            continue
        first, *waiting = waiting[position:]
        found[first.draw.index] = (site, value)
        while not site.loose and waiting and waiting[0].call_number == first.call_number:
            found[waiting.pop(0).draw.index] = (site, None)  # the further layers of an RNN
    return found


def _matches(recorded: RecordedKernel, site: Site, value: Tensor | None) -> bool:
    if site.loose:
        return recorded.kernel.name == site.op and (value is None or value.shape == recorded.draw.shape)
    return canonical(recorded.draw.op) == canonical(site.op)


def source_from(observed_draw: ObservedDraw) -> StreamSource | None:
    """A replay source that reads a draw's stream off an exposed value, if that can be done."""
    site, value = observed_draw
    call = CALLS["rand" if site.loose else canonical(site.op)]  # a loose value is the stream itself
    reveal = call.reveal_decomposed if site.decomposed else call.reveal
    if value is None or reveal is None:
        return None

    def source(event: KernelDraw, given: Given) -> Tensor | None:
        if event.call.kernel.family == "slopes":  # an in-place rrelu has overwritten its argument by now
            given = Given((event.operand, *given.args[1:]), given.kwargs)
        operand = given(0, "input", "self")
        applied = event.call.kernel.family in ("mask", "slopes") and not site.decomposed and not site.loose
        if applied and (operand is None or (isinstance(operand, Tensor) and operand.shape != value.shape)):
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
