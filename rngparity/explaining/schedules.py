"""Guesses at how an executor used the generator: which draws it made, in what order, and in what form."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rngparity.explaining.inductor_numbers import inductor_numbers, take_seed
from rngparity.simulator import philox
from rngparity.tracing.kernels import KernelCall, default_generator, state_bytes, tensors_in
from rngparity.tracing.recording import RecordedKernel, Recording

MOST_ELEMENTS_MODELLED = 2**18
"""Guessing a larger draw of Inductor's would cost more than the compile that exposes it."""

Form = Callable[[RecordedKernel], Tensor | None]
"""Makes a draw from the generator's present state. None if the draw cannot take this form."""


def as_eager(recorded: RecordedKernel) -> Tensor | None:
    call = recorded.kernel.detached()
    return call.stream(call.run())


def _relaid(order: Callable[[int], Sequence[int]]) -> Form:
    def form(recorded: RecordedKernel) -> Tensor | None:
        call = recorded.kernel.detached()
        if not call.args or not isinstance(call.args[0], Tensor) or call.args[0].ndim < 2:
            return None
        dims = list(order(call.args[0].ndim))
        operand = call.args[0].permute(dims).contiguous().permute([dims.index(i) for i in range(len(dims))])
        if operand.stride() == call.args[0].stride():
            return None
        kwargs = {name: value for name, value in call.kwargs.items() if name != "memory_format"}
        call = KernelCall(call.op, (operand, *call.args[1:]), kwargs)
        return call.stream(call.run())

    return form


def _in_one_block(recorded: RecordedKernel) -> Tensor | None:
    """Torch's CPU kernel for normals takes a faster path, with other numbers, if memory looks contiguous."""
    call = recorded.kernel.detached()
    if call.kernel.family != "normal" or not call.args or not isinstance(operand := call.args[0], Tensor):
        return None
    if operand.is_contiguous() or len(tensors_in((call.args, call.kwargs))) > 1:
        return None
    dims = sorted(range(operand.ndim), key=operand.stride, reverse=True)
    drawn: Tensor = KernelCall(call.op, (operand.permute(dims), *call.args[1:]), call.kwargs).run()
    return drawn.permute([dims.index(i) for i in range(len(dims))])


def _from_units(recorded: RecordedKernel, units: Tensor) -> Tensor | None:
    call = recorded.kernel
    if call.kernel.family == "mask":
        return units.to(call.device).lt(call.keep_probability)
    if call.kernel.family == "uniform" and call.kernel.support:
        low, high = call.kernel.support(call.arguments)
        return low + (high - low) * units
    return None


def _from_standard(recorded: RecordedKernel, numbers: Tensor) -> Tensor | None:
    """`numbers` are standard normals for a normal draw, and otherwise uniform on [0, 1)."""
    call = recorded.kernel
    if call.kernel.family != "normal":
        return _from_units(recorded, numbers)
    scaled: Tensor = call.arguments.get("mean", 0) + call.arguments.get("std", 1) * numbers.to(call.device)
    return scaled


def _thresholded(recorded: RecordedKernel) -> Tensor | None:
    if recorded.kernel.kernel.family != "mask":
        return None
    dtype = recorded.draw.dtype if recorded.draw.dtype and recorded.draw.dtype.is_floating_point else None
    return _from_units(recorded, torch.rand(recorded.draw.shape, dtype=dtype, device=recorded.kernel.device))


def _as_nvfuser(recorded: RecordedKernel) -> Tensor | None:
    call, shape = recorded.kernel, torch.Size(recorded.draw.shape)
    if call.device.type != "cuda" or call.kernel.family not in ("uniform", "normal", "mask"):
        return None
    generator = default_generator(call.device)
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + 4)
    model = philox.nvfuser_normal if call.kernel.family == "normal" else philox.nvfuser_uniform
    dtype = "float64" if recorded.draw.dtype == torch.float64 else "float32"
    numbers = torch.from_numpy(model(seed, offset // 4, shape.numel(), dtype)).reshape(shape)
    return _from_standard(recorded, numbers)


def _as_inductor(recorded: RecordedKernel, *, decomposed: bool = False) -> Tensor | None:
    """Its own dropout keeps what lies above the rate. One that came to it `decomposed` keeps the low ones."""
    call, shape, is_dropout = recorded.kernel, torch.Size(recorded.draw.shape), recorded.draw.op == "dropout"
    if call.device.type != "cpu" or call.kernel.family not in ("uniform", "normal", "mask"):
        return None
    if (decomposed and not is_dropout) or shape.numel() > MOST_ELEMENTS_MODELLED:
        return None
    numbers = inductor_numbers(take_seed(), shape.numel(), normal=call.kernel.family == "normal")
    like = call.args[0] if "like" in call.name else torch.empty(shape, device="meta")
    numbers = numbers.as_strided(shape, torch.empty_like(like, device="meta").stride())
    if is_dropout and not decomposed:
        return numbers.gt(1 - call.keep_probability)
    return _from_standard(recorded, numbers)


@dataclass(frozen=True)
class Manner:
    """A form, and the cause that it is when one side of a comparison has it and the other does not."""

    form: Form
    cause: str
    words: str


EAGER = Manner(as_eager, "algorithm", "by torch's kernel")
NVFUSER = Manner(_as_nvfuser, "algorithm", "by nvFuser")
INDUCTOR = Manner(_as_inductor, "algorithm", "by Inductor")
INDUCTOR_DECOMPOSED = Manner(partial(_as_inductor, decomposed=True), "algorithm", "by Inductor, decomposed")
MANNERS = (
    EAGER,
    NVFUSER,
    INDUCTOR,
    INDUCTOR_DECOMPOSED,
    Manner(_thresholded, "algorithm", "as a uniform below a threshold"),
    Manner(_in_one_block, "layout", "as one contiguous block"),
    Manner(_relaid(range), "layout", "in row-major order"),
    Manner(_relaid(lambda n: range(n)[::-1]), "layout", "in column-major order"),
    Manner(_relaid(lambda n: [0, *range(2, n), 1]), "layout", "with channels last"),
)


@dataclass(frozen=True)
class Schedule:
    """The draws in the order in which they took from the generator. A draw's place is its stream's number.

    Attributes:
        merged: Pairs of a draw that was not made, and the draw whose numbers it got.
    """

    slots: tuple[tuple[int, Manner], ...]
    merged: tuple[tuple[int, int], ...] = ()

    @property
    def places(self) -> dict[int, int]:
        places = {index: place for place, (index, _) in enumerate(self.slots)}
        return places | {copy: places[original] for copy, original in self.merged}

    @property
    def manners(self) -> dict[int, Manner]:
        manners = dict(self.slots)
        return manners | {copy: manners[original] for copy, original in self.merged}

    def draw(self, recording: Recording) -> tuple[dict[int, Tensor], set[bytes]]:
        """Move the generators through the schedule. Gives the streams, and the states that were used."""
        streams, used = {}, set()
        for index, manner in self.slots:
            recorded = recording.kernels[index]
            if 0 not in recorded.draw.shape:
                used.add(state_bytes(recorded.kernel.generator))
            if (stream := manner.form(recorded)) is not None:
                streams[index] = stream
        return streams | {copy: streams[source] for copy, source in self.merged if source in streams}, used


def schedulable(recording: Recording) -> list[int]:
    return [index for index, recorded in recording.kernels.items() if recorded.draw.is_torchs]


def in_eager_order(indices: Sequence[int]) -> Schedule:
    return Schedule(tuple((index, EAGER) for index in indices))


def guesses(recording: Recording, live: frozenset[int]) -> Iterator[Schedule]:
    """Schedules, the least disturbed first. Moves the generators."""
    every = schedulable(recording)
    used = [index for index in every if index in live]
    styles = list(dict.fromkeys(_styles([recording.kernels[index] for index in every])))
    if any(NVFUSER in style for style in styles):
        styles.sort(key=lambda style: NVFUSER not in style)

    def styled(order: Sequence[int], merged: tuple[tuple[int, int], ...] = ()) -> Iterator[Schedule]:
        for style in styles:
            manners = dict(zip(every, style, strict=True))
            yield Schedule(tuple((index, manners[index]) for index in order), merged)

    sets = [used, every] if used != every else [used]
    for order in sets:
        yield from styled(order)
    twins = [(b, a) for a, b in itertools.combinations(used, 2) if _alike(recording, a, b)]
    every_twin = tuple(dict(reversed(twins)).items())
    for merged in dict.fromkeys(filter(None, [every_twin, *((pair,) for pair in twins[:8])])):
        yield from styled([index for index in used if index not in dict(merged)], merged)
    for order in sets:
        for permutation in itertools.islice(itertools.permutations(order), 1, None):
            yield from styled(permutation)


def _styles(kernels: Sequence[RecordedKernel]) -> Iterator[tuple[Manner, ...]]:
    """A manner for each draw. An executor makes all that it can in one manner, and the rest as eager does."""
    ops = [kernel.draw.op for kernel in kernels]
    # Under Thunder, nvFuser gets all but `randn_like`, and Inductor leaves uniforms to torch.
    kept_back = {NVFUSER: {"randn_like"}, INDUCTOR: set(ops) - {"dropout", "randn_like", "randn"}}
    for manner in MANNERS:
        choices = (manner, INDUCTOR) if manner is INDUCTOR_DECOMPOSED else (manner,)
        style = [next((m for m in choices if m.form(each) is not None), EAGER) for each in kernels]
        yield tuple(style)
        if manner in kept_back:
            yield tuple(EAGER if op in kept_back[manner] else m for op, m in zip(ops, style, strict=True))


def _alike(recording: Recording, a: int, b: int) -> bool:
    first, second = recording.kernels[a], recording.kernels[b]
    same_kind = first.kernel.kernel.family == second.kernel.kernel.family
    return same_kind and first.draw.shape == second.draw.shape


def same_stream(a: Tensor, b: Tensor) -> bool:
    """Equal but for rounding, wherever both are known."""
    if a.shape != b.shape:
        return False
    eps = max(torch.finfo(t.dtype if t.is_floating_point() else torch.float64).eps for t in (a, b))
    a, b = a.cpu().double(), b.cpu().double()
    close = torch.isclose(a, b, rtol=max(2 * eps, 1e-5), atol=max(2 * eps, 1e-5))
    return bool((close | a.isnan() | b.isnan()).all())


def decode(recording: Recording, streams: Mapping[int, Tensor], live: frozenset[int]) -> Schedule | None:
    """The schedule that gives these streams, if there is one. Moves the generators."""
    waiting = [index for index in schedulable(recording) if index in live]
    unused = [index for index in schedulable(recording) if index not in live]
    if not all(index in streams for index in waiting):
        return None
    schedule = Schedule(())
    while waiting:
        if slot := _next_slot(recording, streams, waiting):
            waiting.remove(slot[0])
            twins = [
                i for i in waiting if same_stream(streams[i], streams[slot[0]]) and streams[i].numel() > 16
            ]
            waiting = [index for index in waiting if index not in twins]
            schedule = replace(schedule, merged=(*schedule.merged, *((twin, slot[0]) for twin in twins)))
        elif unused:
            slot = (unused.pop(0), EAGER)
            as_eager(recording.kernels[slot[0]])
        else:
            return None
        schedule = replace(schedule, slots=(*schedule.slots, slot))
    return schedule


def _next_slot(
    recording: Recording, streams: Mapping[int, Tensor], waiting: Sequence[int]
) -> tuple[int, Manner] | None:
    for index, manner in itertools.product(waiting[:16], MANNERS):
        recorded = recording.kernels[index]
        generator = recorded.kernel.generator
        state = generator.get_state()
        stream = manner.form(recorded)
        if stream is not None and same_stream(stream, streams[index]):
            return index, manner
        generator.set_state(state)
    return None
