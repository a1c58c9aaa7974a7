"""The graph-safe generators: those that AOTAutograd makes for recomputed draws on CUDA.

It seeds them from the CPU generator in a graph's first call, and never again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._functorch._aot_autograd import runtime_wrappers

from rngparity.compat.patches import patched
from rngparity.tracing.kernels import state_bytes


class GraphSafeGenerators:
    """Those of one compiled function."""

    def __init__(self) -> None:
        self._lists: list[tuple[list[torch.Generator], list[torch.Generator]]] = []  # AOTAutograd's own

    @contextmanager
    def noting(self) -> Iterator[list[bytes]]:
        """A block for one call. Yields a list that gets the state from which each generator starts it."""
        states = [state_bytes(generator) for forward, _ in self._lists for generator in forward]

        def initialize(
            original: Any, count: int, index: int, forward: Any, backward: Any, **rest: Any
        ) -> None:
            original(count, index, forward, backward, **rest)
            self._lists.append((forward, backward))
            states.extend(map(state_bytes, forward))

        with patched(runtime_wrappers, "initialize_rng_states", initialize):
            yield states

    def forget(self) -> None:
        """Make the next call seed them anew, as a first call does."""
        for forward, backward in self._lists:
            forward.clear()
            backward.clear()
        self._lists.clear()
