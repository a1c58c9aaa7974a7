"""What an executor shows of itself during a call: how much it compiled, and into which kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rngparity.core.draws import Line, ObservedDraw
from rngparity.core.wording import count


@dataclass(frozen=True)
class Segment:
    """A part of a fusion that nvFuser runs as one kernel, or hands to PyTorch (`expr_eval`)."""

    scheduler: str
    draws: int
    # Left out of comparisons: one more op in a kernel is not another cut.
    ops: tuple[str, ...] = field(default=(), compare=False)
    reductions: tuple[str, ...] = ()
    """Which of "inner" and "outer" it holds. One scheduler takes both, so this shows when two swap places."""

    def __str__(self) -> str:
        return f"{self.scheduler}({', '.join([*self.reductions, count(self.draws, 'draw')])})"


def is_recut(first: Iterable[Iterable[Segment]], second: Iterable[Iterable[Segment]]) -> bool:
    """Whether the fusions of two variants ran as other kernels, or in another order.

    A kernel that has lost an unused draw is still that kernel, and what nvFuser hands to PyTorch is none.
    """
    a, b = ([s for fusion in cuts for s in fusion if s.scheduler != "expr_eval"] for cuts in (first, second))
    if [(s.scheduler, s.reductions) for s in a] != [(s.scheduler, s.reductions) for s in b]:
        return max(len(a), len(b)) > 1
    return {(x.draws > y.draws) - (x.draws < y.draws) for x, y in zip(a, b, strict=True)} >= {1, -1}


Cuts = tuple[tuple[Segment, ...], ...]
"""The segments of each fusion that ran."""


@dataclass(frozen=True)
class Coverage:
    """How much of a call was compiled.

    Attributes:
        compiled: False if the call was no more than eager PyTorch.
        delegated: The lines of the draws that the executor handed on, and to whom.
    """

    compiled: bool
    summary: str
    delegated: tuple[tuple[Line | None, str], ...] = ()


@dataclass(frozen=True)
class Evidence:
    """What one call showed beside its outputs.

    Attributes:
        extras: How many draws and intermediates were returned beside the program's outputs.
        has_graphs: Dynamo's graphs ran, so that a draw outside them was left to eager.
        graph_safe: The states, before the call, of the generators that AOTAutograd keeps for itself.
    """

    coverage: Coverage = Coverage(True, "plain PyTorch")
    cuts: Cuts | None = None
    observed_draws: Sequence[ObservedDraw] = ()
    extras: int = 0
    has_graphs: bool = False
    graph_safe: tuple[bytes, ...] = ()
