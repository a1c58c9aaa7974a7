"""Finding the ATen kernels that draw, as they run on real or fake tensors."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rngparity.core.blame import own_code
from rngparity.tracing import fused_attention
from rngparity.tracing.catalogue import KERNELS, NEVER_DRAW, RandomKernel, canonical, name_of


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def wraps_local_tensors(types: Iterable[type]) -> bool:
    """A mode that gives such an op back, as `NotImplemented`, gets the ops on this rank's own tensors."""
    return any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types)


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
    with torch._C._DisableTorchDispatch():  # selective checkpointing counts the ops that it sees
        return generator.get_state().numpy().tobytes()


def state_from(octets: bytes) -> Tensor:
    """The inverse of `state_bytes`."""
    return torch.frombuffer(bytearray(octets), dtype=torch.uint8)


ALIGNMENT = 16
"""In bytes. CUDA's kernels take another path, or refuse, where an address is no multiple of it."""


def _copy_for_kernel(tensor: Tensor) -> Tensor:
    """On CUDA the copy has the gaps and the alignment of the original, which decide how a kernel draws."""
    if not tensor.is_cuda or type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.numel():
        return tensor.detach().clone()
    lead = tensor.storage_offset() % (ALIGNMENT // tensor.itemsize)
    span = lead + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.detach().as_strided((span,), (1,), tensor.storage_offset() - lead).clone()
    return memory.as_strided(tensor.shape, tensor.stride(), lead)


@lru_cache(1024)  # reading a default from a schema takes longer than a small kernel
def _parameters_of(op: OpOverload) -> tuple[list[str], dict[str, Any]]:
    schema = op._schema.arguments
    return [a.name for a in schema], {a.name: a.default_value for a in schema if a.has_default_value()}


@lru_cache(1024)
def _kernel_name(op: OpOverload) -> str:
    return canonical(name_of(op))


@dataclass(frozen=True)
class KernelCall:
    """One call of a kernel that may draw."""

    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return _kernel_name(self.op)

    @property
    def kernel(self) -> RandomKernel:
        # A custom op that draws inside is as opaque as fused attention.
        known = KERNELS.get(self.name) if self.op.namespace == "aten" else None
        return known or RandomKernel("hidden", reads_self=True)

    @property
    def arguments(self) -> dict[str, Any]:
        """Every argument by name, defaults included."""
        names, defaults = _parameters_of(self.op)
        return defaults | dict(zip(names, self.args, strict=False)) | self.kwargs

    @property
    def reads_self(self) -> bool:
        return self.kernel.reads_self and not (self.name == "bernoulli" and "p" in self.arguments)

    @property
    def device(self) -> torch.device:
        if device := self.kwargs.get("device"):
            return torch.device(device)
        starts_with_tensor = self.args and isinstance(self.args[0], Tensor)  # this spares a walk
        tensors = self.args if starts_with_tensor else tensors_in((self.args, self.kwargs))
        return tensors[0].device if tensors else torch.device("cpu")

    @property
    def generator(self) -> torch.Generator:
        given: torch.Generator | None = self.arguments.get("generator")
        return given or default_generator(self.device)

    @property
    def written(self) -> list[str]:
        """The names of the arguments that it writes to."""
        return [a.name for a in self.op._schema.arguments if a.alias_info and a.alias_info.is_write]

    @property
    def uses_default_generator(self) -> bool:
        """Whether a seeded kernel takes from a default generator with these arguments."""
        a = self.arguments
        if self.device.type == "meta":
            return False
        if self.op.namespace == "aten":
            if any(a.get(name) is False for name in ("train", "training")):
                return False
            if any(a.get(name) == 0 for name in ("dropout", "dropout_p")):
                return False
            if self.name == "native_dropout" and isinstance(size := a["input"].numel(), int) and not size:
                return False
        return a.get("generator") is None or same_generator(a["generator"], default_generator(self.device))

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def detached(self) -> "KernelCall":
        """A copy that can be run again, whatever becomes of the program's tensors."""
        args, kwargs = tree_map_only(Tensor, _copy_for_kernel, (self.args, self.kwargs))
        return KernelCall(self.op, args, kwargs)

    def stream(self, result: Any) -> Tensor | None:
        """The tensor that holds the call's numbers, if they can be had."""
        if self.kernel.family == "hidden":
            return None
        if self.kernel.family == "attention":
            return fused_attention.mask_of(self.op, self.arguments, result)
        stream: Tensor = result[1] if isinstance(result, tuple) else result
        return self.args[1] if self.kernel.family == "slopes" and stream is result else stream

    def overwrite(self, result: Any, numbers: Tensor, operand: Tensor | None) -> None:
        """Make `result` what it would be had the kernel drawn `numbers`; `operand` is its former input."""
        if self.kernel.family == "attention":
            fused_attention.recompute(self.op, self.arguments, result, numbers)
            return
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
        p: Any = arguments.get("p", arguments.get("dropout_p", arguments.get("self")))
        return 1 - p if self.name == "native_dropout" or "dropout_p" in arguments else p


@dataclass(frozen=True)
class KernelDraw:
    """A kernel call that did draw, with its result and its generator's state before."""

    call: KernelCall
    result: Any
    before: bytes
    operand: Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.call.kernel.family == "attention":
            return fused_attention.mask_shape(self.call.arguments)
        stream = self.call.stream(self.result)
        shown = tensors_in(self.result) if stream is None else [stream]
        return tuple(shown[0].shape) if shown else ()


@lru_cache(4096)  # reading an op's tags takes longer than a small kernel
def is_seeded(op: Any) -> bool:
    """Whether torch tags the op as one that draws, and rightly so."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return is_tagged and canonical(name_of(op)) not in NEVER_DRAW


def is_custom(op: Any) -> bool:
    """Whether the op is none of torch's own kernels, and so may draw with no tag to say so."""
    return op.namespace not in ("aten", "prim", "profiler")


def _python_kernel(call: KernelCall) -> torch._C.DispatchKey | None:
    """For a `torch.library.custom_op` on ordinary tensors of one device, the key of its function."""
    if call.op.name() not in OPDEFS:
        return None
    tensors = tensors_in(call.arguments)
    if any(type(t) not in (Tensor, torch.nn.Parameter) or t.layout != torch.strided for t in tensors):
        return None
    devices = {t.device.type for t in tensors} or {torch.device(call.arguments.get("device") or "cpu").type}
    keys = {"cpu": torch._C.DispatchKey.CPU, "cuda": torch._C.DispatchKey.CUDA}
    return keys.get(devices.pop()) if len(devices) == 1 else None


class OutOfSight(Exception):
    """A higher-order op hides its kernels from a `DrawMode`."""


class DrawMode(TorchDispatchMode):
    """Hands each kernel that draws to `draw`, and every other op to `other`."""

    supports_higher_order_operators = True
    sees_dtensors = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else torch.compile would run the function eagerly, now and afterwards

    def may_draw(self, op: Any) -> bool:
        return is_seeded(op)

    def draws(self, call: KernelCall) -> bool:
        return call.uses_default_generator

    def draw(self, call: KernelCall) -> Any:
        raise NotImplementedError

    def other(self, call: KernelCall) -> Any:
        if isinstance(call.op, HigherOrderOperator):
            raise OutOfSight(f"it lies inside {call.op.name()}")
        return call.run()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.sees_dtensors and wraps_local_tensors(types):
            return NotImplemented
        call = KernelCall(op, args, kwargs or {})
        if not self.may_draw(op):
            return self.other(call)
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # inference mode shows composites whole
                return op.decompose(*args, **call.kwargs)
        return self.draw(call) if self.draws(call) else call.run()


class DrawCollector(DrawMode):
    """Notes the draws from default generators, and leaves them as they are."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[KernelCall] = []

    def draw(self, call: KernelCall) -> Any:
        self.calls.append(call)
        return call.run()


def every_op(op: OpOverload) -> bool:
    return True


class Interceptor(DrawMode):
    """Calls `on_draw` after each kernel that moved any generator. It may rewrite the result in place.

    Args:
        enters: Whether to look inside a custom op, so that its draws are those of the kernels that it calls.

    Attributes:
        hosts: The custom ops inside which a kernel drew.
    """

    sees_dtensors = False

    def __init__(
        self, on_draw: Callable[[KernelDraw], None], enters: Callable[[OpOverload], bool] = lambda op: False
    ) -> None:
        super().__init__()
        self.hosts: set[OpOverload] = set()
        self._on_draw, self._enters = on_draw, enters
        self._count = 0

    def may_draw(self, op: Any) -> bool:
        return isinstance(op, OpOverload) and (is_seeded(op) or is_custom(op))

    def draws(self, call: KernelCall) -> bool:
        return True  # the generator will tell

    def other(self, call: KernelCall) -> Any:
        return call.run()

    def draw(self, call: KernelCall) -> Any:
        if self._enters(call.op) and (key := _python_kernel(call)) is not None:
            return self._run_inside(call, key)
        return self.run_drawing(call)

    def _run_inside(self, call: KernelCall, key: torch._C.DispatchKey) -> Any:
        before, count = state_bytes(call.generator), self._count
        with self:
            result = call.op.redispatch(torch._C.DispatchKeySet(key), *call.args, **call.kwargs)
        if self._count != count:
            self.hosts.add(call.op)
        elif state_bytes(call.generator) != before:  # it took from the generator by other means
            self._report(KernelDraw(call, result, before, None))
        return result

    def _report(self, draw: KernelDraw) -> None:
        self._count += 1
        with own_code():
            self._on_draw(draw)

    def run_drawing(self, call: KernelCall) -> Any:
        """Run a kernel that may draw, and report it if it does."""
        generator, args = call.generator, call.args
        before = state_bytes(generator)
        overwrites_operand = call.kernel.family == "slopes" and call.op._schema.is_mutable
        operand = args[0].clone() if overwrites_operand else args[0] if args else None
        result = call.run()
        draw = KernelDraw(call, result, before, operand if isinstance(operand, Tensor) else None)
        empty = not call.kernel.is_fused and 0 in draw.shape
        if empty or state_bytes(generator) != before:
            self._report(draw)
        return result


OnStream = Callable[[KernelCall, Tensor | None], None]
_thread = threading.local()  # has the `on_stream` of the innermost `watching_streams`


@contextmanager
def watching_streams(on_stream: OnStream) -> Iterator[None]:
    """Tell `on_stream` of the numbers of each draw that runs in the block, by a kernel or announced."""
    outer, _thread.on_stream = getattr(_thread, "on_stream", None), on_stream
    try:
        with Interceptor(lambda event: on_stream(event.call, event.call.stream(event.result)), every_op):
            yield
    finally:
        _thread.on_stream = outer


def has_stream_listener() -> bool:
    return getattr(_thread, "on_stream", None) is not None


def announce_stream(call: KernelCall, stream: Tensor) -> None:
    """Report a draw that was made in the place of its kernel, as a Philox pin's is."""
    if on_stream := getattr(_thread, "on_stream", None):
        on_stream(call, stream)
