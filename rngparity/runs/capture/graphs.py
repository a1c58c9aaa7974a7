"""What the autograd graphs of a run's losses say about how it rounds.

A *kink* is an op whose gradient jumps when a tie falls the other way, such as a ReLU or a max. The jump
reaches the parameters that lie behind the kink, and no others.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

FLOAT32_EPSILON = torch.finfo(torch.float32).eps
_TF32_EPSILON = 2.0**-10
_KINKS = re.compile(
    r"relu|threshold|hard|shrink|clamp|maxpool|topk|sort|median|kthvalue|where|margin|l1loss|gridsampler"
    r"|embeddingbag|scatterreduce|distback|^(abs|[af]?max|[af]?min|maximum|minimum|cummax|cummin)back",
    re.IGNORECASE,
)
_USES_CUDNN = re.compile("conv|rnn", re.IGNORECASE)


def epsilon_of(dtypes: Iterable[torch.dtype]) -> float:
    """That of the coarsest, or 0 if none rounds."""
    return max(map(_epsilon, set(dtypes)), default=0.0)


@cache
def _epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def _children(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _parents_first(roots: set[Any]) -> list[Any]:
    parents: Counter[Any] = Counter()
    waiting = list(roots)
    while waiting:
        for child in _children(waiting.pop()):
            parents[child] += 1
            if parents[child] == 1 and child not in roots:
                waiting.append(child)
    ordered = [root for root in roots if not parents[root]]
    for node in ordered:
        for child in _children(node):
            parents[child] -= 1
            if not parents[child]:
                ordered.append(child)
    return ordered


class GraphSurvey:
    """What all the graphs that it was given have shown. Compiled code and custom functions are opaque."""

    def __init__(self) -> None:
        self.epsilon = 0.0
        self._has_kinks = self._is_opaque = False
        self._behind_all: dict[int, bool] = {}  # by the id of each parameter
        self._behind_none: dict[int, bool] = {}

    @property
    def is_smooth(self) -> bool:
        return not self._has_kinks and not self._is_opaque

    def is_behind_all_kinks(self, parameter: Tensor) -> bool:
        return not self._is_opaque and self._behind_all.get(id(parameter), False)

    def is_behind_no_kink(self, parameter: Tensor) -> bool:
        return not self._is_opaque and self._behind_none.get(id(parameter), False)

    def add(self, losses: Sequence[Tensor]) -> None:
        nodes = _parents_first({loss.grad_fn for loss in losses} - {None})
        above, every = dict.fromkeys(nodes, 0), 0  # sets of kinks, as bits
        for node in nodes:
            if _KINKS.search(node.name()):
                above[node] |= every + 1
                every = 2 * every + 1
            for child in _children(node):
                above[child] |= above[node]
        for node in nodes:
            if node.name().endswith("AccumulateGrad"):
                key = id(node.variable)
                self._behind_all[key] = self._behind_all.get(key, True) and above[node] == every
                self._behind_none[key] = self._behind_none.get(key, True) and not above[node]
        self._has_kinks |= bool(every)
        self._is_opaque |= any(isinstance(node, BackwardCFunction) for node in nodes)
        dtypes = (result.dtype for node in nodes for result in node._input_metadata)
        self.epsilon = max(self.epsilon, epsilon_of(dtypes))
        if torch.cuda.is_initialized() and self._allows_tf32(nodes):
            self.epsilon = max(self.epsilon, _TF32_EPSILON)

    def _allows_tf32(self, nodes: list[Any]) -> bool:
        backends: Any = torch.backends
        may_use_cudnn = self._is_opaque or any(_USES_CUDNN.search(node.name()) for node in nodes)
        in_cudnn = may_use_cudnn and backends.cudnn.conv.fp32_precision == "tf32"
        return bool(in_cudnn or backends.cuda.matmul.fp32_precision == "tf32")
