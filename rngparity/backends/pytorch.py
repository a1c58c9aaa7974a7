"""Eager PyTorch, and the backends of `torch.compile`."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from rngparity.backends.executor import Executor, Spelling
from rngparity.backends.front_ends import DYNAMO
from rngparity.backends.stream_models import INDUCTOR_STREAMS, TORCH_STREAMS
from rngparity.compat.released import moved_names
from rngparity.core.errors import UsageError
from rngparity.core.evidence import Coverage
from rngparity.core.wording import count
from rngparity.tracing.dynamo import Observation

NO_GRAPH = Coverage(False, "Dynamo compiled no graph, so the function ran eagerly")

__getattr__ = moved_names(__name__)


def _unchanged(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn


def _plain_coverage(*_: object) -> Coverage:
    return Coverage(True, "plain PyTorch, the reference")


def eager(label: str) -> Executor:
    return Executor(
        label,
        _unchanged,
        matches_eager=True,
        front_end=DYNAMO,
        streams=TORCH_STREAMS,
        measure_coverage=_plain_coverage,
        is_reference=True,
        spelling=Spelling("{0}"),
    )


def graph_coverage(_: Any, seen: Observation) -> Coverage:
    graphs = {id(graph): graph.ops for graph in seen.graphs if graph.ops}
    if not graphs:
        return NO_GRAPH
    return Coverage(True, f"compiled {count(sum(graphs.values()), 'op')} in {count(len(graphs), 'graph')}")


def _torch_compile(name: str, label: str, spelled: str, fixed: Any, options: Any) -> Executor:
    """`fixed` are the arguments of `torch.compile` that define the executor, and `spelled` their source."""
    known = set(inspect.signature(torch.compile).parameters) - {"model", *fixed}
    if unknown := options.keys() - known:
        raise UsageError(f"{name} has no option {min(unknown)!r}; it takes {', '.join(sorted(known))}")
    return Executor(
        label,
        partial(torch.compile, **fixed, **options),
        matches_eager=True,
        front_end=DYNAMO,
        streams=TORCH_STREAMS,
        measure_coverage=graph_coverage,
        spelling=Spelling(f"torch.compile({{0}}{spelled})"),
    )


def dynamo(label: str, **options: Any) -> Executor:
    return _torch_compile("dynamo", label, ', backend="eager"', {"backend": "eager"}, options)


def aot_eager(label: str, **options: Any) -> Executor:
    return _torch_compile("aot_eager", label, ', backend="aot_eager"', {"backend": "aot_eager"}, options)


def inductor(label: str, **options: Any) -> Executor:
    executor = _torch_compile("inductor", label, "", {"backend": "inductor"}, options)
    return replace(executor, matches_eager=False, streams=INDUCTOR_STREAMS)


def inductor_fallback(label: str, **options: Any) -> Executor:
    from torch._inductor import list_mode_options

    # torch.compile takes a mode or options, never both.
    settings = list_mode_options(options.pop("mode", None) or "default")
    options["options"] = settings | (options.get("options") or {}) | {"fallback_random": True}
    spelled = ', options={{"fallback_random": True}}'
    return _torch_compile("inductor_fallback", label, spelled, {"backend": "inductor"}, options)


def cudagraphs(label: str, **options: Any) -> Executor:
    fixed = {"backend": "inductor", "mode": "reduce-overhead"}
    executor = _torch_compile("cudagraphs", label, ', mode="reduce-overhead"', fixed, options)
    return replace(executor, matches_eager=False, streams=INDUCTOR_STREAMS, device="cuda")
