"""Recording the draws of one eager run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch.utils import checkpoint

from rngparity.core.draws import UNSEEN, Draw, Line
from rngparity.core.shelf import ShelvedArguments, unobserved
from rngparity.core.tensor_kinds import is_plain
from rngparity.generators import NUMPY_GLOBAL, PYTHON_GLOBAL, fingerprints
from rngparity.tracing.calls import CallTracker, Listener, Place, TorchCall, current_place, listening
from rngparity.tracing.catalogue import Given
from rngparity.tracing.flow import BACKWARD, Flow, Shard, in_backward
from rngparity.tracing.kernels import (
    Interceptor,
    KernelCall,
    KernelDraw,
    default_generator,
    every_op,
    same_generator,
    state_bytes,
    state_from,
    tensors_in,
)

_DTENSOR_API = str(Path(torch.__file__).parent / "distributed/tensor/_api.py")


def is_dtensor_factory(stack: Iterable[Line | None]) -> bool:
    """`torch.distributed.tensor.rand` and its like draw on a plain tensor, whose place is not known."""
    return any(line is not None and line.file == _DTENSOR_API for line in islice(stack, 2))


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself would keep every activation that led to it."""
    return tensor.detach().clone() if is_plain(tensor) else tensor


class RecordedKernel:
    """A draw that torch made, with what it takes to make it again.

    Attributes:
        call_number: That of `call`, without loading its arguments.
        is_on_a_shard: Its operand was computed from a shard of a DTensor, and may be a plain tensor.
    """

    def __init__(
        self,
        draw: Draw,
        kernel: KernelCall,
        call: TorchCall,
        stack: tuple[Line, ...],
        shard: Shard | None = None,
        is_on_a_shard: bool = False,
    ) -> None:
        self.draw, self.stack, self.shard, self.is_on_a_shard = draw, stack, shard, is_on_a_shard
        self.call_number = call.number
        self._op, self._name, self._function = kernel.op, call.name, call.function
        with unobserved():
            kernel = kernel.detached()
            self._of_kernel = ShelvedArguments((kernel.args, kernel.kwargs))
            self._of_call = ShelvedArguments((call.given.args, call.given.kwargs), _without_history)

    @property
    def kernel(self) -> KernelCall:
        """Large arguments are loaded anew each time."""
        return KernelCall(self._op, *self._of_kernel.load())

    @property
    def call(self) -> TorchCall:
        return TorchCall(self.call_number, self._name, self._function, Given(*self._of_call.load()))

    @property
    def is_checkpointed(self) -> bool:
        return any(line.file == checkpoint.__file__ for line in self.stack)


@dataclass
class Recording:
    """What one eager call drew.

    Attributes:
        kernels: The draws that torch made, from any of its generators, by index.
        reseeded: The generators that the program seeds or rewinds itself.
        sources: For each of the run's values, the torch draws that can reach it.
        returned: Those of the values that the program returns. It writes to the others.
        from_backward: The values that come from a backward pass which the program runs itself.
        hosts: The custom ops inside which it draws.
        steered: Python read a value that depends on a draw, so another seed may take another path.
    """

    draws: list[Draw] = field(default_factory=list)
    kernels: dict[int, RecordedKernel] = field(default_factory=dict)
    reseeded: set[str] = field(default_factory=set)
    codes: set[CodeType] = field(default_factory=set)
    sources: dict[str, frozenset[int]] = field(default_factory=dict)
    returned: tuple[str, ...] = ()
    from_backward: list[str] = field(default_factory=list)
    hosts: set[Any] = field(default_factory=set)
    steered: bool = False
    ops: int = 0

    def live(self, names: Iterable[str] | None = None) -> frozenset[int]:
        """The torch draws that can reach these values."""
        return frozenset().union(*(self.sources[name] for name in (self.sources if names is None else names)))

    def live_returning(self, outputs: Sequence[str] | None) -> frozenset[int]:
        """The torch draws that reach what the program writes, or these of its outputs; None means all."""
        dropped = set() if outputs is None else set(self.returned).difference(outputs)
        return self.live(self.sources.keys() - dropped)

    @property
    def random_values(self) -> list[str]:
        """The values that a draw can reach. Python's and NumPy's cannot be followed, so they reach all."""
        untracked = len(self.draws) > len(self.kernels)
        return [name for name, sources in self.sources.items() if sources or untracked]


def generator_name(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        if not same_generator(generator, default_generator(generator.device)):
            return "private"
        return "torch" if generator.device.type == "cpu" else str(generator.device)
    return "python" if generator is PYTHON_GLOBAL else "numpy" if generator is NUMPY_GLOBAL else "private"


class Recorder:
    """Builds a `Recording`. `on_use` hears of each outside tensor, module or generator before it changes."""

    def __init__(self, root: Any, generators: list[object], on_use: Callable[[Any], None]) -> None:
        self.recording = Recording()
        self.flow = Flow(on_use)
        self._root, self._generators, self._on_use = root, generators, on_use
        self._calls = CallTracker()
        self._paths: dict[int, dict[int, str]] = {}
        self._seen_moving: list[object] = []
        self._made: set[tuple[bytes, tuple[int, ...]]] = set()
        self._expected: bytes | None = None  # the CPU generator's state, unless the program has just set it

    @contextmanager
    def running(self) -> Iterator[None]:
        listener = Listener(self.recording.codes.add, self._on_use, self._on_reseed, self._on_python_draw)
        known, before = list(self._generators), fingerprints(self._generators)
        self._expected = state_bytes(torch.default_generator)
        interceptor = Interceptor(self._on_kernel_draw, every_op)
        with listening(listener), self._calls, interceptor, self.flow:
            yield
        self.recording.hosts = interceptor.hosts
        self._notice_jump(state_bytes(torch.default_generator))
        after = fingerprints(known)
        others = {"python": PYTHON_GLOBAL, "numpy": NUMPY_GLOBAL}
        others |= {name: default_generator(torch.device(name)) for name in before if name.startswith("cuda")}
        for name, generator in (others | {f"private {i}": g for i, g in enumerate(known)}).items():
            was_seen = any(same_generator(generator, g) for g in self._seen_moving)
            if before[name] != after[name] and not was_seen:
                self._add(UNSEEN, (), None, generator_name(generator), None)

    def finish(self, outputs: dict[str, Any], written: dict[str, Any]) -> Recording:
        self.recording.returned = tuple(outputs)
        escaped = (self.flow.escaped | self.flow.sources(self._calls.read_by_python)) - BACKWARD
        for name, value in (outputs | written).items():
            sources = self.flow.sources(tensor for tensor in tensors_in(value) if tensor.numel())
            self.recording.sources[name] = (sources | escaped) - BACKWARD
            if sources >= BACKWARD:
                self.recording.from_backward.append(name)
        self.recording.steered = bool(escaped) or len(self.recording.draws) > len(self.recording.kernels)
        self.recording.ops = self.flow.ops
        return self.recording

    def _on_reseed(self, generator: object) -> None:
        if in_backward():  # a checkpoint rewinds, and puts the state back
            return
        self._seen_moving.append(generator)
        self.recording.reseeded.add(generator_name(generator))
        if same_generator(generator, torch.default_generator):
            self._expected = None

    def _on_python_draw(self, op: str, generator: object, shape: tuple[int, ...]) -> None:
        self._seen_moving.append(generator)
        self._add(op, shape, None, generator_name(generator), current_place())

    def _on_kernel_draw(self, event: KernelDraw) -> None:
        if in_backward() and (event.before, event.shape) in self._made:
            return  # a checkpoint's recomputation is the same draw
        self._made.add((event.before, event.shape))
        kernel, place = event.call, current_place()
        generator = kernel.generator
        name = generator_name(generator)
        if name == "torch":
            self._notice_jump(event.before)
            self._expected = state_bytes(generator)
        elif name == "private":
            after = generator.get_state()
            try:  # `on_use` is to see the generator as it was
                generator.set_state(state_from(event.before))
                self._on_use(generator)
            finally:
                generator.set_state(after)
        self._seen_moving.append(generator)

        call = self._calls.current or TorchCall(-len(self.recording.draws), kernel.name, None, Given((), {}))
        stream, results = (
            None if kernel.kernel.is_fused else kernel.stream(event.result),
            tensors_in(event.result),
        )
        dtype = results[0].dtype if results else None
        draw = self._add("uniform_like" if place.portable else call.name, event.shape, dtype, name, place)
        self.recording.kernels[draw.index] = RecordedKernel(
            draw, kernel, call, place.stack, self.flow.shard, self.flow.is_on_a_shard
        )
        self.flow.shard = None
        self.flow.pending = (self.flow.pending[0] | {draw.index}, [] if stream is None else [stream])

    def _notice_jump(self, state: bytes) -> None:
        if self._expected is not None and state != self._expected:
            self._add(UNSEEN, (), None, "torch", None)

    def _add(
        self, op: str, shape: tuple[int, ...], dtype: torch.dtype | None, generator: str, place: Place | None
    ) -> Draw:
        line = place.line if place else _definition(self._root)
        module = self._path(place.modules) if place else ""
        draw = Draw(len(self.recording.draws), op, shape, dtype, line.file, line.number, module, generator)
        self.recording.draws.append(draw)
        return draw

    def _path(self, modules: tuple[torch.nn.Module, ...]) -> str:
        owner = getattr(self._root, "__self__", self._root)
        for root in (owner, *reversed(modules)):
            if modules and isinstance(root, torch.nn.Module):
                if id(root) not in self._paths:
                    self._paths[id(root)] = {id(module): path for path, module in root.named_modules()}
                if id(modules[0]) in self._paths[id(root)]:
                    return self._paths[id(root)][id(modules[0])]
        return ""


def _definition(fn: Any) -> Line:
    code = getattr(getattr(fn, "forward", fn), "__code__", None)
    return Line(code.co_filename, code.co_firstlineno) if code else Line("<unknown>", 0)
