"""One random call of a compiled program, with all that is needed to make it with pinned draws."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from rngparity.compat.patches import shared
from rngparity.core.draws import Line
from rngparity.pinning.common.layouts import Layout, laid_out, layout_of
from rngparity.pinning.common.refusals import Unpinnable, refusal
from rngparity.pinning.common.substitution import EagerDraws, PhiloxDraws
from rngparity.tracing.catalogue import ATTENTIONS
from rngparity.tracing.kernels import OutOfSight

Layouts = Sequence[Layout | None]
"""One for each leaf of a call's arguments."""

NAMED: WeakValueDictionary[str, Any] = WeakValueDictionary()
"""Graphs and traces hold only plain values, so they name what they need. Their owners keep it alive."""
_numbers = itertools.count()


def register(kind: str, thing: Any) -> str:
    name = f"{kind} {next(_numbers)}"
    NAMED[name] = thing
    return name


def _is_plain(leaf: Any) -> bool:
    return (
        isinstance(leaf, Tensor)
        and leaf.layout == torch.strided
        and not leaf.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(leaf)
    )


def layouts_of(args: Any, kwargs: Any) -> Layouts:
    return [layout_of(leaf) if _is_plain(leaf) else None for leaf in tree_leaves((args, kwargs))]


@dataclass(frozen=True)
class PinnedSite:
    """One random call, as the compiled program makes it.

    Attributes:
        draws: Under "philox", the numbers of its draws, counted from the first of its graph.
        layouts: Under "eager", how eager lays out its arguments.
        writes: It overwrites its first argument.
    """

    op: str
    function: Callable[..., Any]
    line: Line | None
    streams: str
    device: torch.device
    draws: range = range(0)
    layouts: Layouts = ()
    writes: bool = False

    @contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except (Unpinnable, OutOfSight) as reason:
            raise refusal(self.op, self.line, reason) from None

    def run(self, state: Tensor, args: Any, kwargs: Any, layouts: Layouts) -> tuple[Any, Tensor]:
        """The call's result, and the state for the next draw."""
        with self.refusing():
            if self.streams == "philox":
                return self._with_philox(state, args, kwargs), state
            return self._with_eagers(state, args, kwargs, layouts)

    def _with_philox(self, state: Tensor, args: Any, kwargs: Any) -> Any:
        numbers = iter(self.draws)
        uneven = Unpinnable("it does not always make the same number of draws")

        def next_draw() -> tuple[Tensor, int]:
            if (number := next(numbers, None)) is None:
                raise uneven
            return state, number

        with unfused_attention(self.op), PhiloxDraws(next_draw):
            result = self.function(*args, **kwargs)
        if next(numbers, None) is not None:
            raise uneven
        return result

    def _with_eagers(self, state: Tensor, args: Any, kwargs: Any, layouts: Layouts) -> tuple[Any, Tensor]:
        given, structure = tree_flatten((args, kwargs))
        # Attention asks whether two arguments are one tensor, so they share their copy.
        copies = {
            id(leaf): laid_out(leaf, layout)
            for leaf, layout in zip(given, layouts, strict=False)
            if layout and _is_plain(leaf)
        }
        args, kwargs = tree_unflatten([copies.get(id(leaf), leaf) for leaf in given], structure)
        with EagerDraws(state, self.device) as mode:
            result = self.function(*args, **kwargs)
        if self.writes and (copy := copies.get(id(given[0]), given[0])) is not given[0]:
            given[0].copy_(copy)
            result = tree_map(lambda leaf: given[0] if leaf is copy else leaf, result)
        return result, mode.state


def unfused_attention(op: str) -> Any:
    """A fused attention kernel would keep its mask to itself."""
    return (
        shared("unfused attention", lambda: sdpa_kernel(SDPBackend.MATH))
        if op in ATTENTIONS
        else nullcontext()
    )


def pinned_call(name: str, state: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """What stands for a random call in a graph. Under "eager" it gives the next state as well."""
    site: PinnedSite = NAMED[name]
    result, state = site.run(state, args, kwargs, site.layouts)
    return result if site.streams == "philox" else (result, state)


torch.compiler.allow_in_graph(pinned_call)  # a user's executor may trace the graph once more
