"""The executor `export`: the program as `torch.export` captures it, run by PyTorch."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rngparity.backends.executor import Executor
from rngparity.backends.front_ends import TORCH_CALLS
from rngparity.backends.stream_models import TORCH_STREAMS
from rngparity.core.blame import own_code
from rngparity.core.errors import UsageError
from rngparity.core.evidence import Coverage
from rngparity.core.tensor_kinds import is_dense
from rngparity.core.trees import Path, walk
from rngparity.core.wording import count
from rngparity.tracing.dynamo import Observation
from rngparity.tracing.fx_graphs import is_call
from rngparity.tracing.kernels import tensors_in


class _Entry(torch.nn.Module):
    """`torch.export` takes modules only."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        self.fn, self.captured = fn, _Captured()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.captured:
            return self.fn(*args, **kwargs)


class _Captured(TorchFunctionMode):
    """Notes the real tensors among the fake ones of a trace."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensors |= {id(t): t for t in tensors_in((args, kwargs)) if is_dense(t)}
        return func(*args, **(kwargs or {}))


class _Exported:
    """An exported program has no guards to recompile by, so one is kept for each signature of a call."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.ops = 0
        self._entry = _Entry(fn)
        self._graphs: dict[Hashable, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key = self._key(args, kwargs)
        if key not in self._graphs:
            self._graphs[key] = self._export(args, kwargs)
        self.ops = sum(is_call(node) and node.op != "call_module" for node in self._graphs[key].graph.nodes)
        return self._graphs[key](*args, **kwargs)

    @own_code()
    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        modes = (torch.is_grad_enabled(), *(module.training for module in self._entry.modules()))
        firsts: dict[int, Path] = {}  # one tensor that is passed twice is exported as one input
        leaves = [(path, leaf, firsts.setdefault(id(leaf), path)) for path, leaf in walk((args, kwargs))]
        return modes, *((path, _signature(leaf, first)) for path, leaf, first in leaves)

    def _export(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = torch.export.export(self._entry, args, kwargs, strict=False).module()
        # A model that the function reaches through a closure has become constants, which get no gradient.
        for node in module.graph.find_nodes(op="get_attr"):
            path, _, name = node.target.rpartition(".")
            constant = getattr(module.get_submodule(path), name)
            captured = self._entry.captured.tensors.values()
            if not isinstance(constant, Tensor) or any(constant is tensor for tensor in captured):
                continue
            aliases = [tensor for tensor in captured if constant.is_set_to(tensor)]
            trained = [tensor for tensor in aliases if tensor.requires_grad]
            if trained and len(aliases) > 1:
                raise UsageError(
                    "export cannot tell a captured tensor with grad from one that shares its memory"
                )
            if trained:
                setattr(module.get_submodule(path), name, trained[0])
        return module


def _signature(leaf: Any, first_seen: Path) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad, first_seen
    return repr(leaf)


def _coverage(exported: _Exported, _: Observation) -> Coverage:
    return Coverage(bool(exported.ops), f"exported {count(exported.ops, 'op')}")


def export(label: str) -> Executor:
    return Executor(
        label,
        _Exported,
        matches_eager=True,
        front_end=TORCH_CALLS,
        streams=TORCH_STREAMS,
        measure_coverage=_coverage,
    )
