"""Pinning the draws of one of Dynamo's graphs, which still holds them all, in program order."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_map_only

from rngparity.pinning.common.refusals import Unpinnable, refusal
from rngparity.pinning.common.sites import ATTENTIONS, PinnedSite, layouts_of, pinned_call
from rngparity.pinning.common.substitution import DrawCollector, is_seeded
from rngparity.tracing.catalogue import CALLS, Given, canonical, name_of
from rngparity.tracing.fx_graphs import add_call, example, is_call, is_draw, line_of
from rngparity.tracing.kernels import tensors_in

_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_OPAQUE_HOMES = ("torch.nn.init", "torch._numpy")


@dataclass
class PinnedGraph:
    """Attributes:
    module: It takes one more input for each device. Under "eager" it gives one more output for each, too.
    draws: How many offsets it uses, under "philox".
    """

    module: fx.GraphModule
    devices: list[torch.device] = field(default_factory=list)
    draws: int = 0


def _bodies(node: fx.Node) -> list[fx.GraphModule]:
    owner = node.graph.owning_module
    values = [operator.attrgetter(str(n.target))(owner) for n in node.all_input_nodes if n.op == "get_attr"]
    return [value for value in values if isinstance(value, fx.GraphModule)]


def _copied(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo reads its own graph again after the backend has returned."""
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


def _function(node: fx.Node) -> Callable[..., Any]:
    if node.op == "call_module":
        module: torch.nn.Module = node.graph.owning_module.get_submodule(str(node.target))
        return module
    return getattr(Tensor, node.target) if isinstance(node.target, str) else node.target


def _examples(node: fx.Node) -> Any:
    return fx.map_arg((node.args, node.kwargs), example)


def _is_opaque(node: fx.Node) -> bool:
    """Dynamo has not looked inside, and the catalogue cannot tell."""
    if node.op != "call_function":
        return node.op == "call_module"
    if isinstance(node.target, torch._ops.OpOverloadPacket):
        return any(is_seeded(getattr(node.target, name)) for name in node.target.overloads())
    if isinstance(node.target, torch._ops.OperatorBase):
        return is_seeded(node.target)
    home = getattr(node.target, "__module__", None) or ""
    if isinstance(node.target, torch._dynamo.utils.numpy_to_tensor_wrapper):
        home = node.target.f.__module__
        return home.startswith("torch._numpy.random")
    return home.startswith(_OPAQUE_HOMES) or home.partition(".")[0] not in (
        "",
        "torch",
        "_operator",
        "builtins",
        "math",
    )


def _draws_on_examples(node: fx.Node) -> int:
    """How many draws the call makes on its example values."""
    args, kwargs = _examples(node)
    tensors = tensors_in((args, kwargs, example(node)))
    if not tensors or not hasattr(tensors[0], "fake_mode"):
        return 0
    mode = tensors[0].fake_mode
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), torch.no_grad():
        args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
        with DrawCollector() as collector:
            try:
                _function(node)(*args, **kwargs)
            except Unpinnable:
                return len(collector.calls)
    return len(collector.calls)


def _count(node: fx.Node) -> int:
    """How many draws the node makes."""
    if not is_call(node):
        return 0
    if bodies := _bodies(node):
        return max(sum(map(_count, body.graph.nodes)) for body in bodies)
    name = canonical(name_of(node.target))
    if _is_opaque(node) or (name in _RNNS and is_draw(node)):
        return _draws_on_examples(node)
    if not is_draw(node) or node.kwargs.get("generator") is not None:
        return 0
    if "dropout" in name or name in ATTENTIONS:
        empty = any(statically_known_true(tensor.numel() == 0) for tensor in tensors_in(_examples(node)))
        return int(not empty and _is_active(node, name))
    return 1


def _is_active(node: fx.Node, name: str) -> bool:
    """The catalogue takes a symbolic rate for a real one. The graph is specialised on it anyway."""
    return CALLS[name].active(Given(*tree_map_only(torch.SymFloat, float, _examples(node))))


def _device(node: fx.Node) -> torch.device:
    draw = _first_draw(node)
    return tensors_in((example(draw), _examples(draw)))[0].device


def _is_checkpoint(node: fx.Node) -> bool:
    return name_of(node.target) == "tag_activation_checkpoint"


def _sites_in(module: fx.GraphModule) -> list[fx.Node]:
    found = [node for node in module.graph.nodes if _count(node)]
    return [site for n in found for site in (_sites_in(_bodies(n)[0]) if _is_checkpoint(n) else [n])]


def _first_draw(node: fx.Node) -> fx.Node:
    inner = [n for body in _bodies(node) for n in body.graph.nodes if _count(n)]
    return _first_draw(inner[0]) if inner else node


def _refuse_unless_run_once(node: fx.Node) -> None:
    """A higher-order op that only calls its first body is pinned like any composite."""
    bodies, name = _bodies(node), name_of(node.target)
    if name == "autograd_function_apply":
        drawn = [inner for body in bodies[1:] for inner in body.graph.nodes if _count(inner)]
        reason = "it is made in the backward pass of an autograd.Function, after the pinned call"
    else:
        drawn = [node] * (bool(bodies) and not name.startswith(("wrap", "tag_activation")))
        reason = f"it lies inside {name}; make the draw outside, and pass it in"
    for culprit in map(_first_draw, drawn):
        raise refusal(name_of(culprit.target), line_of(culprit), reason)


class _Rewriter:
    def __init__(self, streams: str, states: dict[torch.device, Tensor]) -> None:
        self.streams, self.examples, self.draws = streams, states, 0

    def rewrite(self, module: fx.GraphModule) -> None:
        graph = module.graph
        holders = {node: count for node in graph.nodes if (count := _count(node))}
        states = {device: self._add_input(graph, device) for device in self.examples}
        for node, count in holders.items():
            if _is_checkpoint(node):
                self._enter_checkpoint(node, states)
            else:
                self._pin(node, count, states)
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

    def _pin(self, node: fx.Node, count: int, states: dict[torch.device, fx.Node]) -> None:
        _refuse_unless_run_once(node)
        op, device, first = name_of(node.target), _device(node), _first_draw(node)
        writes = (op.endswith("_") and not op.endswith("__")) or _is_told_inplace(node)
        layouts = () if _bodies(node) else layouts_of(*_examples(node))
        draws = range(self.draws, self.draws + count)
        site = PinnedSite(op, _function(node), line_of(first), self.streams, device, draws, layouts, writes)
        self.draws += count
        node.op, node.target, node.args = (
            "call_function",
            pinned_call,
            (site.register(), states[device], *node.args),
        )
        if self.streams == "eager":
            users, value = list(node.users), example(node)
            node.meta["example_value"] = (value, self.examples[device])
            result, states[device] = _items(node, range(2))
            for user in users:
                user.replace_input_with(node, result)

    def _enter_checkpoint(self, node: fx.Node, states: dict[torch.device, fx.Node]) -> None:
        body, attribute = _copied(_bodies(node)[0]), node.all_input_nodes[0]
        attribute.target = f"pinned_{node.name}"
        node.graph.owning_module.add_module(attribute.target, body)
        self.rewrite(body)
        node.args = (*node.args, *states.values())
        if self.streams == "eager":
            results: Any = body.graph.output_node().args[0]
            node.meta["example_value"] = tuple(fx.map_arg(results, example))
            states.update(zip(states, _items(node, range(len(results))[-len(states) :]), strict=True))


def _is_told_inplace(node: fx.Node) -> bool:
    tensors = tensors_in(_examples(node))
    return bool(tensors) and tensors[0] is example(node)


def _items(node: fx.Node, positions: range) -> list[fx.Node]:
    with node.graph.inserting_before(node.next):
        return [
            add_call(node.graph, node, operator.getitem, (node, i), {}, example(node)[i]) for i in positions
        ]


def pin_graph(
    module: fx.GraphModule, streams: str, fake_state: Callable[[torch.device], Tensor]
) -> PinnedGraph:
    devices = list(dict.fromkeys(map(_device, _sites_in(module))))
    if not devices:
        return PinnedGraph(module)
    rewriter, copy = _Rewriter(streams, {device: fake_state(device) for device in devices}), _copied(module)
    rewriter.rewrite(copy)
    return PinnedGraph(copy, devices, rewriter.draws)
