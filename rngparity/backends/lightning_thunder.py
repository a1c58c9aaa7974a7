"""Thunder's executors. Thunder is imported only when one of them runs."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from rngparity.backends.executor import Executor, Spelling
from rngparity.backends.front_ends import DYNAMO, THUNDER
from rngparity.backends.nvfuser_segments import recording_segments
from rngparity.backends.pytorch import NO_GRAPH
from rngparity.backends.stream_models import INDUCTOR_STREAMS, NVFUSER_STREAMS, TORCH_STREAMS
from rngparity.core.errors import UsageError
from rngparity.core.evidence import Coverage
from rngparity.core.wording import count
from rngparity.tracing import fx_graphs
from rngparity.tracing.dynamo import Observation

# Statements that every trace has, and that compute nothing.
_BOOKKEEPING = ("unpack", "python_return", "python_del", "update_aliases", "comment")


def _jit(fusers: tuple[str, ...], options: dict[str, Any], fn: Callable[..., Any]) -> Any:
    import thunder

    return thunder.jit(fn, executors=list(fusers), **options)


def _last_ops(jitted: Any) -> list[Any]:
    import thunder

    symbols = thunder.last_traces(jitted)[-1].bound_symbols
    return [symbol for symbol in symbols if not symbol.sym.name.startswith(_BOOKKEEPING)]


def _traced(jitted: Any, _: Observation) -> Coverage:
    ops = len(_last_ops(jitted))
    return Coverage(bool(ops), f"traced {count(ops, 'op')}")


def _fused(fuser: str, jitted: Any, seen: Observation) -> Coverage:
    from rngparity.tracing.thunder_traces import holds_draw, line_of

    ops = _last_ops(jitted)
    regions = [op for op in ops if op.sym.is_fusion]
    rest = [op for op in ops if not op.sym.is_fusion]
    if not regions:
        return Coverage(False, f"Thunder gave {fuser} nothing to compile")
    if fuser == "torch.compile" and not seen.graphs:
        return NO_GRAPH
    fused = sum(len(region.subsymbols) for region in regions)
    return Coverage(
        True,
        f"{fuser} compiled {count(fused, 'op')} in {count(len(regions), 'region')}, and left {len(rest)}",
        tuple((line_of(op), "Thunder's torch executor") for op in rest if holds_draw(op)),
    )


def _thunder_jit(name: str, label: str, fusers: tuple[str, ...], options: Any, **operations: Any) -> Executor:
    if "executors" in options:
        raise UsageError(f"{name} fixes Thunder's executors; for others, make your own rngparity.Executor")
    spelling = Spelling(f"thunder.jit({{0}}, executors={json.dumps(fusers)})", ("import thunder",))
    return Executor(label, partial(_jit, fusers, options), front_end=THUNDER, spelling=spelling, **operations)


def thunder(label: str, **options: Any) -> Executor:
    return _thunder_jit(
        "thunder", label, (), options, matches_eager=True, streams=TORCH_STREAMS, measure_coverage=_traced
    )


def thunder_compile(label: str, **options: Any) -> Executor:
    return _thunder_jit(
        "thunder_compile",
        label,
        ("torchcompile",),
        options,
        streams=INDUCTOR_STREAMS,
        measure_coverage=partial(_fused, "torch.compile"),
    )


def _without_nvfuser() -> tuple[Executor, str]:
    return thunder("thunder"), "nvFuser has no GPU here, so Thunder's torch executor stands in for it"


def _if_unfused(jitted: Any) -> str | None:
    """A warning if nvFuser got no tensor that it takes, of which Thunder says nothing."""
    coverage = _fused("nvFuser", jitted, Observation())
    return None if coverage.compiled else f"{coverage.summary}; it takes CUDA tensors only"


def nvfuser(label: str, **options: Any) -> Executor:
    return _thunder_jit(
        "nvfuser",
        label,
        ("nvfuser",),
        options,
        streams=NVFUSER_STREAMS,
        measure_coverage=partial(_fused, "nvFuser"),
        record_segments=recording_segments,
        device="cuda",
        without_gpu=_without_nvfuser,
        caveat=_if_unfused,
    )


def _thunderfx(options: dict[str, Any], fn: Callable[..., Any]) -> Any:
    from thunder.dynamo import thunderfx

    return thunderfx(fn, **options)


def _split_coverage(_: Any, seen: Observation) -> Coverage:
    graphs = list({id(graph): graph for graph in seen.graphs}.values())
    if not graphs:
        return NO_GRAPH
    children = [child for graph in graphs for child in graph.compiled.named_children()]
    left = [child.graph_module for name, child in children if name.startswith("inductor")]
    left_ops = sum(fx_graphs.is_call(node) for module in left for node in module.graph.nodes)
    delegated = tuple((fx_graphs.line_of(n), "Inductor") for m in left for n in fx_graphs.draw_nodes(m))
    if not any(name.startswith("thunder") for name, _ in children):
        return Coverage(False, "Thunder compiled nothing, and left all to Inductor", delegated)
    own_ops = sum(graph.ops for graph in graphs) - left_ops
    return Coverage(
        True,
        f"compiled {count(own_ops, 'op')} in {count(len(graphs), 'graph')}, and left {left_ops} to Inductor",
        delegated,
    )


def thunderfx(label: str, **options: Any) -> Executor:
    return Executor(
        label,
        partial(_thunderfx, options),
        front_end=DYNAMO,
        measure_coverage=_split_coverage,
        spelling=Spelling("thunderfx({0})", ("from thunder.dynamo import thunderfx",)),
    )
