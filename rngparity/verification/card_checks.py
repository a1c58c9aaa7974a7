"""What only a card can show: that `check`, `pin` and the guard hold on kernels that are not simulated.

Each check returns why it failed, or None.
"""

import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rngparity.checking import check
from rngparity.compat.patches import patched
from rngparity.generators import guard
from rngparity.pinning.api import pin
from rngparity.pinning.common.refusals import STREAMS

Checks = Iterator[tuple[str, Callable[[], str | None]]]
_STREAM_PROPERTIES = ["replay", "fresh", "eager", "backward"]
"""What a pin promises. Of cuDNN's RNNs no more can be judged, since their masks stay inside the kernel."""


def _attention(x: Tensor) -> Tensor:
    return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.25), 0.5)


def _dropout(x: Tensor) -> Tensor:
    return F.dropout(x.sin(), 0.5)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(16, 16, num_layers=2, dropout=0.5, device="cuda")

    def forward(self, x: Tensor) -> Tensor:
        return _dropout(self.lstm(x[0])[0])


def _input(dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(2, 2, 16, 16, device="cuda", dtype=dtype)


def attention_checks() -> Checks:
    # Torch takes the memory-efficient kernel for float32, and flash's or cuDNN's for float16.
    for dtype in torch.float32, torch.float16:
        yield f"fused attention in {dtype}", partial(_is_ok, _attention, "inductor", dtype)
    for streams in STREAMS:
        yield f"fused attention, pinned to {streams}", partial(_is_ok, _attention, "inductor", pin=streams)


def cuda_graph_checks() -> Checks:
    yield "reduce-overhead replays a CUDA graph", _replays_a_graph
    yield "reduce-overhead", partial(_is_ok, _dropout, "cudagraphs")
    for streams in STREAMS:
        yield f"reduce-overhead, pinned to {streams}", partial(_is_ok, _dropout, "cudagraphs", pin=streams)


def rnn_checks() -> Checks:
    yield "an RNN with dropout", lambda: _is_ok(_Recurrent(), "aot_eager", properties=_STREAM_PROPERTIES)
    yield "an RNN under guard(None)", partial(_keeps_rnn_masks, _after_a_guard)
    yield "an RNN pinned to eager", partial(_keeps_rnn_masks, partial(pin, executor="aot_eager"))


def run(card_check: Callable[[], str | None]) -> str | None:
    torch.manual_seed(0)
    try:
        return card_check()
    except Exception:
        return traceback.format_exc()


def _is_ok(
    fn: Callable[..., Any],
    executor: str,
    dtype: torch.dtype = torch.float32,
    pin: str | None = None,
    properties: list[str] | None = None,
) -> str | None:
    properties = _STREAM_PROPERTIES if pin else properties
    report = check(fn, _input(dtype), executors=[executor], properties=properties, pin=pin, try_mends=False)
    return None if report.ok else str(report)


def _replays_a_graph() -> str | None:
    """Otherwise the other checks of reduce-overhead would show nothing about CUDA graphs."""
    replays: list[object] = []

    def replay(original: Callable[[Any], None], graph: Any) -> None:
        replays.append(graph)
        original(graph)

    fast = torch.compile(lambda x: _dropout(x), mode="reduce-overhead")
    with patched(torch.cuda.CUDAGraph, "replay", replay):
        for _ in range(4):
            fast(_input())
    return None if replays else "Inductor replayed no CUDA graph"


def _after_a_guard(model: nn.Module) -> Callable[[Tensor], Any]:
    def call(x: Tensor) -> Any:
        with guard(None):
            torch.rand_like(x)
        return model(x)

    return call


def _keeps_rnn_masks(wrap: Callable[[nn.Module], Callable[[Tensor], Any]]) -> str | None:
    """cuDNN keeps a dropout state from call to call, so a disturbance shows from the second call on."""
    model, x, results = _Recurrent(), _input(), []
    for fn in model, wrap(model):
        torch.manual_seed(0)
        results.append([fn(x) for _ in range(3)])
    pairs = enumerate(zip(*results, strict=True))
    differing = [n for n, (plain, wrapped) in pairs if not plain.allclose(wrapped, atol=1e-3)]
    return f"call {differing[0]} has other masks than in plain eager" if differing else None
