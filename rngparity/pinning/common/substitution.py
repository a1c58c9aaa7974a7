"""Running torch calls with pinned draws in the place of their random kernels.

Composites such as attention, autograd, autocast and `vmap` all lie above the kernels, so they work as in
eager. The same modes run on real tensors and while a compiler traces.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rngparity.pinning.common import eager_stream, recipes
from rngparity.pinning.common.layouts import laid_out, layout_of
from rngparity.pinning.common.refusals import Unpinnable
from rngparity.tracing.kernels import DrawMode, KernelCall


def dropout_scale(p: float, dtype: torch.dtype, device: torch.device) -> float:
    """What eager's dropout multiplies the kept elements by, to the last bit."""
    if p == 1:
        return 0.0
    if dtype == torch.float64 or not dtype.is_floating_point:
        return 1 / (1 - p)
    scale = float(np.float32(1) / np.float32(1 - p))
    return recipes.nearest(scale, dtype) if device.type == "cpu" else scale


def _dropped(call: KernelCall, mask: Tensor) -> tuple[Tensor, Tensor]:
    x = call.args[0]
    return x * mask * dropout_scale(float(call.args[1]), x.dtype, x.device), mask


class EagerDraws(DrawMode):
    """Threads the state of one device's generator through the draws."""

    def __init__(self, state: Tensor, device: torch.device) -> None:
        super().__init__()
        self.state, self._device = state, device

    def draw(self, call: KernelCall) -> Any:
        if call.device.type != self._device.type:
            raise Unpinnable(f"it draws on {call.device} for a result on {self._device}")
        kwargs = {name: None if name == "generator" else value for name, value in call.kwargs.items()}
        args = [None if isinstance(value, torch.Generator) else value for value in call.args]
        result, self.state = eager_stream.draw(KernelCall(call.op, args, kwargs), self.state)
        return _dropped(call, result) if call.name == "native_dropout" else result


class PhiloxDraws(DrawMode):
    """Makes the draws from the Philox stream. `next_draw` gives a state, and a number counted from it."""

    def __init__(self, next_draw: Callable[[], tuple[Tensor, int]]) -> None:
        super().__init__()
        self._next_draw = next_draw

    def stream(self, call: KernelCall) -> Tensor:
        if call.kernel.family == "hidden":
            raise Unpinnable(f"{call.name} draws inside its own kernel; streams='eager' can pin it")
        source = recipes.PhiloxSource(*self._next_draw(), *recipes.form_of(call), call.device)
        stream: Tensor = recipes.stream_of(call.name, call.arguments, source)
        return stream

    def draw(self, call: KernelCall) -> Any:
        stream, a = self.stream(call), call.arguments
        if call.name == "native_dropout":
            return _dropped(call, stream)
        in_place = call.op._schema.name.endswith("_")
        if call.name == "rrelu_with_noise":
            a["noise"].copy_(stream)
            stream = a["self"] * stream
        if "out" in a:
            return a["out"].resize_(stream.shape).copy_(stream)
        if in_place:
            return a["self"].copy_(stream)
        if call.name.endswith("_like"):
            like = torch.empty_like(a["self"], memory_format=a["memory_format"])
            return laid_out(stream, layout_of(like))
        return stream
