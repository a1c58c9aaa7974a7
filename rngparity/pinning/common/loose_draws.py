"""Under "philox", the draws that no compiler holds: all of eager's, and those between Dynamo's graphs."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, overrides
from torch.utils import _python_dispatch as modes
from torch.utils import checkpoint

from rngparity.compat.dynamo import is_forcing_eager
from rngparity.compat.patches import replaced
from rngparity.pinning.common import keys, recipes
from rngparity.pinning.common.ledger import PinnedDraw, note
from rngparity.pinning.common.refusals import Unpinnable, refusal, without_draws
from rngparity.pinning.common.rows.batch_part import BatchPart
from rngparity.pinning.common.rows.following import current_flow
from rngparity.pinning.common.shards import meshes_in, refuse_dtensor_factory
from rngparity.pinning.common.sites import PhiloxDraws, unfused_attention
from rngparity.tracing.calls import current_line, current_stack
from rngparity.tracing.catalogue import ATTENTIONS, draws_with, name_of
from rngparity.tracing.kernels import KernelCall, announce_stream, has_stream_listener, is_custom


class _ModeLocal(threading.local):
    mode: "_LooseDraws | None" = None


_local = _ModeLocal()


@contextmanager
def _refusing(op: str) -> Iterator[None]:
    try:
        yield
    except Unpinnable as reason:
        raise refusal(op, current_line(), reason) from None


def _is_plain_mask(call: KernelCall) -> bool:
    """Whether it is dropout's kernel on the CPU, on a tensor that can be written with nobody looking on."""
    if call.op is not torch.ops.aten.bernoulli_.float or has_stream_listener():
        return False
    out = call.args[0]
    is_plain = type(out) is Tensor and out.is_cpu and out.layout == torch.strided and not out.is_nested
    return is_plain and out.is_contiguous() and modes._get_current_dispatch_mode() is None


class _LooseDraws(PhiloxDraws):
    def __init__(self, count: keys.Count) -> None:
        super().__init__(self._take)
        self.count, self.paused = count, False
        self.meshes: list[Any] = []  # of the draw in progress

    # The usual way in also saves and restores flags of the whole process, which threads would mix up.
    def __enter__(self) -> "_LooseDraws":
        modes._push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        modes._pop_mode()

    def _take(self, call: KernelCall, shape: Sequence[int]) -> tuple[Tensor, int]:
        key, draw = keys.take(1, [call.device], count=self.count, has_rows=True)
        span: Sequence[int] = ()
        if (part := self.count.part) is not None:
            flow = current_flow(part)
            sweeps = flow.sweeps_of_next_draw(shape, call.name, current_line()) if flow else None
            span = part.span(key, draw, sweeps)
            self.count.require_same_rows(self.meshes if sweeps else ())
        return torch.tensor([key, draw, *span], dtype=torch.int64, device="cpu"), 0

    def on_meshes_of(self, arguments: Any) -> AbstractContextManager[None]:
        """A block for a draw, whose ranks have agreed on their place."""
        if not (meshes := meshes_in(arguments)):
            return nullcontext()
        with paused():
            self.count.require_agreement(meshes)
        return replaced(self, "meshes", meshes)

    def attends_in_blocks(self) -> bool:
        """Not between Dynamo's graphs, nor when those parts are recomputed: the two must save the same."""
        return not self.paused and is_forcing_eager()

    def source(self, call: KernelCall) -> recipes.PhiloxSource:
        source = super().source(call)
        refuse_dtensor_factory(current_stack())
        note(PinnedDraw(call.name, current_line(), compiled=False))
        return source

    def deferred(self, call: KernelCall) -> recipes.PhiloxSource:
        source = self.source(call)
        if has_stream_listener():
            announce_stream(call, recipes.stream_of(call.name, call.arguments, source))
        return source

    def stream(self, call: KernelCall) -> Tensor:
        stream = super().stream(call)
        announce_stream(call, stream)
        return stream

    def draw(self, call: KernelCall) -> Any:
        if self.paused:
            return call.run()
        if self.count.applies():
            if self.count.part is None and not self.parts and _is_plain_mask(call):
                with _refusing(call.name):
                    return recipes.write_mask(call.args[0], call.keep_probability, self.source(call))
            # Selective checkpointing counts the ops of a recomputation, and did not see ours in forward.
            is_selective = isinstance(modes._get_current_dispatch_mode(), checkpoint._CachedTorchDispatchMode)
            with (
                modes._pop_mode_temporarily() if is_selective else nullcontext(),
                _refusing(call.name),
                self.on_meshes_of((call.args, call.kwargs)),
            ):
                return super().draw(call)
        self.count.refuse_if_cuda_was_restored(call.device)
        return call.run()

    def other(self, call: KernelCall) -> Any:
        if self.paused or not is_custom(call.op) or not self.count.applies():
            return call.run()
        return without_draws(call.run, [call.generator], name_of(call.op), current_line)


class _UnfusedAttention(overrides.TorchFunctionMode):
    def __init__(self, draws: _LooseDraws) -> None:
        super().__init__()
        self._draws = draws

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        has_dropout = name in ATTENTIONS and draws_with(name, args, kwargs) and self._draws.count.applies()
        if not has_dropout:
            return func(*args, **kwargs)
        with unfused_attention(name), _refusing(name):
            is_one_draw = name == "scaled_dot_product_attention"
            with self._draws.on_meshes_of((args, kwargs)) if is_one_draw else nullcontext():
                return self._draws.attend(func, args, kwargs)


@contextmanager
def loose_draws(count: keys.Count, *, eager: bool) -> Iterator[None]:
    """A block whose uncompiled draws are taken from `count`."""
    mode = _LooseDraws(count)
    # Dynamo would trace a function mode, and inference would leave torch's fast paths. It is needed where
    # attention with dropout is fused or sharded, and where its weights would be kept for backward.
    has_ranks = distributed.is_available() and distributed.is_initialized()
    is_needed = torch.cuda.is_initialized() or has_ranks or (torch.is_grad_enabled() and is_forcing_eager())
    attention = _UnfusedAttention(mode) if eager and is_needed else nullcontext()
    with replaced(_local, "mode", mode), attention, mode:
        yield


def sees_attention() -> bool:
    return any(isinstance(mode, _UnfusedAttention) for mode in overrides._get_current_function_mode_stack())


def active_count() -> keys.Count | None:
    """The count that an uncompiled draw would be taken from now."""
    return None if _local.mode is None or _local.mode.paused else _local.mode.count


def paused() -> AbstractContextManager[None]:
    """Leave our modes for a block of compiled code, whose draws are pinned already. Enter it at once."""
    mode = _local.mode
    return nullcontext() if mode is None or mode.paused else _paused(mode)


@contextmanager
def _paused(mode: _LooseDraws) -> Iterator[None]:
    is_innermost = modes._get_current_dispatch_mode() is mode
    is_attention_innermost = isinstance(overrides._get_current_function_mode(), _UnfusedAttention)
    with (
        replaced(mode, "paused", True),
        modes._pop_mode_temporarily() if is_innermost else nullcontext(),
        overrides._pop_mode_temporarily() if is_attention_innermost else nullcontext(),
    ):
        yield


@contextmanager
def recounted(start: keys.Position, part: BatchPart | None) -> Iterator[None]:
    """Within a call, a block with a count of its own."""
    with (
        keys.recounting(start, part) as count,
        replaced(_local.mode, "count", count) if _local.mode else nullcontext(),
    ):
        yield
