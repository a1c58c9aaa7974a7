"""Running torch calls with pinned draws in the place of their random kernels.

Composites such as attention, autograd, autocast and `vmap` all lie above the kernels, so they work as in
eager. The same modes run on real tensors and while a compiler traces. Uses private torch names.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode

from rngparity.pinning.common import eager_stream, recipes
from rngparity.pinning.common.layouts import laid_out, layout_of
from rngparity.pinning.common.refusals import Unpinnable
from rngparity.tracing.catalogue import NEVER_DRAW
from rngparity.tracing.kernels import KernelCall, default_generator, same_generator


def is_seeded(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def _draws(call: KernelCall) -> bool:
    """Whether a kernel that is tagged as seeded takes from a default generator with these arguments."""
    a = call.arguments
    if call.name in NEVER_DRAW or call.device.type == "meta":
        return False
    if call.op.namespace == "aten":
        if any(a.get(name) is False for name in ("train", "training")):
            return False
        if any(a.get(name) == 0 for name in ("dropout", "dropout_p")):
            return False
        if call.name == "native_dropout" and a["input"].numel() == 0:
            return False
    return a.get("generator") is None or same_generator(a["generator"], default_generator(call.device))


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


class Substitution(TorchDispatchMode):
    """Hands each kernel that draws from a default generator to `draw`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else torch.compile would run the function eagerly

    def draw(self, call: KernelCall) -> Any:
        raise NotImplementedError

    def other(self, call: KernelCall) -> Any:
        if isinstance(call.op, HigherOrderOperator):
            raise Unpinnable(f"it lies inside {call.op.name()}")
        return call.run()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = KernelCall(op, args, kwargs or {})
        if not is_seeded(op):
            return self.other(call)
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # inference mode shows composites whole
                return op.decompose(*args, **call.kwargs)
        return self.draw(call) if _draws(call) else call.run()


class DrawCollector(Substitution):
    """Notes the draws, and leaves them as they are."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[KernelCall] = []

    def draw(self, call: KernelCall) -> Any:
        self.calls.append(call)
        return call.run()


class EagerDraws(Substitution):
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


class PhiloxDraws(Substitution):
    """`next_draw` gives a state as `rngparity::philox` takes it, and the draw's number from there."""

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
