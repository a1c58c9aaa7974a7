"""Rewriting one of Dynamo's graphs, which still holds all its draws, so that they are pinned."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.guards import install_guard

from rngparity.pinning.common.eager_stream import lead_of
from rngparity.pinning.common.ledger import GraphSummary, PinnedDraw
from rngparity.pinning.common.refusals import refusal
from rngparity.pinning.common.shards import meshes_in
from rngparity.pinning.common.sites import PinnedSite, pinned_call, register
from rngparity.pinning.dynamo.layouts import eager_layouts
from rngparity.tracing.catalogue import name_of
from rngparity.tracing.flow import is_distributed, memory_of
from rngparity.tracing.fx_graphs import (
    add_items,
    bodies_of,
    count_draws,
    example,
    example_arguments,
    function_of,
    is_checkpoint,
    line_of,
)
from rngparity.tracing.kernels import ALIGNMENT, tensors_in


def _copied(module: fx.GraphModule) -> fx.GraphModule:
    """A copy to rewrite, since Dynamo reads its own graph again after the backend has returned."""
    graph = fx.Graph()
    nodes: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(module.graph, nodes))
    for old, new in nodes.items():
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    copy = fx.GraphModule(module, graph)
    copy.meta.update(module.meta)
    vars(copy).update({name: value for name, value in vars(module).items() if name not in vars(copy)})
    return copy


def _device(node: fx.Node) -> torch.device:
    draw = _first_draw(node)
    return tensors_in((example(draw), example_arguments(draw)))[0].device


def _sites_in(module: fx.GraphModule) -> Iterator[fx.Node]:
    for node in filter(count_draws, module.graph.nodes):
        yield from _sites_in(bodies_of(node)[0]) if is_checkpoint(node) else [node]


def _first_draw(node: fx.Node) -> fx.Node:
    inner = [n for body in bodies_of(node) for n in body.graph.nodes if count_draws(n)]
    return _first_draw(inner[0]) if inner else node


def _refuse_unless_run_once(node: fx.Node) -> None:
    """A higher-order op that only calls its first body is pinned like any composite."""
    bodies, name = bodies_of(node), name_of(node.target)
    if name == "autograd_function_apply":
        drawn = [inner for body in bodies[1:] for inner in body.graph.nodes if count_draws(inner)]
        reason = "it is made in the backward pass of an autograd.Function, after the pinned call"
    else:
        drawn = [node] if bodies and not name.startswith(("wrap", "tag_activation")) else []
        reason = f"it lies inside {name}; make the draw outside, and pass it in"
    for culprit in map(_first_draw, drawn):
        raise refusal(name_of(culprit.target), line_of(culprit), reason)


class PinnedGraph:
    """A graph with pinned draws. `fake_state` gives the example value of a device's state.

    Attributes:
        module: It takes one more input for each device. Under "eager" it gives one more output for each, too.
        draws: How many offsets it uses, under "philox".
    """

    def __init__(self, module: fx.GraphModule, streams: str, fake_state: Callable[..., Tensor]) -> None:
        self.devices = list(dict.fromkeys(map(_device, _sites_in(module))))
        self.meshes = meshes_in([example_arguments(_first_draw(node)) for node in _sites_in(module)])
        self.streams, self.examples = streams, {device: fake_state(device) for device in self.devices}
        self.module, self.draws = _copied(module) if self.devices else module, 0
        if self.devices:
            self._rewrite(self.module)
        draws = [
            PinnedDraw(name_of(node.target), line_of(_first_draw(node)), True) for node in _sites_in(module)
        ]
        self.summary = GraphSummary(
            sum(node.op.startswith("call") for node in module.graph.nodes), tuple(draws)
        )

    def _rewrite(self, module: fx.GraphModule) -> None:
        graph = module.graph
        holders = {node: count for node in graph.nodes if (count := count_draws(node))}
        states = {device: self._add_input(graph, device) for device in self.examples}
        sites = vars(module)["pinned_sites"] = []  # the graph only names them
        for node, count in holders.items():
            if is_checkpoint(node):
                self._enter_checkpoint(node, states)
            else:
                sites.append(self._pin(node, count, states))
        if self.streams == "eager":
            output = graph.output_node()
            output.args = ((*output.args[0], *states.values()),)  # type: ignore[misc]
        module.recompile()

    def _add_input(self, graph: fx.Graph, device: torch.device) -> fx.Node:
        inputs = graph.find_nodes(op="placeholder")
        with graph.inserting_after(inputs[-1]) if inputs else graph.inserting_before(None):
            node = graph.placeholder(f"pinned_state_{device}".replace(":", ""))
        node.meta["example_value"], node._dynamo_source = self.examples[device], None
        return node

    def _pin(self, node: fx.Node, count: int, states: dict[torch.device, fx.Node]) -> PinnedSite:
        _refuse_unless_run_once(node)
        op, device, first = name_of(node.target), _device(node), _first_draw(node)
        returns_operand = any(t is example(node) for t in tensors_in(example_arguments(node))[:1])
        writes = returns_operand or (op.endswith("_") and not op.endswith("__"))
        layouts = () if bodies_of(node) else eager_layouts(node)
        draws = range(self.draws, self.draws + count)
        site = PinnedSite(op, function_of(node), line_of(first), self.streams, device, draws, layouts, writes)
        self.draws += count
        node.op, node.target = "call_function", pinned_call
        node.args = (register(op, site), states[device], *node.args)
        if self.streams == "eager":
            users, value = list(node.users), example(node)
            node.meta["example_value"] = (value, self.examples[device])
            result, states[device] = add_items(node, range(2))
            for user in users:
                user.replace_input_with(node, result)
        return site

    def _enter_checkpoint(self, node: fx.Node, states: dict[torch.device, fx.Node]) -> None:
        body, attribute = _copied(bodies_of(node)[0]), node.all_input_nodes[0]
        attribute.target = f"pinned_{node.name}"
        node.graph.owning_module.add_module(attribute.target, body)
        self._rewrite(body)
        node.args = (*node.args, *states.values())
        if self.streams == "eager":
            results: Any = body.graph.output_node().args[0]
            node.meta["example_value"] = tuple(fx.map_arg(results, example))
            states.update(zip(states, add_items(node, range(len(results))[-len(states) :]), strict=True))


def guard_alignments(module: fx.GraphModule) -> None:
    """Recompile when an input that is drawn on comes with another alignment. Dynamo itself would not."""
    drawn_on = {
        memory_of(t)
        for node in _sites_in(module)
        for t in tensors_in(example_arguments(node))
        if t.is_cuda and not is_distributed(t)
    }
    for node in module.graph.find_nodes(op="placeholder"):
        value, source = example(node), getattr(node, "_dynamo_source", None)
        if source is not None and isinstance(value, Tensor) and memory_of(value) in drawn_on:
            condition = f".storage_offset() % {ALIGNMENT // value.itemsize} == {lead_of(value)}"
            install_guard(source.make_guard(partial(_add_guard, condition=condition)))


def _add_guard(builder: Any, guard: Any, condition: str) -> None:
    code = [builder.arg_ref(guard) + condition]
    builder.add_python_lambda_leaf_guard_to_root(code, code)
