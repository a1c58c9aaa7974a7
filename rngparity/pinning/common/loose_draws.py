"""Under "philox", the draws that no compiler holds: all of eager's, and those between Dynamo's graphs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch as modes
from torch.utils import checkpoint

from rngparity.compat.patches import patched, replaced
from rngparity.pinning.common import keys
from rngparity.pinning.common.refusals import Unpinnable, refusal, without_draws
from rngparity.pinning.common.sites import PhiloxDraws, unfused_attention
from rngparity.tracing.calls import current_place
from rngparity.tracing.catalogue import ATTENTIONS, draws_with, name_of
from rngparity.tracing.kernels import KernelCall, announce_stream, is_custom

_NON_REENTRANT = "_checkpoint_without_reentrant_generator_impl"
if not hasattr(checkpoint, _NON_REENTRANT):
    _NON_REENTRANT = "_checkpoint_without_reentrant_generator"


class _ModeLocal(threading.local):
    mode: "_LooseDraws | None" = None


_local = _ModeLocal()


class _LooseDraws(PhiloxDraws):
    def __init__(self, count: keys.Count) -> None:
        super().__init__(self._take)
        self.count, self.paused = count, False

    # The usual way in also saves and restores flags of the whole process, which threads would mix up.
    def __enter__(self) -> "_LooseDraws":
        modes._push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        modes._pop_mode()

    def _take(self, device: torch.device) -> tuple[Tensor, int]:
        return keys.state_for(1, [device]), 0

    def stream(self, call: KernelCall) -> Tensor:
        try:
            stream = super().stream(call)
        except Unpinnable as reason:
            raise refusal(call.name, current_place().line, reason) from None
        announce_stream(call, stream)
        return stream

    def draw(self, call: KernelCall) -> Any:
        return call.run() if self.paused else super().draw(call)

    def other(self, call: KernelCall) -> Any:
        if self.paused or not is_custom(call.op):
            return call.run()
        return without_draws(call.run, [call.generator], name_of(call.op), lambda: current_place().line)


class _UnfusedAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        has_dropout = name in ATTENTIONS and draws_with(name, args, kwargs)
        with unfused_attention(name) if has_dropout else nullcontext():
            return func(*args, **kwargs)


@contextmanager
def philox_call(*, eager: bool, start: keys.Position | None = None) -> Iterator[None]:
    """One call of a pinned function. Inside another, it goes on with that one's count."""
    outer, count = _local.mode, keys.current_count() if start is None else None
    # Dynamo would trace a function mode. Only a GPU has fused attention with dropout.
    attention = _UnfusedAttention() if eager and torch.cuda.is_initialized() else nullcontext()
    checkpoints = _following_checkpoints() if outer is None else nullcontext()
    with paused(), keys.counting(start) if count is None else nullcontext(count) as count:
        mode = _LooseDraws(count)
        with replaced(_local, "mode", mode), checkpoints, attention, mode:
            yield


@contextmanager
def paused() -> Iterator[None]:
    """Leave the dispatch mode for a block of compiled code, whose draws are pinned already."""
    mode = _local.mode
    if mode is None or mode.paused:
        yield
        return
    is_innermost = modes._get_current_dispatch_mode() is mode
    with replaced(mode, "paused", True), modes._pop_mode_temporarily() if is_innermost else nullcontext():
        yield


def _recomputable(function: Callable[..., Any], runs_forward: bool) -> Callable[..., Any]:
    """The function, made to draw from the same place when backward recomputes it after the pinned call."""
    mode = _local.mode
    if mode is None or mode.paused:
        return function
    with paused():
        start = mode.count.position()

    def recompute(*args: Any, **kwargs: Any) -> Any:
        nonlocal runs_forward
        if runs_forward:
            runs_forward = False
            return function(*args, **kwargs)
        with philox_call(eager=True, start=start):
            return function(*args, **kwargs)

    return recompute


def _non_reentrant(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(_recomputable(function, runs_forward=False), *args, **kwargs)


def _reentrant(apply: Any, kind: type, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return apply(kind, _recomputable(function, runs_forward=True), *args, **kwargs)


@contextmanager
def _following_checkpoints() -> Iterator[None]:
    reentrant = checkpoint.CheckpointFunction
    with patched(checkpoint, _NON_REENTRANT, _non_reentrant), patched(reentrant, "apply", _reentrant):
        yield
