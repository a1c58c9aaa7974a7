"""A `torch.compile` backend that pins each graph, and hands it on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext

from rngparity.compat.inductor_cache import key_by_donations
from rngparity.compat.patches import patched
from rngparity.core.errors import PinError, UsageError
from rngparity.pinning.common.rows.batch_part import WHOLE
from rngparity.pinning.common.rows.following import is_watching
from rngparity.pinning.common.sites import Layouts
from rngparity.pinning.dynamo.compiled_graphs import CompiledGraph
from rngparity.pinning.dynamo.graphs import PinnedGraph, guard_alignments
from rngparity.pinning.dynamo.layouts import eager_layouts, note_eager_layouts
from rngparity.pinning.dynamo.row_plans import Planner
from rngparity.pinning.dynamo.settings import refuse_seeding
from rngparity.pinning.dynamo.single_graphs import function_wholly_in
from rngparity.tracing.catalogue import name_of
from rngparity.tracing.fx_graphs import count_draws, example
from rngparity.tracing.kernels import default_generator, tensors_in

Backend = Callable[..., Callable[..., Any]]
_CPU = torch.device("cpu")


def wrapped_backends(backend: Any) -> Iterator[Any]:
    """The backend and those that it wraps, outermost first."""
    while backend is not None:
        yield backend
        inner = getattr(getattr(backend, "__self__", backend), "__dict__", {})  # DDPOptimizer's is a method
        backend = next(
            filter(None, map(inner.get, ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn"))),
            None,
        )


def is_traced_by_dynamo() -> bool:
    """Unlike `torch.compiler.is_dynamo_compiling`, it holds in a function that Dynamo runs as it traces."""
    try:
        return InstructionTranslator.current_tx() is not None
    except AttributeError:
        return False


def streams_being_traced() -> str | None:
    """The streams of the pinning backend for which Dynamo is tracing now, if that takes in other pins."""
    if not is_traced_by_dynamo():
        return None
    backends = wrapped_backends(InstructionTranslator.current_tx().output.compiler_fn)
    return next(
        (each.streams for each in backends if isinstance(each, PinningBackend) and each.inlines), None
    )


class PinningBackend:
    """Pins each graph for `inner`. Dynamo shares a function's graphs between backends that are equal.

    Attributes:
        sees_calls: `pin` wraps each call, so graph breaks do no harm.
        inlines: Pinned functions that the program calls become part of its graphs.
        is_shared: Otherwise it equals no other.
        is_borrowed: `inner` is that of a part which the user has compiled, inside a pinned program.
    """

    def __init__(
        self,
        inner: Backend,
        streams: str,
        *,
        sees_calls: bool,
        inlines: bool = True,
        is_shared: bool = False,
        is_borrowed: bool = False,
    ) -> None:
        self.inner, self.streams, self.sees_calls = inner, streams, sees_calls
        self.inlines, self.is_borrowed = inlines, is_borrowed
        self._kind = streams, sees_calls, inlines, is_borrowed, None if is_shared else object()
        self.__name__ = f"rngparity_{streams}_{getattr(inner, 'compiler_name', name_of(inner))}"
        for name in ("reset", "backend_ctx_ctor", "get_compiler_config"):
            if hasattr(inner, name):
                setattr(self, name, getattr(inner, name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PinningBackend) and (self._kind, self.inner) == (other._kind, other.inner)

    def __hash__(self) -> int:
        return hash(self._kind)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
        needs_one_graph = self.streams == "philox" and not self.sees_calls
        if needs_one_graph and not InstructionTranslator.current_tx().one_graph:
            raise UsageError(
                "a backend sees graphs, not calls, so with streams='philox' it needs fullgraph=True; "
                "rngparity.pin takes functions with graph breaks"
            )
        if needs_one_graph and TracingContext.get().ddp_optimizer_ctx is not None:
            raise PinError("DDPOptimizer splits the graph, and each part would take a key: use rngparity.pin")
        refuse_seeding(module)
        import_module("rngparity.pinning.dynamo.inductor")
        key_by_donations()
        # nvFuser takes the key as a number, and reading it off a GPU would wait for the GPU.
        on_host = any(type(backend).__name__ == "ThunderCompiler" for backend in wrapped_backends(self.inner))
        if on_host:
            import_module("rngparity.pinning.thunder.rewriting")
        examples = [value for node in module.graph.nodes for value in tensors_in(example(node))]
        states: list[Tensor] = []
        planner = Planner(module) if self.streams == "philox" and is_watching() and not on_host else None
        spans = len(WHOLE) * sum(map(count_draws, module.graph.nodes)) if planner else 0

        def fake_state(device: torch.device) -> Tensor:
            if self.streams == "eager":
                states.append(default_generator(device).get_state())
            else:
                states.append(torch.zeros(2 + spans, dtype=torch.int64, device=_CPU if on_host else device))
            return _static_fake(states[-1], examples)

        whole_of = None if planner else function_wholly_in(module)
        layouts: Layouts = ()
        if self.streams == "eager":
            guard_alignments(module)
            note_eager_layouts(module, ends_in_break=whole_of is None)
            layouts = eager_layouts(module.graph.output_node())
        pinned = PinnedGraph(module, self.streams, fake_state)
        compile_graph = self.inner
        if options:
            mode, dynamic = options.get("mode"), getattr(self.inner, "dynamic", None)
            compile_graph = _configured(self.inner, mode, options.get("options"), dynamic)
        compiled = compile_graph(pinned.module, [*inputs, *states])
        devices = list(dict.fromkeys([_CPU, *(t.device for t in examples if t.is_cuda)]))
        state_devices = [state.device for state in states]
        return CompiledGraph(
            module, pinned, compiled, state_devices, devices, self.is_borrowed, planner, whole_of, layouts
        )


def _configured(inner: Any, mode: Any, options: Any, dynamic: Any) -> Backend:
    if isinstance(inner, torch._TorchCompileInductorWrapper):
        return torch._TorchCompileInductorWrapper(mode, options, dynamic)
    return torch._TorchCompileWrapper(inner, mode, options, dynamic)


def backend_of_pin(inner: Backend, streams: str, *, is_step: bool, is_shared: bool) -> PinningBackend:
    inlines = not is_step or streams == "eager"
    return PinningBackend(inner, streams, sees_calls=True, inlines=inlines, is_shared=is_shared)


def bare_backend(backend: str | Backend, streams: str) -> PinningBackend:
    is_inductor = backend == "inductor"
    inner = torch._TorchCompileInductorWrapper(None, None, None) if is_inductor else lookup_backend(backend)
    return PinningBackend(inner, streams, sees_calls=False, is_shared=True)


def _static_fake(state: Tensor, examples: list[Tensor]) -> Tensor:
    """The state as an example value. The backend's fake mode sees it too, or its size would be symbolic."""
    context = TracingContext.get()
    assert context.fake_mode is not None
    state.backends_fake = context.fake_mode.from_tensor(state, static_shapes=True)  # type: ignore[attr-defined]
    mode = next((t.fake_mode for t in examples if hasattr(t, "fake_mode")), context.fake_mode)
    return mode.from_tensor(state, static_shapes=True)


@contextmanager
def pinning_compiles(
    streams: str, *, is_step: bool = False, is_shared: bool = False
) -> Iterator[list[PinningBackend]]:
    """Pin each `torch.compile` that this thread calls in the block, whatever its backend."""
    made: list[PinningBackend] = []

    def optimize_pinned(optimize: Any, /, backend: Any = "inductor", **options: Any) -> Any:
        made.append(backend_of_pin(lookup_backend(backend), streams, is_step=is_step, is_shared=is_shared))
        return optimize(made[-1], **options | ({"nopython": False} if is_step else {}))

    with patched(torch._dynamo, "optimize", optimize_pinned):
        yield made
