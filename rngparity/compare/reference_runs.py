"""One call made four ways with the same inputs and streams: by the executor, and in plain, jittered and
float64 eager.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from rngparity.compare.distance import identical
from rngparity.compare.float64 import Float64, NoReference
from rngparity.compare.metadata import CallMetadata, aliases_of, form_of
from rngparity.compare.rounding import Jitter
from rngparity.core.blame import Raised
from rngparity.core.evidence import Evidence
from rngparity.core.shelf import Shelf, Shelved
from rngparity.core.tensor_kinds import is_dense, is_plain
from rngparity.core.trees import tensors_of
from rngparity.running.inputs import Inputs
from rngparity.running.reference import Context, Reference
from rngparity.running.subject import (
    Conditions,
    Invoke,
    Run,
    Start,
    Subject,
    Values,
    frozen,
    gradient_name,
    shelved,
)
from rngparity.running.variants import Grad
from rngparity.tracing.flow import local_of
from rngparity.tracing.kernels import KernelDraw
from rngparity.tracing.replay import Replay, StreamSource

_MOST_BEND = 0.5
"""Up to 2/3 the bend keeps the order of the values."""


def vary(arguments: Iterable[Tensor], parameters: Iterable[Tensor], variation: int) -> None:
    """Edit the tensors in place into other inputs that are as valid. Variation 0 leaves them alone.

    Nothing is known of what a program requires, so a variation keeps all that it cheaply can: each tensor's
    shape, strides, range, zeros and infinities, and its order if it is sorted. Integers, and floats that hold
    only whole numbers, may be indices, lengths or labels, and stay as they are.
    """
    if variation:
        generator = torch.Generator().manual_seed(variation)
        for tensor in arguments:
            _vary(local_of(tensor), generator, shuffle=variation % 2 == 0)
        for tensor in parameters:
            _vary(local_of(tensor), generator, shuffle=False)


def _vary(tensor: Tensor, generator: torch.Generator, shuffle: bool) -> None:
    if not is_dense(tensor) or not tensor.is_floating_point() or 0 in tensor.stride():
        return
    values = tensor.detach().to("cpu", torch.float64 if tensor.itemsize == 8 else torch.float32)
    finite = values.nan_to_num(0, 0, 0)
    if not any(piece.frac().any() for piece in finite.flatten().split(2**14)):  # the first usually tells
        return
    bend = _MOST_BEND * (2 * float(torch.rand((), generator=generator, device="cpu")) - 1)
    varied = _bend(finite, bend).add_(values)
    if shuffle and not _is_sorted(values):
        free = finite != 0
        # Indexing with the mask would make eight bytes of indices for each element and dimension.
        moved = varied.flatten() if free.all() else varied.masked_select(free)
        order = torch.randperm(len(moved), generator=generator, device="cpu")
        varied.masked_scatter_(free, moved.index_select(0, order))
    tensor.data.copy_(varied)


def _bend(values: Tensor, bend: float) -> Tensor:
    """What to add to the values so that they keep their order, and the lowest, the highest and zero stay."""
    low, high = map(float, values.aminmax())
    if not 0 < high - low < torch.finfo(values.dtype).max:
        return torch.zeros_like(values)
    hump = (values - low).div_(high - low).mul_(high - values)
    return hump.div_(max(-low, high)).mul_(values).mul_(bend)


def _is_sorted(values: Tensor) -> bool:
    steps = torch.atleast_1d(values).diff()
    return bool(steps.numel() and ((steps >= 0).all() or (steps <= 0).all()))


@dataclass(frozen=True)
class CallSpec:
    """Which call is made. Variation 0 has the inputs as they were given."""

    grad: Grad
    call: int
    seed: int
    variation: int = 0
    backward: bool = False

    @property
    def varies_parameters(self) -> bool:
        """Only with gradients: without, a compiler may have folded the parameters into constants."""
        return self.backward and self.variation > 0

    def conditions(
        self,
        subject: Subject,
        before: Callable[[Inputs, dict[str, Tensor]], None] = lambda inputs, leaves: None,
        after: Callable[[Inputs, dict[str, Any]], None] = lambda inputs, outputs: None,
    ) -> Conditions:
        """`before` and `after` are shown the real tensors on either side of the forward pass."""

        def around(invoke: Invoke, leaves: dict[str, Tensor]) -> Invoke:
            def varied(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Evidence]:
                parameters = [leaf for leaf in leaves.values() if id(leaf) in subject.captured.tensors]
                vary(tensors_of((args, kwargs)), parameters if self.varies_parameters else [], self.variation)
                before((args, kwargs), leaves if self.backward else {})
                outputs, evidence = invoke(args, kwargs)
                after((args, kwargs), outputs)
                return outputs, evidence

            return varied

        return Conditions(self.grad, self.call, nullcontext if self.backward else None, around=around)


@dataclass(frozen=True)
class ObservedCall:
    """All that one call did.

    Attributes:
        tensors: The outputs, what was written to, and the gradients; zeros for one that is None.
        without_gradient: The gradients that are None.
    """

    run: Run
    tensors: Shelf[str]
    metadata: CallMetadata
    without_gradient: frozenset[str]


def observe(subject: Subject, spec: CallSpec, call: Callable[[Conditions], Run]) -> ObservedCall:
    """Make the call through `call`, and note what the frozen values of a run do not show."""
    captured = subject.captured
    held = {captured.name(saved): saved.tensor for saved in captured.tensors.values()}
    arguments: dict[str, Tensor] = {}
    former: dict[str, Shelved] = {}
    leaves: dict[str, Tensor] = {}
    returned: dict[str, Any] = {}
    forms, aliases = {}, set[tuple[str, str]]()

    def before(inputs: Inputs, differentiable: Values) -> None:
        arguments.update(subject.named_inputs(inputs))
        former.update({name: shelved(tensor) for name, tensor in arguments.items()})
        leaves.update({gradient_name(name): leaf for name, leaf in differentiable.items()})

    def after(inputs: Inputs, outputs: dict[str, Any]) -> None:
        forms.update({name: form_of(v) for name, v in (outputs | subject.side_effects(inputs)).items()})
        aliases.update(aliases_of(outputs, arguments | held))
        returned.update(outputs if spec.backward else {})

    run = call(spec.conditions(subject, before, after))
    written = {name for name, now in arguments.items() if not identical(frozen(now), former[name].load())}
    if not spec.varies_parameters:
        written |= set(map(captured.name, captured.written()))
    overwritten = [name for name, now in returned.items() if _has_changed(now, run.values, name)]
    gradients = run.gradients or Shelf.of(
        (name, frozen(torch.zeros_like(leaf))) for name, leaf in leaves.items()
    )
    return ObservedCall(
        run,
        run.values | gradients,
        CallMetadata(forms, frozenset(aliases), frozenset(written), frozenset(overwritten)),
        frozenset(name for name, leaf in leaves.items() if leaf.grad is None or not run.gradients),
    )


def _has_changed(output: Any, earlier: Values, name: str) -> bool:
    """FSDP and offloading may have freed its memory by now."""
    is_there = isinstance(output, Tensor) and is_plain(output) and output.untyped_storage().nbytes() > 0
    return is_there and not identical(output.detach().cpu(), earlier[name])


class Diverged(Exception):
    """The streams cannot be had, or with them eager fails or makes other draws than those recorded."""


class EagerReplay:
    """One call in eager PyTorch, with the streams of `sources` in the place of its own.

    Attributes:
        plain: What it gives.
    """

    def __init__(
        self, reference: Reference, spec: CallSpec, start: Start, sources: Mapping[int, StreamSource]
    ) -> None:
        self._reference, self._spec, self._start = reference, spec, start
        self._recording = reference.recording(spec.grad, spec.call, spec.seed)
        self._conditions = spec.conditions(reference.subject)
        replay = Replay(self._recording, sources)
        try:
            self.plain = observe(reference.subject, spec, partial(self._run, self._if_needed(replay)))
        except Raised as error:
            raise Diverged(str(error)) from error
        if replay.diverged and sources:
            raise Diverged("it makes other draws")
        self._streams = {} if replay.diverged else {i: Shelved(each) for i, each in replay.streams.items()}
        self._given = {index: stream for index, stream in self._streams.items() if index in sources}

    @cached_property
    def undetermined(self) -> Values:
        """The elements that depend on unknown numbers, as on a dropout's mask where its input is zero."""
        if not any(stream.load().isnan().any() for stream in self._given.values()):
            return {}
        other, plain = self._tensors(self._replay(self._given, fill=0.0), nullcontext), self.plain.tensors
        shared = [name for name in plain if name in other and other.shape(name) == plain.shape(name)]
        masks = ((name, ~torch.isclose(other[name], plain[name], 0, 0, equal_nan=True)) for name in shared)
        return Shelf.of((name, mask) for name, mask in masks if mask.any())

    def jittered(self, jitter: Jitter) -> Shelf[str]:
        """Eager's own draws are made anew, as rounding may tip one whose parameters were computed."""
        return self._tensors(self._replay(self._given), lambda: jitter)

    def in_float64(self) -> Shelf[str]:
        """Raises `NoReference`."""
        for index, recorded in self._recording.kernels.items():
            if recorded.kernel.kernel.family == "hidden":
                raise NoReference(f"the numbers of draw {index} never leave {recorded.kernel.op}")
        try:
            return self._twins(Float64(decides=True))
        except NoReference:
            return self._twins(Float64(decides=False))

    def _twins(self, mode: Float64) -> Shelf[str]:
        subject, hooks = self._reference.subject, ExitStack()
        kept: dict[str, Shelved] = {}
        leaves: dict[str, Tensor] = {}

        def before(_: Inputs, differentiable: dict[str, Tensor]) -> None:
            leaves.update(differentiable)

        def after(inputs: Inputs, outputs: dict[str, Any]) -> None:
            for name, value in (outputs | subject.side_effects(inputs)).items():
                kept[name] = shelved(mode.wide(value) if isinstance(value, Tensor) else value)
            # Together the gradients' twins are twice as large as the model. The hooks come no earlier,
            # since a node that is made before the call insists on the shape that its leaf had then.
            for leaf in leaves.values():
                if is_dense(leaf) and leaf.requires_grad:
                    hooks.enter_context(_when_accumulated(leaf, mode.shelve_twin))

        try:
            # Every draw is written anew, so that a kernel that also applies its numbers does so in float64.
            with hooks:
                self._run(
                    self._replay(self._streams), self._spec.conditions(subject, before, after), mode.running
                )
        except Raised as error:
            raise NoReference(mode.failure or f"the program fails beside it ({error})") from error
        if mode.failure is not None:
            raise NoReference(mode.failure)
        for name, leaf in leaves.items():
            is_none = leaf.grad is None or gradient_name(name) in self.plain.without_gradient
            gradient = torch.zeros_like(leaf) if is_none else leaf.grad
            assert gradient is not None
            kept[gradient_name(name)] = shelved(mode.wide(gradient))
            leaf.grad = None  # and with it goes the twin
        exact, plain = Shelf(kept), self.plain.tensors
        if any(name not in exact or exact.shape(name) != plain.shape(name) for name in plain):
            raise NoReference("in float64 the program takes another path")
        return exact

    def _if_needed(self, replay: Replay) -> Replay | None:
        return replay if self._recording.kernels else None

    def _replay(self, streams: Mapping[int, Shelved], fill: float = 1.0) -> Replay | None:
        sources = {index: partial(_stream, stream) for index, stream in streams.items()}
        return self._if_needed(Replay(self._recording, sources, fill))

    def _tensors(self, replay: Replay | None, mode: Context) -> Shelf[str]:
        run = self._run(replay, self._conditions, mode)
        return run.values | run.gradients

    def _run(self, replay: Replay | None, conditions: Conditions, mode: Context = nullcontext) -> Run:
        @contextmanager
        def both(replaying: Context) -> Iterator[None]:
            with mode(), replaying():  # in this order, the mode also sees the streams being written
                yield

        forward, backward = (replay.forward, replay.backward) if replay else (nullcontext, nullcontext)
        if conditions.backward is not None:
            conditions = replace(conditions, backward=partial(both, backward))
        return self._reference.run_under(self._start, conditions, partial(both, forward))


@contextmanager
def _when_accumulated(leaf: Tensor, hear: Callable[[Tensor | None], None]) -> Iterator[None]:
    """The hook is on the node, which lasts as long as this block. One on the leaf would leave a trace."""
    node = get_gradient_edge(leaf).node
    with node.register_hook(lambda *_: hear(leaf.grad)):
        yield


def _stream(kept: Shelved, event: KernelDraw, _: object) -> Tensor:
    """As the result of an op, which jitter moves: a fused kernel may use a draw before it is rounded."""
    stream, own = kept.load(), event.call.stream(event.result)
    assert own is not None
    return stream.to(own.dtype) * 1 if own.is_floating_point() else stream
