"""The executor `export`: the program as `torch.export` captures it, run by PyTorch."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rngparity.backends.executor import Executor
from rngparity.backends.front_ends import TORCH_CALLS
from rngparity.backends.stream_models import TORCH_STREAMS
from rngparity.core.evidence import Coverage
from rngparity.core.trees import walk
from rngparity.core.wording import count
from rngparity.tracing.dynamo import Observation
from rngparity.tracing.fx_graphs import is_call


class _Entry(torch.nn.Module):
    """`torch.export` takes modules only."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        self.fn = fn

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)


class _Exported:
    """An exported program has no guards to recompile by, so one is kept for each signature of a call."""

    def __init__(self, decompose: bool, fn: Callable[..., Any]) -> None:
        self.ops = 0
        self._entry, self._decompose = _Entry(fn), decompose
        self._graphs: dict[Hashable, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        modes = (torch.is_grad_enabled(), *(module.training for module in self._entry.modules()))
        key = (modes, *((path, _signature(leaf)) for path, leaf in walk((args, kwargs))))
        if key not in self._graphs:
            program = torch.export.export(self._entry, args, kwargs, strict=False)
            self._graphs[key] = (program.run_decompositions() if self._decompose else program).module()
        self.ops = sum(is_call(node) and node.op != "call_module" for node in self._graphs[key].graph.nodes)
        return self._graphs[key](*args, **kwargs)


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad
    return repr(leaf)


def _coverage(exported: _Exported, _: Observation) -> Coverage:
    return Coverage(bool(exported.ops), f"exported {count(exported.ops, 'op')}")


def export(label: str, decompose: bool = False) -> Executor:
    """With `decompose`, the graph is lowered to the core ATen ops, as most runtimes take it."""
    return Executor(
        label,
        partial(_Exported, decompose),
        matches_eager=True,
        front_end=TORCH_CALLS,
        streams=TORCH_STREAMS,
        measure_coverage=_coverage,
    )
