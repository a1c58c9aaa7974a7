"""A `torch.compile` backend that pins each graph, and hands it to another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch.utils._pytree import tree_map_only

from rngparity.compat.patches import patched
from rngparity.core.errors import UsageError
from rngparity.pinning.common import keys
from rngparity.pinning.common.loose_draws import paused
from rngparity.pinning.common.refusals import without_draws
from rngparity.pinning.dynamo.rewriting import PinnedGraph, pin_graph
from rngparity.tracing.catalogue import name_of
from rngparity.tracing.fx_graphs import example, line_of
from rngparity.tracing.kernels import default_generator, state_bytes, tensors_in

Backend = Callable[..., Callable[..., Any]]
_CPU = torch.device("cpu")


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

        pinned = pin_graph(module, self.streams, fake_state)
        compile_graph = self.inner
        if options:
            mode, dynamic = options.get("mode"), getattr(self.inner, "dynamic", None)
            compile_graph = _configured(self.inner, mode, options.get("options"), dynamic)
        compiled = compile_graph(pinned.module, [*inputs, *states])
        devices = dict.fromkeys([_CPU, *(t.device for t in examples if t.is_cuda)])
        own, unchecked = list(map(default_generator, pinned.devices)), list(map(default_generator, devices))
        return _CompiledGraph(pinned, compiled, self.streams, [s.device for s in states], own, unchecked)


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
    streams: str
    state_devices: list[torch.device]
    generators: list[torch.Generator]
    unchecked: list[torch.Generator]

    def named_children(self) -> Any:
        return self.compiled.named_children()

    def __call__(self, *args: Any) -> Any:
        if self.streams == "philox":
            with paused():
                state = keys.state_for(self.pinned.draws)
                states = [state.to(device, non_blocking=True) for device in self.state_devices]
                return self._run(args, states)
        results = self._run(args, [generator.get_state() for generator in self.generators])
        own = len(results) - len(self.generators)
        for generator, state in zip(self.generators, results[own:], strict=True):
            generator.set_state(state)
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
