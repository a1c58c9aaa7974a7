"""A `torch.compile` backend that pins each graph, which still holds all its draws, and hands it on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.guards import install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch.utils._pytree import tree_map_only

from rngparity.compat.patches import patched
from rngparity.core.errors import UsageError
from rngparity.generators.cuda import quiet_alias
from rngparity.pinning.common import keys
from rngparity.pinning.common.eager_stream import lead_of
from rngparity.pinning.common.loose_draws import paused
from rngparity.pinning.common.refusals import refusal, refuse_under_capture, without_draws
from rngparity.pinning.common.sites import PinnedSite, layouts_of, pinned_call, register
from rngparity.tracing.catalogue import name_of
from rngparity.tracing.flow import memory_of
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
from rngparity.tracing.kernels import ALIGNMENT, default_generator, state_bytes, tensors_in

Backend = Callable[..., Callable[..., Any]]
_CPU = torch.device("cpu")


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
        self.streams, self.examples = streams, {device: fake_state(device) for device in self.devices}
        self.module, self.draws = _copied(module) if self.devices else module, 0
        if self.devices:
            self._rewrite(self.module)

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
        layouts = () if bodies_of(node) else layouts_of(*example_arguments(node))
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


def _wrapped(backend: Any) -> Iterator[Any]:
    """The backend and those that it wraps, outermost first."""
    while backend is not None:
        yield backend
        inner = getattr(backend, "__dict__", {})
        backend = inner.get("_torchdynamo_orig_backend") or inner.get("compiler_fn")


def streams_being_traced() -> str | None:
    """The streams of the pinning backend for which Dynamo is tracing now, if any."""
    try:
        backends = _wrapped(InstructionTranslator.current_tx().output.compiler_fn)
    except AttributeError:
        return None
    return next((backend.streams for backend in backends if isinstance(backend, PinningBackend)), None)


class PinningBackend:
    """Pins each graph for `inner`. If it `sees_calls`, `pin` wraps each call, so graph breaks do no harm."""

    def __init__(self, inner: Backend, streams: str, *, sees_calls: bool) -> None:
        self.inner, self.streams, self.sees_calls = inner, streams, sees_calls
        self.__name__ = f"rngparity_{streams}_{getattr(inner, 'compiler_name', name_of(inner))}"
        for name in ("reset", "backend_ctx_ctor", "get_compiler_config"):
            if hasattr(inner, name):
                setattr(self, name, getattr(inner, name))

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
        needs_one_graph = self.streams == "philox" and not self.sees_calls
        if needs_one_graph and not InstructionTranslator.current_tx().one_graph:
            raise UsageError(
                "a backend sees graphs, not calls, so with streams='philox' it needs fullgraph=True; "
                "rngparity.pin takes functions with graph breaks"
            )
        import_module("rngparity.pinning.dynamo.inductor")
        # nvFuser takes the key as a number, and reading it off a GPU would wait for the GPU.
        on_host = any(type(backend).__name__ == "ThunderCompiler" for backend in _wrapped(self.inner))
        if on_host:
            import_module("rngparity.pinning.thunder.rewriting")
        examples = [value for node in module.graph.nodes for value in tensors_in(example(node))]
        states: list[Tensor] = []

        def fake_state(device: torch.device) -> Tensor:
            if self.streams == "eager":
                states.append(default_generator(device).get_state())
            else:
                states.append(torch.zeros(2, dtype=torch.int64, device=_CPU if on_host else device))
            return _static_fake(states[-1], examples)

        if self.streams == "eager":
            _guard_alignments(module)
        pinned = PinnedGraph(module, self.streams, fake_state)
        compile_graph = self.inner
        if options:
            mode, dynamic = options.get("mode"), getattr(self.inner, "dynamic", None)
            compile_graph = _configured(self.inner, mode, options.get("options"), dynamic)
        compiled = compile_graph(pinned.module, [*inputs, *states])
        devices = dict.fromkeys([_CPU, *(t.device for t in examples if t.is_cuda)])
        own, unchecked = list(map(default_generator, pinned.devices)), list(map(default_generator, devices))
        return _CompiledGraph(pinned, compiled, [s.device for s in states], own, unchecked)


def _guard_alignments(module: fx.GraphModule) -> None:
    """Recompile when an input that is drawn on comes with another alignment. Dynamo itself would not."""
    drawn_on = {
        memory_of(t) for node in _sites_in(module) for t in tensors_in(example_arguments(node)) if t.is_cuda
    }
    for node in module.graph.find_nodes(op="placeholder"):
        value, source = example(node), getattr(node, "_dynamo_source", None)
        if source is not None and isinstance(value, Tensor) and memory_of(value) in drawn_on:
            condition = f".storage_offset() % {ALIGNMENT // value.itemsize} == {lead_of(value)}"
            install_guard(source.make_guard(partial(_add_guard, condition=condition)))


def _add_guard(builder: Any, guard: Any, condition: str) -> None:
    code = [builder.arg_ref(guard) + condition]
    builder.add_python_lambda_leaf_guard_to_root(code, code)


def _configured(inner: Any, mode: Any, options: Any, dynamic: Any) -> Backend:
    if isinstance(inner, torch._TorchCompileInductorWrapper):
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(inner, mode, options, dynamic)


def bare_backend(backend: str | Backend, streams: str) -> PinningBackend:
    is_inductor = backend == "inductor"
    inner = torch._TorchCompileInductorWrapper(None, None, None) if is_inductor else lookup_backend(backend)
    return PinningBackend(inner, streams, sees_calls=False)


def _static_fake(state: Tensor, examples: list[Tensor]) -> Tensor:
    """The state as an example value. The backend's fake mode sees it too, or its size would be symbolic."""
    context = TracingContext.get()
    assert context.fake_mode is not None
    state.backends_fake = context.fake_mode.from_tensor(state, static_shapes=True)  # type: ignore[attr-defined]
    mode = next((t.fake_mode for t in examples if hasattr(t, "fake_mode")), context.fake_mode)
    return mode.from_tensor(state, static_shapes=True)


@dataclass(eq=False)
class _CompiledGraph:
    """Gives a compiled graph its states, and under "eager" puts the last ones back in their generators.

    Attributes:
        unchecked: The generators that the first run must leave alone.
    """

    pinned: PinnedGraph
    compiled: Any
    state_devices: list[torch.device]
    generators: list[torch.Generator]
    unchecked: list[torch.Generator]

    def named_children(self) -> Any:
        return self.compiled.named_children()

    def __call__(self, *args: Any) -> Any:
        if self.pinned.streams == "philox":
            with paused():
                state = keys.state_for(self.pinned.draws, self.pinned.devices)
                states = [state.to(device, non_blocking=True) for device in self.state_devices]
                return self._run(args, states)
        refuse_under_capture()
        results = self._run(args, [generator.get_state() for generator in self.generators])
        own = len(results) - len(self.generators)
        for generator, state in zip(self.generators, results[own:], strict=True):
            quiet_alias(generator).set_state(state)
        return results[:own]

    def _run(self, args: tuple[Any, ...], states: list[Tensor]) -> Any:
        if not self.unchecked:
            return self.compiled(*args, *states)
        # Pinned draws leave the generators alone. If one moves in the first run, a draw was missed.
        before = list(map(state_bytes, self.unchecked))
        results = self.compiled(*args, *states)
        if list(map(state_bytes, self.unchecked)) != before:
            self._find_missed_draw(args, states)
        self.unchecked = []
        return results

    def _find_missed_draw(self, args: tuple[Any, ...], states: list[Tensor]) -> None:
        generators = self.unchecked

        class Search(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                run = partial(super().run_node, node)
                return without_draws(run, generators, name_of(node.target), partial(line_of, node))

        search = Search(self.pinned.module)
        search.extra_traceback = False
        search.run(*tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), args), *states)


@contextmanager
def pinning_compiles(streams: str) -> Iterator[list[PinningBackend]]:
    """Pin each `torch.compile` that this thread calls in the block, whatever its backend."""
    made: list[PinningBackend] = []

    def optimize_pinned(optimize: Any, /, backend: Any = "inductor", **options: Any) -> Any:
        made.append(PinningBackend(lookup_backend(backend), streams, sees_calls=True))
        return optimize(made[-1], **options)

    with patched(torch._dynamo, "optimize", optimize_pinned):
        yield made
