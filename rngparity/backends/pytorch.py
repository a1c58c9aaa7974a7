"""Eager PyTorch, and the backends of `torch.compile`."""

import inspect
from functools import partial
from typing import Any

import torch

from rngparity.backends.executor import Executor, Traits
from rngparity.errors import UsageError
from rngparity.reporting.wording import count
from rngparity.running.evidence import Coverage
from rngparity.tracing.dynamo import Observation

NO_GRAPH = Coverage(False, "Dynamo compiled no graph, so the function ran eagerly")


def eager(label: str) -> Executor:
    traits = Traits("eager", lambda *_: Coverage(True, "plain PyTorch, the reference"))
    return Executor(label, lambda fn: fn, matches_eager=True, traits=traits)


def _coverage(_: Any, seen: Observation) -> Coverage:
    graphs = {id(graph): graph.ops for graph in seen.graphs if graph.ops}
    if not graphs:
        return NO_GRAPH
    return Coverage(True, f"compiled {count(sum(graphs.values()), 'op')} in {count(len(graphs), 'graph')}")


def _torch_compile(family: str, label: str, matches_eager: bool, fixed: Any, options: Any) -> Executor:
    known = set(inspect.signature(torch.compile).parameters) - {"model", *fixed}
    if unknown := options.keys() - known:
        raise UsageError(f"{family} has no option {min(unknown)!r}; it takes {', '.join(sorted(known))}")
    traits = Traits(family, _coverage, cuda="real" if family == "cudagraphs" else "no")
    return Executor(
        label, partial(torch.compile, **fixed, **options), matches_eager=matches_eager, traits=traits
    )


def dynamo(label: str, **options: Any) -> Executor:
    return _torch_compile("dynamo", label, True, {"backend": "eager"}, options)


def aot_eager(label: str, **options: Any) -> Executor:
    return _torch_compile("aot_eager", label, True, {"backend": "aot_eager"}, options)


def inductor(label: str, **options: Any) -> Executor:
    return _torch_compile("inductor", label, False, {"backend": "inductor"}, options)


def inductor_fallback(label: str, **options: Any) -> Executor:
    from torch._inductor import list_mode_options

    # torch.compile takes a mode or options, never both.
    settings = list_mode_options(options.pop("mode", None) or "default") | (
        options.pop("options", None) or {}
    )
    options["options"] = settings | {"fallback_random": True}
    return _torch_compile("inductor_fallback", label, True, {"backend": "inductor"}, options)


def cudagraphs(label: str, **options: Any) -> Executor:
    return _torch_compile(
        "cudagraphs", label, False, {"backend": "inductor", "mode": "reduce-overhead"}, options
    )
