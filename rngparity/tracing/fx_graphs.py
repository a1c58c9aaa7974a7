"""Finding, counting and exposing draws in Dynamo's graphs, which still hold them all, in program order."""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rngparity.core.draws import Exposure, Line, Site, chosen_draws, spread
from rngparity.tracing.catalogue import ATTENTIONS, RNNS, canonical, draws_with, name_of
from rngparity.tracing.decompositions import DECOMPOSITIONS
from rngparity.tracing.kernels import DrawCollector, OutOfSight, is_seeded, tensors_in

_TRANSPARENT_PACKAGES = ("", "torch", "_operator", "builtins", "math")
_OPAQUE_MODULES = ("torch.nn.init", "torch._numpy")


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def function_of(node: fx.Node) -> Callable[..., Any]:
    if node.op == "call_module":
        module: torch.nn.Module = node.graph.owning_module.get_submodule(str(node.target))
        return module
    return getattr(Tensor, node.target) if isinstance(node.target, str) else node.target


def example_arguments(node: fx.Node) -> Any:
    return fx.map_arg((node.args, node.kwargs), example)


def add_call(graph: fx.Graph, like: fx.Node, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
    """A new node with the source line of `like`, and the example value that backends expect."""
    kind = "call_method" if isinstance(target, str) else "call_function"
    node = graph.create_node(kind, target, tuple(args), dict(kwargs))
    node.meta = {key: like.meta[key] for key in ("stack_trace", "nn_module_stack") if key in like.meta}
    node.meta["example_value"] = value
    return node


def add_items(node: fx.Node, positions: range) -> list[fx.Node]:
    """New nodes for some results of a node that gives a tuple."""
    with node.graph.inserting_before(node.next):
        values = example(node)
        return [add_call(node.graph, node, operator.getitem, (node, i), {}, values[i]) for i in positions]


class _NodeWriter(TorchFunctionMode):
    """Runs calls on fake tensors, and writes each as a node."""

    def __init__(self, like: fx.Node) -> None:
        super().__init__()
        self.emitted: list[fx.Node] = []
        self._like = like
        self._nodes = {id(example(node)): node for node in like.all_input_nodes}

    def nodes_for(self, tree: Any) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, Tensor):
                return self._nodes[id(value)]
            if isinstance(value, torch.Size):
                return tuple(map(int, value))
            kinds = {torch.SymInt: int, torch.SymFloat: float}  # specialises the graph, which is harmless
            return kinds[type(value)](value) if type(value) in kinds else value

        return tree_map(convert, tree, is_leaf=lambda value: isinstance(value, torch.Size))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            return result
        is_method = getattr(Tensor, func.__name__, None) is func or "Tensor" in func.__qualname__
        target = operator.getitem if func.__name__ == "__getitem__" else func.__name__ if is_method else func
        args, kwargs = self.nodes_for((args, kwargs or {}))
        self._remember(self._emit(target, args, kwargs, result))
        return result

    def _emit(self, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        self.emitted.append(add_call(self._like.graph, self._like, target, args, kwargs, value))
        return self.emitted[-1]

    def _remember(self, node: fx.Node) -> None:
        value = example(node)
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
            return
        for position, item in enumerate(value):
            self._remember(self._emit(operator.getitem, (node, position), {}, item))


def inline(node: fx.Node, function: Callable[..., Any]) -> list[fx.Node]:
    """Put the calls of `function` in the place of `node`, and return the new nodes."""
    args, kwargs = example_arguments(node)
    writer = _NodeWriter(node)
    fake_mode = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)).fake_mode  # type: ignore[attr-defined]
    with node.graph.inserting_before(node), fake_mode, writer:
        result = function(*args, **kwargs)
    replacement = writer.nodes_for(result)
    if isinstance(replacement, fx.Node):
        node.replace_all_uses_with(replacement)
    else:
        for item in list(node.users):
            for user in list(item.users):
                picked = replacement[item.args[1]]
                user.args, user.kwargs = fx.map_arg(
                    (user.args, user.kwargs),
                    lambda n, old=item, new=picked: new if n is old else n,  # type: ignore[misc]
                )
            node.graph.erase_node(item)
    node.graph.erase_node(node)
    return writer.emitted


@dataclass(frozen=True)
class Exposed:
    """The sites of a graph in program order, each with its place among the outputs that were added."""

    sites: list[tuple[Site, int | None]]
    added: int


def is_call(node: fx.Node) -> bool:
    return node.op in ("call_function", "call_method", "call_module")


def is_draw(node: fx.Node) -> bool:
    """Whether the node is a call of the catalogue that draws, from whichever generator."""
    return node.op in ("call_function", "call_method") and draws_with(node.target, *example_arguments(node))


def is_checkpoint(node: fx.Node) -> bool:
    return name_of(node.target) == "tag_activation_checkpoint"


def bodies_of(node: fx.Node) -> list[fx.GraphModule]:
    """The subgraphs of a higher-order op. The first is the one that it runs in forward."""
    owner = node.graph.owning_module
    values = [operator.attrgetter(str(n.target))(owner) for n in node.all_input_nodes if n.op == "get_attr"]
    return [value for value in values if isinstance(value, fx.GraphModule)]


def draw_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    for node in module.graph.nodes:
        if is_draw(node):
            yield node
        for body in bodies_of(node)[:1]:
            yield from draw_nodes(body)


def _is_opaque(node: fx.Node) -> bool:
    """Whether the call may hide a draw: Dynamo has not looked inside, and the catalogue cannot tell."""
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
    return home.startswith(_OPAQUE_MODULES) or home.partition(".")[0] not in _TRANSPARENT_PACKAGES


def calls_foreign_code(module: fx.GraphModule) -> bool:
    """Whether the graph may run more than torch's own ops, as a custom op or `allow_in_graph` does."""

    def is_foreign(node: fx.Node) -> bool:
        if isinstance(node.target, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
            return not str(node.target).startswith(("aten.", "prims.", "_c10d_functional."))
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return not bodies_of(node) or any(map(calls_foreign_code, bodies_of(node)))
        return _is_opaque(node) and not is_draw(node)

    return any(map(is_foreign, module.graph.nodes))


def _draws_on_examples(node: fx.Node) -> int:
    """How many draws the call makes on its example values."""
    args, kwargs = example_arguments(node)
    tensors = [getattr(t, "_local_tensor", t) for t in tensors_in((args, kwargs, example(node)))]
    if not tensors or not hasattr(tensors[0], "fake_mode"):
        return 0
    mode = tensors[0].fake_mode
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), torch.no_grad():
        args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
        with DrawCollector() as collector, suppress(OutOfSight):
            function_of(node)(*args, **kwargs)
    return len(collector.calls)


def count_draws(node: fx.Node) -> int:
    """How many draws the node takes from default generators, those inside it included."""
    if not is_call(node):
        return 0
    if bodies := bodies_of(node):
        return max(sum(map(count_draws, body.graph.nodes)) for body in bodies)
    name = canonical(name_of(node.target))
    if _is_opaque(node) or (name in RNNS and is_draw(node)):
        return _draws_on_examples(node)
    if not is_draw(node) or node.kwargs.get("generator") is not None:
        return 0
    if "dropout" in name or name in ATTENTIONS:
        arguments = example_arguments(node)
        empty = any(statically_known_true(tensor.numel() == 0) for tensor in tensors_in(arguments))
        # The catalogue takes a symbolic rate for a real one. The graph is specialised on it anyway.
        if empty or not draws_with(name, *tree_map_only(torch.SymFloat, float, arguments)):
            return 0
    return 1


def line_of(node: fx.Node) -> Line | None:
    """The innermost, short of the function modes that the call went through."""
    trace = (node.meta.get("stack_trace") or "").partition(", in __torch_function__")
    frames = re.findall(r'File "(.*)", line (\d+)', trace[0])[: -1 if trace[1] else None]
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
    holders = [n for n in graph.nodes if is_draw(n) or any(any(draw_nodes(b)) for b in bodies_of(n)[:1])]
    wanted = chosen_draws(exposure, holders, [node for node in holders if node in live])
    sites: list[tuple[Site, int | None]] = []
    extras: list[fx.Node] = []

    if exposure.intermediates:
        returned = graph.output_node().all_input_nodes
        downstream = _downstream_of(set(holders), graph)
        extras += spread([n for n in downstream if n in live and n not in returned and _can_return(n)])

    for node in holders:
        if not is_draw(node):
            checkpoint = is_checkpoint(node) and node in wanted
            inner = expose(bodies_of(node)[0], exposure if checkpoint else None)
            sites += [(site, None if at is None else len(extras) + at) for site, at in inner.sites]
            extras += _further_results(node, inner.added)
            continue
        site, decomposition = Site(name_of(node.target)), DECOMPOSITIONS.get(canonical(name_of(node.target)))
        operands = [operand for operand in node.all_input_nodes if isinstance(example(operand), Tensor)]
        if node in wanted and exposure.decomposed and decomposition and all(map(_can_return, operands)):
            site, node = Site(site.op, decomposed=True), next(filter(is_draw, inline(node, decomposition)))
            wanted.append(node)
        if node in wanted and _can_return(node):
            sites.append((site, len(extras)))
            extras.append(node)
        else:
            sites.append((site, None))

    _append_outputs(graph, extras)
    module.recompile()
    return Exposed(sites, len(extras))


def _further_results(node: fx.Node, count: int) -> list[fx.Node]:
    """Nodes for the results that were appended to the body of a higher-order op."""
    if not count:
        return []
    results: Any = bodies_of(node)[0].graph.output_node().args[0]
    values = tuple(example(result) if isinstance(result, fx.Node) else result for result in results)
    node.meta["example_value"] = values
    items = add_items(node, range(len(values) - count, len(values)))
    with node.graph.inserting_before(items[-1].next):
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
