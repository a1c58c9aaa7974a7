"""Finding and exposing draws in Dynamo's graphs, which still hold them all, in program order."""

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from rngparity.tracing.catalogue import canonical, draws_with, name_of
from rngparity.tracing.draw import Exposure, Line, Site
from rngparity.tracing.fx_inlining import add_call, example, inline
from rngparity.tracing.openings import OPENINGS
from rngparity.tracing.selection import chosen_draws, spread


@dataclass(frozen=True)
class Exposed:
    """The sites of a graph in program order, each with its place among the outputs that were added."""

    sites: list[tuple[Site, int | None]]
    added: int


def is_call(node: fx.Node) -> bool:
    return node.op in ("call_function", "call_method", "call_module")


def is_draw(node: fx.Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    return draws_with(node.target, *tree_map_only(fx.Node, example, (node.args, node.kwargs)))


def _bodies(node: fx.Node) -> list[fx.GraphModule]:
    """The subgraphs that a higher-order op runs in forward."""
    owner = node.graph.owning_module
    attributes = [
        operator.attrgetter(str(n.target))(owner) for n in node.all_input_nodes if n.op == "get_attr"
    ]
    return [module for module in attributes if isinstance(module, fx.GraphModule)][:1]


def draw_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    for node in module.graph.nodes:
        if is_draw(node):
            yield node
        for body in _bodies(node):
            yield from draw_nodes(body)


def line_of(node: fx.Node) -> Line | None:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return Line(frames[-1][0], int(frames[-1][1])) if frames else None


def _writes(node: fx.Node) -> bool:
    name = name_of(node.target)
    augmented = getattr(operator, f"__{name}__", None) is node.target and name.startswith(("i", "set"))
    in_place = name.endswith("_") and not name.endswith("__")
    return is_call(node) and (augmented or in_place or node.kwargs.get("inplace") is True)


def _live_nodes(graph: fx.Graph) -> set[fx.Node]:
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        # A write matters unless it fills a tensor that was made for it and is never read.
        target = node.all_input_nodes[0] if _writes(node) and node.all_input_nodes else None
        scratch = target is not None and len(target.users) == 1 and "empty" in name_of(target.target)
        if node.op == "output" or (target is not None and not scratch) or not live.isdisjoint(node.users):
            live.add(node)
    return live


def _can_return(node: fx.Node) -> bool:
    value = example(node)
    return isinstance(value, Tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(value)


def _downstream_of(sources: set[fx.Node], graph: fx.Graph) -> list[fx.Node]:
    reached = dict.fromkeys(sources)
    for node in graph.nodes:
        if is_call(node) and any(operand in reached for operand in node.all_input_nodes):
            reached[node] = None
    return [node for node in reached if node not in sources]


def expose(module: fx.GraphModule, exposure: Exposure | None) -> Exposed:
    """List the graph's sites and, if asked, append their results to its outputs."""
    if exposure is None:
        return Exposed([(Site(name_of(node.target)), None) for node in draw_nodes(module)], 0)
    graph = module.graph
    live = _live_nodes(graph)
    holders = [n for n in graph.nodes if is_draw(n) or any(any(draw_nodes(b)) for b in _bodies(n))]
    wanted = chosen_draws(exposure, holders, [node for node in holders if node in live])
    sites: list[tuple[Site, int | None]] = []
    extras: list[fx.Node] = []

    if exposure.intermediates:
        returned = graph.output_node().all_input_nodes
        downstream = _downstream_of(set(holders), graph)
        extras += spread([n for n in downstream if n in live and n not in returned and _can_return(n)])

    for node in holders:
        if not is_draw(node):
            checkpoint = name_of(node.target) == "tag_activation_checkpoint" and node in wanted
            inner = expose(_bodies(node)[0], exposure if checkpoint else None)
            sites += [(site, None if at is None else len(extras) + at) for site, at in inner.sites]
            extras += _further_results(node, inner.added)
            continue
        site, opening = Site(name_of(node.target)), OPENINGS.get(canonical(name_of(node.target)))
        if node in wanted and exposure.opened and opening and all(map(_can_return, _tensor_inputs(node))):
            site, node = Site(site.op, opened=True), next(filter(is_draw, inline(node, opening)))
            wanted.append(node)
        if node in wanted and _can_return(node):
            sites.append((site, len(extras)))
            extras.append(node)
        else:
            sites.append((site, None))

    _append_outputs(graph, extras)
    module.recompile()
    return Exposed(sites, len(extras))


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [operand for operand in node.all_input_nodes if isinstance(example(operand), Tensor)]


def _further_results(node: fx.Node, count: int) -> list[fx.Node]:
    """Nodes for the results that were appended to the body of a higher-order op."""
    if not count:
        return []
    results: Any = _bodies(node)[0].graph.output_node().args[0]
    values = tuple(example(result) if isinstance(result, fx.Node) else result for result in results)
    node.meta["example_value"] = values
    with node.graph.inserting_before(node.next):
        positions = range(len(values) - count, len(values))
        items = [add_call(node.graph, node, operator.getitem, (node, i), {}, values[i]) for i in positions]
        # Thunder cannot return what it has marked for recomputation.
        return [add_call(node.graph, node, "clone", (item,), {}, example(item).clone()) for item in items]


def _append_outputs(graph: fx.Graph, extras: list[fx.Node]) -> None:
    if any(map(_writes, graph.nodes)):  # a later op may overwrite the numbers
        for position, node in enumerate(extras):
            with graph.inserting_after(node):
                extras[position] = add_call(graph, node, "clone", (node,), {}, example(node).clone())
    output = graph.output_node()
    own: Any = output.args[0]
    output.args = ((*own, *extras),)
