"""Telling the draws of an eager backward pass apart: forward's draws run again, or noise of its own."""

import math
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from rngparity.compat.patches import setting
from rngparity.core.draws import Line
from rngparity.core.shelf import Shelved
from rngparity.core.tensor_kinds import is_dense
from rngparity.generators import state_of
from rngparity.tracing.calls import Listener, current_place, is_programs_own, listening
from rngparity.tracing.flow import in_backward
from rngparity.tracing.kernels import Interceptor, KernelCall, every_op, state_bytes, state_from, tensors_in


@dataclass(frozen=True, eq=False)
class SeenDraw:
    """A call that moved a generator.

    Attributes:
        torchs_site: What made it, if that is torch's own module or function and so has no line of its own.
        kind: The op and the shapes of its arguments. Draws of one kind make the same numbers from one state.
        state: Its generator's state: before the draw, or after one of NumPy's.
        operand: The tensor that it was made for, as far as that shows.
        is_unrecorded: Autograd was off, as in a custom function, whose backward must then know the numbers.
        stream: Its numbers, if they are torch's and leave the kernel.
    """

    line: Line
    torchs_site: object
    kind: tuple[Any, ...]
    state: bytes
    operand: Shelved | None = None
    is_unrecorded: bool = False
    stream: Shelved | None = None

    @property
    def size(self) -> int:
        return math.prod(self.kind[1]) if self.stream is None else self.stream.shape.numel()

    def has_site_of(self, other: "SeenDraw") -> bool:
        return self.line == other.line or (
            self.torchs_site is not None and self.torchs_site == other.torchs_site
        )

    def has_operand_of(self, other: "SeenDraw") -> bool:
        if self.operand is None or other.operand is None:
            return False
        a, b = self.operand.load(), other.operand.load()
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return False
        return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _where() -> tuple[Line, object]:
    """A draw's `line` and `torchs_site`. A recomputation lacks the line that called its checkpoint."""
    place = current_place()
    files = [line.file for line in takewhile(lambda line: not is_programs_own(line.file), place.stack)]
    if place.modules and torch.nn.modules.module.__file__ in files:
        return place.line, place.modules[0]
    if checkpoint.__file__ in files:
        return place.line, place.stack[: files.index(checkpoint.__file__)]
    return place.line, None


def _kind(call: KernelCall) -> tuple[Any, ...]:
    tensors = tensors_in(call.args)
    shape = tensors[0].shape if tensors and is_dense(tensors[0]) else call.arguments.get("size", ())
    return call.name.removesuffix("_like"), tuple(shape), call.device.type


class Imitation(Enum):
    """What a draw of backward is given, to see whether it stands for an equally large draw of forward."""

    ALIKE = auto()
    OPPOSITE = auto()
    """Low numbers for high ones: one mask is `rand < keep`, and another `rand > p`."""
    HIGHEST = auto()
    LOWEST = auto()
    """These two imitate nothing. They switch off noise that is a mask."""


def _imitating(original: Tensor, own: Tensor, call: KernelCall, imitation: Imitation) -> Tensor:
    """Numbers that `call` could have drawn in the place of `own`, in the image of the original's."""
    is_mask, model = call.kernel.family == "mask", original.to(own.device, torch.float64).reshape(own.shape)
    low, high = (0.0, 1.0) if is_mask else (float(own.min()), float(own.max()))
    if imitation in (Imitation.HIGHEST, Imitation.LOWEST):
        return torch.full_like(model, high if imitation is Imitation.HIGHEST else low)
    is_alike = imitation is Imitation.ALIKE
    if ((model == 0) | (model == 1)).all():
        return torch.where((model == 1) == is_alike, high, low)
    model = model if is_alike else 1 - model
    return (model < call.keep_probability) if is_mask else model


class RerunWatcher(Interceptor):
    """Sorts the draws of backward, when it is entered for both passes of one eager call.

    A draw of backward that starts from the state of the draw that it repeats is a faithful recomputation.
    Any other is a rerun if it has the site and the kind of one of forward's, and either autograd is
    recording, as in every checkpoint, or it is made for the same tensor. A shared line alone is not enough:
    one helper may round both activations and gradients at random.

    Args:
        mends: Give each rerun the numbers of the draw that it repeats.
        imitation: Take every other draw of backward for a rerun too, if forward has one of its size,
            whatever the op and the line, and give it such numbers.

    Attributes:
        repeated: The draws of forward that were rerun from another state.
        repeated_in_python: The same for Python's and NumPy's, which are not mended.
        noise: The other draws of backward.
    """

    def __init__(self, *, mends: bool = False, imitation: Imitation | None = None) -> None:
        super().__init__(lambda event: None, every_op)
        self.forward: list[SeenDraw] = []
        self.repeated: list[SeenDraw] = []
        self.repeated_in_python: list[SeenDraw] = []
        self.noise: list[SeenDraw] = []
        self._mends, self._imitation = mends, imitation
        self._blank: tuple[Tensor, Tensor] | None = None  # the last `empty_like`, and its argument

    @contextmanager
    def watching(self) -> Iterator[None]:
        def ignore(_: object) -> None:
            pass

        try:
            with listening(Listener(ignore, ignore, ignore, self._on_python_draw)), self:
                yield
        finally:
            self._blank = None

    @property
    def lookalikes(self) -> list[tuple[SeenDraw, SeenDraw]]:
        """Each noise with each draw of forward that it could stand for."""
        return [(noise, drawn) for noise in self.noise for drawn in self._as_large_as(noise)]

    def other(self, call: KernelCall) -> Any:
        result = call.run()
        if call.name == "empty_like":  # dropout fills such a tensor, and never shows its input to the draw
            self._blank = result, call.args[0]
        return result

    def run_drawing(self, call: KernelCall) -> Any:
        generator = call.generator
        before = state_bytes(generator)
        seen = SeenDraw(*_where(), _kind(call), before, self._operand(call), not torch.is_grad_enabled())
        is_faithful = in_backward() and self._is_faithful(seen)
        original = self._original(seen) if in_backward() and not is_faithful else None
        if original is not None and self._mends:
            self.repeated.append(original)
            return _run_from(original.state, call)
        result = call.run()
        if state_bytes(generator) == before:
            return result
        stream = None if call.kernel.is_fused else call.stream(result)
        if stream is not None:
            seen = replace(seen, stream=Shelved(stream.detach().clone()))
        if not in_backward():
            self.forward.append(seen)
        elif original is not None:
            self.repeated.append(original)
        elif not is_faithful and not self._imitates(seen, call, result):
            self.noise.append(seen)
        return result

    def _imitates(self, seen: SeenDraw, call: KernelCall, result: Any) -> bool:
        # Backward meets the last draw first. One of the same op is the likelier original.
        candidates = sorted(self._as_large_as(seen)[::-1], key=lambda draw: draw.kind != seen.kind)
        original = min(candidates, key=self.repeated.count, default=None)
        if self._imitation is None or original is None or original.stream is None or seen.stream is None:
            return False
        operand = next(iter(tensors_in(call.args)), None)
        numbers = _imitating(original.stream.load(), seen.stream.load(), call, self._imitation)
        call.overwrite(result, numbers, operand)
        self.repeated.append(original)
        return True

    def _as_large_as(self, seen: SeenDraw) -> list[SeenDraw]:
        return [draw for draw in self.forward if draw.size == seen.size and draw.is_unrecorded]

    def _on_python_draw(self, op: str, generator: object, shape: tuple[int, ...]) -> None:
        seen = SeenDraw(
            *_where(),
            (op, shape),
            pickle.dumps(state_of(generator)),
            None,
            not torch.is_grad_enabled(),
        )
        if not in_backward():
            self.forward.append(seen)
        elif self._is_faithful(seen):
            return
        elif (original := self._original(seen)) is not None:
            self.repeated_in_python.append(original)
        else:
            self.noise.append(seen)

    def _operand(self, call: KernelCall) -> Shelved | None:
        operand = next(iter(tensors_in(call.args)), None)
        if call.written:
            operand = self._blank[1] if self._blank and self._blank[0] is operand else None
        return Shelved(operand.detach().clone()) if operand is not None and is_dense(operand) else None

    def _is_faithful(self, seen: SeenDraw) -> bool:
        alike = [draw for draw in self.forward if draw.kind == seen.kind]
        # A checkpoint may restore the state of another block.
        twins = [draw for draw in alike if draw.has_site_of(seen) and draw.has_operand_of(seen)]
        return any(draw.state == seen.state for draw in twins or alike)

    def _original(self, seen: SeenDraw) -> SeenDraw | None:
        alike = [draw for draw in self.forward if draw.kind == seen.kind]
        same_site = [draw for draw in alike if draw.has_site_of(seen)]
        candidates = [draw for draw in same_site if draw.has_operand_of(seen)]
        if not candidates and torch.is_grad_enabled():
            candidates = same_site
        return min(candidates, key=self.repeated.count, default=None)


def _run_from(state: bytes, call: KernelCall) -> Any:
    generator = call.generator
    with setting(generator.get_state, generator.set_state, state_from(state)):
        return call.run()
