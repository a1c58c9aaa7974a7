"""Telling the draws of an eager backward pass apart: forward's draws run again, or noise of its own."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rngparity.compat.patches import setting
from rngparity.core.draws import Line
from rngparity.generators import state_of
from rngparity.tracing.calls import Listener, current_place, listening
from rngparity.tracing.flow import in_backward, is_dense
from rngparity.tracing.kernels import Interceptor, KernelCall, every_op, state_bytes, tensors_in


@dataclass(frozen=True, eq=False)
class SeenDraw:
    """A call that moved a generator.

    Attributes:
        kind: The op and the shapes of its arguments. Draws of one kind make the same numbers from one state.
        state: Its generator's state: before the draw, or after one of NumPy's.
        operand: The tensor that it was made for, as far as that shows.
    """

    line: Line
    kind: tuple[Any, ...]
    state: bytes
    operand: Tensor | None = None

    def has_operand_of(self, other: "SeenDraw") -> bool:
        a, b = self.operand, other.operand
        if a is None or b is None or (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return False
        return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _kind(call: KernelCall) -> tuple[Any, ...]:
    tensors = tensors_in(call.args)
    shape = tensors[0].shape if tensors and is_dense(tensors[0]) else call.arguments.get("size", ())
    return call.name.removesuffix("_like"), tuple(shape), call.device.type


class RerunWatcher(Interceptor):
    """Sorts the draws of backward, when it is entered for both passes of one eager call.

    A draw of backward that starts from the state of the draw that it repeats is a faithful recomputation.
    Any other is a rerun if it has the line and the kind of one of forward's, and either autograd is
    recording, as in every checkpoint, or it is made for the same tensor. A shared line alone is not enough:
    one helper may round both activations and gradients at random.

    Args:
        mends: Give each rerun the numbers of the draw that it repeats.
        lookalikes: Take every draw of the same kind for a rerun, whatever its line.

    Attributes:
        repeated: The draws of forward that were rerun from another state.
        repeated_in_python: The same for Python's and NumPy's, which are not mended.
        noise: The other draws of backward.
    """

    def __init__(self, *, mends: bool = False, lookalikes: bool = False) -> None:
        super().__init__(lambda event: None, every_op)
        self.forward: list[SeenDraw] = []
        self.repeated: list[SeenDraw] = []
        self.repeated_in_python: list[SeenDraw] = []
        self.noise: list[SeenDraw] = []
        self._mends, self._lookalikes = mends, lookalikes
        self._blank: tuple[Tensor, Tensor] | None = None  # the last `empty_like`, and its argument

    @contextmanager
    def watching(self) -> Iterator[None]:
        def ignore(_: object) -> None:
            pass

        with listening(Listener(ignore, ignore, ignore, self._on_python_draw)), self:
            yield

    @property
    def has_lookalikes(self) -> bool:
        """Whether some noise could stand for a draw of forward."""
        return not {draw.kind for draw in self.noise}.isdisjoint(draw.kind for draw in self.forward)

    def other(self, call: KernelCall) -> Any:
        result = call.run()
        if call.name == "empty_like":  # dropout fills such a tensor, and never shows its input to the draw
            self._blank = result, call.args[0]
        return result

    def run_drawing(self, call: KernelCall) -> Any:
        generator = call.generator
        before = state_bytes(generator)
        seen = SeenDraw(current_place().line, _kind(call), before, self._operand(call))
        is_faithful = in_backward() and self._is_faithful(seen)
        original = self._original(seen) if in_backward() and not is_faithful else None
        if original is not None and self._mends:
            self.repeated.append(original)
            return _run_from(original.state, call)
        result = call.run()
        if state_bytes(generator) != before:
            if not in_backward():
                self.forward.append(seen)
            elif original is not None:
                self.repeated.append(original)
            elif not is_faithful:
                self.noise.append(seen)
        return result

    def _on_python_draw(self, op: str, generator: object, shape: tuple[int, ...]) -> None:
        seen = SeenDraw(current_place().line, (op, shape), pickle.dumps(state_of(generator)))
        if not in_backward():
            self.forward.append(seen)
        elif self._is_faithful(seen):
            return
        elif (original := self._original(seen)) is not None:
            self.repeated_in_python.append(original)
        else:
            self.noise.append(seen)

    def _operand(self, call: KernelCall) -> Tensor | None:
        operand = next(iter(tensors_in(call.args)), None)
        if call.written:
            operand = self._blank[1] if self._blank and self._blank[0] is operand else None
        return operand.detach().clone() if operand is not None and is_dense(operand) else None

    def _is_faithful(self, seen: SeenDraw) -> bool:
        alike = [draw for draw in self.forward if draw.kind == seen.kind]
        # A checkpoint may restore the state of another block.
        twins = [draw for draw in alike if draw.line == seen.line and draw.has_operand_of(seen)]
        return any(draw.state == seen.state for draw in twins or alike)

    def _original(self, seen: SeenDraw) -> SeenDraw | None:
        alike = [draw for draw in self.forward if draw.kind == seen.kind]
        same_line = [draw for draw in alike if draw.line == seen.line]
        candidates = [draw for draw in same_line if draw.has_operand_of(seen)]
        if not candidates and torch.is_grad_enabled():
            candidates = same_line
        if not candidates and self._lookalikes:
            candidates = alike[::-1]  # backward meets the last one first
        return min(candidates, key=self.repeated.count, default=None)


def _run_from(state: bytes, call: KernelCall) -> Any:
    generator = call.generator
    earlier = torch.frombuffer(bytearray(state), dtype=torch.uint8)
    with setting(generator.get_state, generator.set_state, earlier):
        return call.run()
