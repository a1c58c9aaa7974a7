"""Seeing the graphs that Dynamo compiles and runs, for any backend."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch._dynamo.output_graph import OutputGraph

from rngparity.compat.patches import patched, replaced
from rngparity.core.blame import own_code
from rngparity.core.draws import Exposure, ObservedDraw
from rngparity.tracing.flow import local_of
from rngparity.tracing.fx_graphs import expose, is_call


@dataclass(frozen=True)
class Graph:
    """A graph that a backend accepted, and what the backend made of it."""

    ops: int
    compiled: Any = field(compare=False)


@dataclass
class Observation:
    """What ran during one call.

    Attributes:
        extras: How many outputs were added to the graphs that ran.
        depth: Above zero inside a graph, where a backend's own use of Dynamo is its own business.
    """

    graphs: list[Graph] = field(default_factory=list)
    observed_draws: list[ObservedDraw] = field(default_factory=list)
    extras: int = 0
    depth: int = 0


class _Thread(threading.local):
    observation: Observation | None = None  # a graph outlives the observation in which it was compiled


_thread = _Thread()


@contextmanager
def observing(exposure: Exposure | None) -> Iterator[Observation]:
    """Note each graph that this thread runs in the block, and expose the draws of each that it compiles."""
    observation = Observation()

    def compile_observed(compile_graph: Any, output: OutputGraph, module: fx.GraphModule, inputs: Any) -> Any:
        if observation.depth:
            return compile_graph(output, module, inputs)
        ops = sum(map(is_call, module.graph.nodes))
        with own_code():
            exposed = expose(module, exposure)
        with replaced(observation, "depth", 1):
            graph = Graph(ops, compile_graph(output, module, inputs))

        def run(*args: Any) -> Any:
            current = _thread.observation or Observation()
            with replaced(current, "depth", current.depth + 1):
                results = graph.compiled(*args)
            own = len(results) - exposed.added if exposed.added else None
            extras = results[own:] if exposed.added else ()
            current.graphs.append(graph)
            current.extras += exposed.added
            current.observed_draws += [
                (site, None if at is None else local_of(extras[at]).detach().clone())
                for site, at in exposed.sites
            ]
            return results[:own] if exposed.added else results

        return run

    compiles = patched(OutputGraph, "call_user_compiler", compile_observed)
    with compiles, replaced(_thread, "observation", observation):
        yield observation
