"""Stream models: the ways in which executors turn a generator's state into a draw's numbers.

They serve only for hypotheses, each of which a replay in eager must confirm.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rngparity.compat.patches import setting
from rngparity.simulator import philox
from rngparity.tracing.kernels import KernelCall, default_generator, state_from, tensors_in
from rngparity.tracing.recording import RecordedKernel


def _inductor_numbers(seed: int, count: int, *, normal: bool) -> Tensor:
    """Element i, in memory order, is made from the Philox block at offset i, under the seed's low half."""
    words = philox.block(seed % 2**32, np.arange(count), 0) & np.uint64(2**31 - 1)
    units = torch.from_numpy(words.astype(np.float32) * np.float32(4.6566127342e-10))
    if not normal:
        return units[:, 0].contiguous()
    radius, angle = (-2 * (1 - units[:, 0]).log()).sqrt(), 2 * np.pi * (1 - units[:, 1]).double()
    return (radius * angle.cos()).float()


MOST_ELEMENTS_MODELLED = 2**18
"""Guessing a larger draw of Inductor's would cost more than the compile that exposes it."""
PIN_KEY_LIMIT = 2**62
"""A call that is pinned to Philox takes a key below this from the CPU generator."""
_STANDARD_FAMILIES = ("uniform", "normal", "mask")

T = TypeVar("T")


@dataclass
class Seeds:
    """What the draws of one call on CUDA take from, beside the default generator.

    Attributes:
        graph_safe: The states of AOTAutograd's own generators that no draw has taken yet. None is for asking
            whether a model applies, and stands for any.
        batch: The seed and offset from which Inductor drew all the seeds of its present graph at once, and
            the least that they can be.
        taken: How many of those have been used.
    """

    graph_safe: tuple[bytes, ...] | None = None
    batch: tuple[int, int, int] | None = None
    taken: int = 0


def as_eager(recorded: RecordedKernel) -> Tensor | None:
    call = recorded.kernel.detached()
    return call.stream(call.run())


def _in_memory_order(recorded: RecordedKernel, dims: Sequence[int]) -> Tensor | None:
    """Torch's kernel on an operand whose dimensions lie in memory in this order, outermost first."""
    call = recorded.kernel.detached()
    if call.kernel.is_fused:
        return None
    if not call.args or not isinstance(call.args[0], Tensor) or not 2 <= call.args[0].ndim == len(dims):
        return None
    operand = call.args[0].permute(*dims).contiguous().permute([dims.index(i) for i in range(len(dims))])
    if operand.stride() == call.args[0].stride():
        return None
    kwargs = {name: value for name, value in call.kwargs.items() if name != "memory_format"}
    call = KernelCall(call.op, (operand, *call.args[1:]), kwargs)
    return call.stream(call.run())


def _row_major(recorded: RecordedKernel) -> Tensor | None:
    return _in_memory_order(recorded, range(len(recorded.draw.shape)))


def _column_major(recorded: RecordedKernel) -> Tensor | None:
    return _in_memory_order(recorded, range(len(recorded.draw.shape))[::-1])


def _channels_last(recorded: RecordedKernel) -> Tensor | None:
    return _in_memory_order(recorded, [0, *range(2, len(recorded.draw.shape)), 1])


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
    if call.kernel.is_mask:
        return units.to(call.device).lt(call.keep_probability)
    if call.kernel.family == "uniform" and call.kernel.support:
        low, high = call.kernel.support(call.arguments)
        return low + (high - low) * units.to(call.device)
    return None


def _from_standard(recorded: RecordedKernel, numbers: Tensor) -> Tensor | None:
    """`numbers` are standard normals for a normal draw, and otherwise uniform on [0, 1)."""
    call = recorded.kernel
    if call.kernel.family != "normal":
        return _from_units(recorded, numbers)
    scaled: Tensor = call.arguments.get("mean", 0) + call.arguments.get("std", 1) * numbers.to(call.device)
    return scaled


def _float_dtype(recorded: RecordedKernel) -> torch.dtype:
    dtype = recorded.draw.dtype
    return dtype if dtype is not None and dtype.is_floating_point else torch.get_default_dtype()


def _strides(recorded: RecordedKernel, *, like_operand: bool) -> tuple[int, ...]:
    """The strides of the draw's result, in its operand's order or else in row-major order."""
    operand, shape = next(iter(recorded.kernel.args), None), recorded.draw.shape
    if like_operand and isinstance(operand, Tensor) and operand.shape == shape:
        return torch.empty_like(operand, device="meta").stride()
    return torch.empty(shape, device="meta").stride()


def _thresholded(recorded: RecordedKernel, *, like_operand: bool = False) -> Tensor | None:
    strides = _strides(recorded, like_operand=like_operand)
    is_redundant = like_operand and strides == _strides(recorded, like_operand=False)
    if recorded.kernel.kernel.family != "mask" or is_redundant:
        return None
    units = torch.rand(recorded.draw.shape, dtype=_float_dtype(recorded), device=recorded.kernel.device)
    return _from_units(recorded, units.as_strided(units.shape, strides))


def _next_offset(recorded: RecordedKernel, blocks: int = 1) -> tuple[int, int] | None:
    """Moves the CUDA generator on by Philox blocks, and gives its seed and the last of them."""
    if recorded.kernel.device.type != "cuda":
        return None
    generator = default_generator(recorded.kernel.device)
    generator.set_offset(generator.get_offset() + 4 * blocks)
    return generator.initial_seed(), generator.get_offset() // 4 - 1


def _pinned_offset(recorded: RecordedKernel) -> tuple[int, int]:
    """A pin's key and offset. All the draws of a call share the key, so the generator is left as it is."""
    copy = torch.Generator().set_state(torch.default_generator.get_state())
    return int(torch.randint(PIN_KEY_LIMIT, (), generator=copy, device="cpu")), recorded.draw.index


def _as_philox(
    position: Callable[[RecordedKernel], tuple[int, int] | None],
    recorded: RecordedKernel,
    *,
    coins_in_dtype: bool = False,
) -> Tensor | None:
    """nvFuser's layout of a Philox stream. Its coins come from float32, but Thunder's from their dtype."""
    family, shape, dtype = recorded.kernel.kernel.family, recorded.draw.shape, _float_dtype(recorded)
    family = "mask" if recorded.kernel.kernel.is_mask else family
    if coins_in_dtype and (family != "mask" or dtype == torch.float32):
        return None
    if family not in _STANDARD_FAMILIES or (start := position(recorded)) is None:
        return None
    if family == "mask" and not coins_in_dtype:
        dtype = torch.float32
    model = philox.nvfuser_normal if family == "normal" else philox.nvfuser_uniform
    width = "float64" if dtype == torch.float64 else "float32"
    numbers = torch.from_numpy(model(*start, torch.Size(shape).numel(), width)).reshape(shape)
    if family != "normal":
        numbers = numbers.masked_fill(numbers.to(dtype) == 1, 0)  # what rounds up to 1 becomes 0
    return _from_standard(recorded, numbers.to(dtype) if coins_in_dtype else numbers)


def _as_inductor(
    recorded: RecordedKernel, *, decomposed: bool = False, relaid: bool = False
) -> Tensor | None:
    """Inductor's own dropout keeps the numbers above the rate, and a `decomposed` one keeps the low ones.

    A `*_like` draw follows its operand's memory and any other is row-major, unless it is `relaid`.
    """
    call, shape, is_dropout = recorded.kernel, torch.Size(recorded.draw.shape), recorded.draw.op == "dropout"
    if call.device.type != "cpu" or call.kernel.family not in _STANDARD_FAMILIES:
        return None
    if (decomposed and not is_dropout) or shape.numel() > MOST_ELEMENTS_MODELLED:
        return None
    usual, other = (_strides(recorded, like_operand=("like" in call.name) == flag) for flag in (True, False))
    if relaid and usual == other:
        return None
    limits = torch.iinfo(torch.int64)
    seed = int(torch.randint(limits.min, limits.max, (1,), device="cpu"))
    numbers = _inductor_numbers(seed, shape.numel(), normal=call.kernel.family == "normal")
    numbers = numbers.as_strided(shape, other if relaid else usual)
    if is_dropout and not decomposed:
        return numbers.gt(1 - call.keep_probability)
    return _from_standard(recorded, numbers)


def _as_triton(
    recorded: RecordedKernel,
    seeds: Seeds,
    *,
    opens_graph: bool = False,
    graph_safe: bool = False,
    relaid: bool = False,
    whole_blocks: bool = False,
    decomposed: bool = False,
) -> Tensor | None:
    """Inductor on CUDA. Each draw has a seed, and element i in memory order is made at the offset i.

    Args:
        opens_graph: The draw is the first after a graph break, so a new batch of seeds is drawn.
        graph_safe: If the draw opens a batch and is checkpointed, that comes from a graph-safe generator.
        whole_blocks: As with `use_rand4x`, a block serves four elements.
    """
    call, shape = recorded.kernel, torch.Size(recorded.draw.shape)
    is_dropout, is_integer = call.name == "native_dropout", call.name in ("randint", "randint_like")
    if call.device.type != "cuda" or not (is_integer or call.kernel.family in _STANDARD_FAMILIES):
        return None
    follows = "like" in call.name or is_dropout
    usual, other = (_strides(recorded, like_operand=follows == flag) for flag in (True, False))
    if (
        (relaid and usual == other)
        or (decomposed and not is_dropout)
        or shape.numel() > MOST_ELEMENTS_MODELLED
    ):
        return None
    if opens_graph or seeds.batch is None:
        if graph_safe and recorded.is_checkpointed:
            # There the op is not lowered. It runs as it is defined, after a first run for its metadata.
            position, least = _from_graph_safe(lambda: _next_offset(recorded, blocks=2), recorded, seeds), 0
        else:
            position, least = _next_offset(recorded), -(2**63)
        if position is None:
            return None
        seeds.batch, seeds.taken = (*position, least), 0
    seeds.taken += 1
    key, offset, least = seeds.batch
    seed = (int(philox.eager_bits(key, offset, seeds.taken, 64)[-1]) % (2**63 - 1 - least) + least) % 2**64
    if is_integer:
        low, high = call.kernel.support(call.arguments)  # type: ignore[misc]
        above_low = philox.triton_bits(seed, shape.numel()) % np.uint64(high - low)
        return torch.from_numpy(above_low.view(np.int64) + low).as_strided(shape, other if relaid else usual)
    if call.kernel.family == "normal" and recorded.draw.dtype == torch.float64 and not whole_blocks:
        from rngparity.backends.triton_normals import triton_normals  # float64 shows every bit of them

        numbers = triton_normals(seed, shape.numel(), call.device)
    else:
        model = philox.triton_randn if call.kernel.family == "normal" else philox.triton_rand
        numbers = torch.from_numpy(model(seed, shape.numel(), whole_blocks=whole_blocks))
    numbers = numbers.as_strided(shape, other if relaid else usual)
    if is_dropout and not decomposed:
        return numbers.gt(1 - call.keep_probability)
    return _from_standard(recorded, numbers)


def _from_graph_safe(draw: Callable[[], T], recorded: RecordedKernel, seeds: Seeds) -> T | None:
    """`draw`, from the next of AOTAutograd's own generators. The default one is left where it is."""
    if seeds.graph_safe == () or recorded.kernel.device.type != "cuda" or not recorded.is_checkpointed:
        return None
    generator = default_generator(recorded.kernel.device)
    if seeds.graph_safe is None:
        state = torch.Generator(generator.device).manual_seed(generator.initial_seed() ^ 1).get_state()
    else:
        state, seeds.graph_safe = state_from(seeds.graph_safe[0]), seeds.graph_safe[1:]
    with setting(generator.get_state, generator.set_state, state):
        return draw()


def _as_graph_safe(recorded: RecordedKernel, seeds: Seeds) -> Tensor | None:
    return _from_graph_safe(partial(as_eager, recorded), recorded, seeds)


@dataclass(frozen=True)
class StreamModel:
    """One way to make a draw's numbers.

    Attributes:
        make: Takes the recorded draw and, if it `takes_seeds`, the call's `Seeds`.
        words: How a finding says it, after "stream 1".
        layout_of: The model whose numbers it puts in another order, if that is all that it does.
        is_graph_safe: The numbers come from a generator that AOTAutograd keeps for itself.
    """

    make: Callable[..., Tensor | None]
    words: str
    layout_of: "StreamModel | None" = None
    takes_seeds: bool = False
    is_graph_safe: bool = False

    def sample(self, recorded: RecordedKernel, seeds: Seeds | None = None) -> Tensor | None:
        """Make the draw from the generator's present state. None if the model does not apply to it."""
        return self.make(recorded, seeds or Seeds()) if self.takes_seeds else self.make(recorded)

    @property
    def algorithm(self) -> "StreamModel":
        return self.layout_of or self


@dataclass(frozen=True)
class Style:
    """How an executor makes all the draws of one call: each by the first model that applies, else as eager.

    Attributes:
        only, never: The ops that the models get, and those that they do not.
        spare: Further models that single draws may turn out to have.
    """

    models: tuple[StreamModel, ...]
    only: tuple[str, ...] | None = None
    never: tuple[str, ...] = ()
    spare: tuple[StreamModel, ...] = ()

    def model_of(self, recorded: RecordedKernel) -> StreamModel:
        """The model for one draw. Finding it moves the generators."""
        op = recorded.draw.op
        if op in self.never or (self.only is not None and op not in self.only):
            return EAGER
        return next((model for model in self.models if model.sample(recorded) is not None), EAGER)


EAGER = StreamModel(as_eager, "by torch's kernel")
_THRESHOLDED = StreamModel(_thresholded, "as a uniform below a threshold")
_ROW_MAJOR = StreamModel(_row_major, "in row-major order", EAGER)
_THRESHOLDED_IN_MEMORY = StreamModel(
    partial(_thresholded, like_operand=True), f"{_THRESHOLDED.words}, in memory order", _THRESHOLDED
)
TORCH_STREAMS = (
    Style((EAGER,)),
    Style((_THRESHOLDED,)),
    Style((StreamModel(_in_one_block, "as one contiguous block", EAGER),)),
    Style((_ROW_MAJOR,)),
    Style((StreamModel(_column_major, "in column-major order", EAGER),)),
    Style((StreamModel(_channels_last, "with channels last", EAGER),)),
    Style((_THRESHOLDED, _ROW_MAJOR)),
    Style((_THRESHOLDED_IN_MEMORY, _THRESHOLDED)),
)
"""For an executor that calls torch's own kernels, perhaps on other layouts. The likeliest come first."""

NVFUSER = StreamModel(partial(_as_philox, _next_offset), "by nvFuser")
_NVFUSER_COINS = StreamModel(
    partial(_as_philox, _next_offset, coins_in_dtype=True), "by nvFuser, in its dtype"
)
# Thunder keeps `randn_like` from nvFuser, and uniforms from Inductor.
_BY_NVFUSER = tuple(
    Style(models, never=never)
    for models in ((NVFUSER,), (_NVFUSER_COINS, NVFUSER))
    for never in ((), ("randn_like",))
)
_INDUCTOR = StreamModel(_as_inductor, "by Inductor")
_BY_INDUCTOR = (
    Style((_INDUCTOR,)),
    Style((_INDUCTOR,), only=("dropout", "randn_like", "randn")),
    Style((StreamModel(partial(_as_inductor, decomposed=True), "by Inductor, decomposed"), _INDUCTOR)),
)
_INDUCTOR_RELAID = StreamModel(partial(_as_inductor, relaid=True), "by Inductor, in another order", _INDUCTOR)


def _triton(words: str = "", layout_of: StreamModel | None = None, **options: Any) -> StreamModel:
    is_graph_safe = options.get("graph_safe", False)
    return StreamModel(partial(_as_triton, **options), f"by Triton{words}", layout_of, True, is_graph_safe)


_TRITON = _triton()
_TRITON_RELAID = _triton(", in another order", _TRITON, relaid=True)
_APART = ", from a graph-safe generator"
_TRITON_APART = _triton(_APART, graph_safe=True)
_BY_TRITON = (
    Style((_TRITON,), spare=(_triton(", in a new graph", _TRITON, opens_graph=True),)),
    Style((_TRITON,), only=("dropout", "randn_like", "randn")),
    Style((_TRITON_RELAID, _TRITON)),
    Style((_triton(", four from a block", whole_blocks=True),)),
    Style((_triton(", decomposed", decomposed=True), _TRITON)),
)
_GRAPH_SAFE = StreamModel(_as_graph_safe, "from a graph-safe generator", None, True, True)

GRAPH_SAFE_STREAMS = (
    Style((_GRAPH_SAFE,)),
    Style((_TRITON, _GRAPH_SAFE)),
    Style((_TRITON_APART, _GRAPH_SAFE)),
    Style((_triton(f"{_APART}, four from a block", graph_safe=True, whole_blocks=True), _GRAPH_SAFE)),
)
"""For a call in which AOTAutograd is seen to have generators of its own, under whichever executor."""
NVFUSER_STREAMS = (*_BY_NVFUSER, *TORCH_STREAMS)
INDUCTOR_STREAMS = (
    TORCH_STREAMS[0],
    *_BY_INDUCTOR,
    *_BY_TRITON,
    *TORCH_STREAMS[1:],
    Style((_INDUCTOR_RELAID, _INDUCTOR)),
)
ANY_STREAMS = (*_BY_NVFUSER, *INDUCTOR_STREAMS)
PINNED_STREAMS = (Style((StreamModel(partial(_as_philox, _pinned_offset), "by the Philox pin"),)),)
