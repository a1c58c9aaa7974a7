"""Intercepting the ATen kernels that draw. Uses private torch names: dispatch modes and op schemas."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rngparity.core.blame import own_code
from rngparity.tracing.catalogue import KERNELS, NEVER_DRAW, RandomKernel, canonical, name_of


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    torch.cuda.init()
    return torch.cuda.default_generators[index]


def same_generator(a: Any, b: Any) -> bool:
    """The dispatcher hands out a new Python object for the same torch generator."""
    both_torchs = isinstance(a, torch.Generator) and isinstance(b, torch.Generator)
    return bool(a._cdata == b._cdata) if both_torchs else a is b


def state_bytes(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


@dataclass(frozen=True)
class KernelCall:
    """One call of a kernel that may draw."""

    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return canonical(name_of(self.op))

    @property
    def kernel(self) -> RandomKernel:
        # A custom op that draws inside is as opaque as fused attention.
        known = KERNELS.get(self.name) if self.op.namespace == "aten" else None
        return known or RandomKernel("hidden", reads_self=True)

    @property
    def arguments(self) -> dict[str, Any]:
        """Every argument by name, defaults included."""
        schema = self.op._schema.arguments
        defaults = {a.name: a.default_value for a in schema if a.has_default_value()}
        return defaults | {a.name: value for a, value in zip(schema, self.args, strict=False)} | self.kwargs

    @property
    def reads_self(self) -> bool:
        return self.kernel.reads_self and not (self.name == "bernoulli" and "p" in self.arguments)

    @property
    def device(self) -> torch.device:
        tensors = tensors_in((self.args, self.kwargs))
        return torch.device(self.kwargs.get("device") or (tensors[0].device if tensors else "cpu"))

    @property
    def generator(self) -> torch.Generator:
        given: torch.Generator | None = self.arguments.get("generator")
        return given or default_generator(self.device)

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def detached(self) -> "KernelCall":
        """A copy that can be run again, whatever becomes of the program's tensors."""

        def copy(tensor: Tensor) -> Tensor:
            return tensor.detach().clone()

        return KernelCall(self.op, *tree_map_only(Tensor, copy, (self.args, self.kwargs)))

    def stream(self, result: Any) -> Tensor | None:
        """The tensor that holds the call's numbers, if they leave the kernel."""
        if self.kernel.family == "hidden":
            return None
        stream: Tensor = result[1] if isinstance(result, tuple) else result
        return self.args[1] if self.kernel.family == "slopes" and stream is result else stream

    def overwrite(self, result: Any, numbers: Tensor, operand: Tensor | None) -> None:
        """Make `result` what it would be had the kernel drawn `numbers`; `operand` is its former input."""
        stream = self.stream(result)
        assert stream is not None
        stream.copy_(numbers)
        output = result[0] if isinstance(result, tuple) else result
        if operand is None or output is stream:
            return
        if self.kernel.family == "slopes":
            stream.masked_fill_(operand > 0, 1)
            output.copy_(operand * stream)
        else:
            output.copy_(operand * stream / self.keep_probability)

    @property
    def keep_probability(self) -> Any:
        """For a mask, the chance of a one."""
        arguments = self.arguments
        p: Any = arguments.get("p", arguments.get("self"))
        return 1 - p if self.name == "native_dropout" else p


@dataclass(frozen=True)
class KernelDraw:
    """A kernel call that did draw, with its result and its generator's state before."""

    call: KernelCall
    result: Any
    before: bytes
    operand: Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        stream = self.call.stream(self.result)
        shown = tensors_in(self.result) if stream is None else [stream]
        return tuple(shown[0].shape) if shown else ()


def _may_draw(op: Any) -> bool:
    if not isinstance(op, OpOverload):
        return False
    if op.namespace != "aten":
        return op.namespace not in ("prim", "profiler")
    seeded = torch.Tag.nondeterministic_seeded in op.tags
    return seeded and canonical(name_of(op)) not in NEVER_DRAW


class Interceptor(TorchDispatchMode):
    """Calls `on_draw` after each kernel that drew. It may rewrite the result in place."""

    supports_higher_order_operators = True

    def __init__(self, on_draw: Callable[[KernelDraw], None]) -> None:
        super().__init__()
        self._on_draw = on_draw

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else torch.compile would run the function eagerly, now and afterwards

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = KernelCall(op, args, kwargs or {})
        if not _may_draw(op):
            return call.run()
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # inference mode shows composites whole
                return op.decompose(*args, **call.kwargs)
        generator = call.generator
        before = state_bytes(generator)
        overwrites_operand = call.kernel.family == "slopes" and op._schema.is_mutable
        operand = args[0].clone() if overwrites_operand else args[0] if args else None
        result = call.run()
        draw = KernelDraw(call, result, before, operand if isinstance(operand, Tensor) else None)
        empty = call.kernel.family != "hidden" and 0 in draw.shape
        if empty or state_bytes(generator) != before:
            with own_code():
                self._on_draw(draw)
        return result


OnStream = Callable[[KernelCall, Tensor | None], None]


class _Watcher(threading.local):
    on_stream: OnStream | None = None


_watcher = _Watcher()


@contextmanager
def watching_streams(on_stream: OnStream) -> Iterator[None]:
    """Tell `on_stream` of the numbers of each draw that runs in the block, by a kernel or announced."""
    outer, _watcher.on_stream = _watcher.on_stream, on_stream
    try:
        with Interceptor(lambda event: on_stream(event.call, event.call.stream(event.result))):
            yield
    finally:
        _watcher.on_stream = outer


def announce_stream(call: KernelCall, stream: Tensor) -> None:
    """For whoever makes a draw in the place of its kernel, as a Philox pin does."""
    if _watcher.on_stream is not None:
        _watcher.on_stream(call, stream)
