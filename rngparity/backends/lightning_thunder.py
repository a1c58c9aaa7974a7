"""Thunder's executors. Uses private Thunder names, and imports Thunder only when one of them runs."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from rngparity.backends.executor import Executor, Traits
from rngparity.backends.pytorch import NO_GRAPH
from rngparity.errors import UsageError
from rngparity.reporting.wording import count
from rngparity.running.evidence import Coverage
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


def _thunder_jit(
    family: str,
    label: str,
    fusers: tuple[str, ...],
    coverage: Callable[[Any, Observation], Coverage],
    options: dict[str, Any],
) -> Executor:
    if "executors" in options:
        raise UsageError(f"{family} fixes Thunder's executors; for others, make your own rngparity.Executor")
    nvfuser = "nvfuser" in fusers
    cuda: Literal["no", "real or simulated"] = "real or simulated" if nvfuser else "no"
    traits = Traits(family, coverage, cuda, segments=nvfuser)
    return Executor(label, partial(_jit, fusers, options), matches_eager=not fusers, traits=traits)


def thunder(label: str, **options: Any) -> Executor:
    return _thunder_jit("thunder", label, (), _traced, options)


def thunder_compile(label: str, **options: Any) -> Executor:
    return _thunder_jit(
        "thunder_compile", label, ("torchcompile",), partial(_fused, "torch.compile"), options
    )


def nvfuser(label: str, **options: Any) -> Executor:
    return _thunder_jit("nvfuser", label, ("nvfuser",), partial(_fused, "nvFuser"), options)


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
    return Executor(label, partial(_thunderfx, options), traits=Traits("thunderfx", _split_coverage))
