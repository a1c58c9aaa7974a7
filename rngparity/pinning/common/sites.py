"""Running one torch call with pinned draws in the place of its random kernels.

Composites such as attention, autograd, autocast and `vmap` all lie above the kernels, so they work as in
eager. The same modes run on real tensors and while a compiler traces.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from rngparity.compat.patches import replaced, shared
from rngparity.core.draws import Line
from rngparity.pinning.common import eager_stream, recipes
from rngparity.pinning.common.eager_stream import Layout, laid_out, layout_of
from rngparity.pinning.common.long_attention import is_ordinary, long_attention, may_be_long
from rngparity.pinning.common.refusals import Unpinnable, refusal
from rngparity.pinning.common.shards import (
    Parts,
    attention_on_shard,
    distributed_in,
    on_shard,
    refuse_dtensor_factory,
    whole_shape,
)
from rngparity.tracing.catalogue import ATTENTIONS, RNNS, Given, name_of
from rngparity.tracing.decompositions import own_source
from rngparity.tracing.flow import is_distributed
from rngparity.tracing.kernels import DrawMode, KernelCall, OutOfSight

Layouts = Sequence[Layout | None]
"""One for each leaf of a call's arguments."""

NAMED: WeakValueDictionary[str, Any] = WeakValueDictionary()
"""Graphs and traces hold only plain values, so they name what they need. Their owners keep it alive."""
_numbers = itertools.count()


def _dropped(call: KernelCall, mask: Tensor) -> tuple[Tensor, Tensor]:
    x = call.args[0]
    return x * mask * recipes.dropout_scale(float(call.args[1]), x.dtype, x.device), mask


class EagerDraws(DrawMode):
    """Threads the state of one device's generator through the draws."""

    def __init__(self, state: Tensor, device: torch.device) -> None:
        super().__init__()
        self.state, self._device = state, device

    def draw(self, call: KernelCall) -> Any:
        if distributed_in((call.args, call.kwargs)):
            if call.device.type != "cpu":
                raise Unpinnable("DTensor moves a GPU's generator by itself; streams='philox' can pin it")
            return on_shard(call, lambda local, _: self.draw(local))
        if call.device.type != self._device.type:
            raise Unpinnable(f"it draws on {call.device} for a result on {self._device}")
        kwargs = {name: None if name == "generator" else value for name, value in call.kwargs.items()}
        args = [None if isinstance(value, torch.Generator) else value for value in call.args]
        result, self.state = eager_stream.draw(KernelCall(call.op, args, kwargs), self.state)
        return _dropped(call, result) if call.name == "native_dropout" else result


class PhiloxDraws(DrawMode):
    """Makes the draws from the Philox stream. `next_draw` gives a state, and a number counted from it."""

    def __init__(self, next_draw: Callable[[KernelCall, Sequence[int]], tuple[Tensor, int]]) -> None:
        super().__init__()
        self._next_draw = next_draw
        self.parts: Parts = {}  # of the shard on which the draws are made now

    def on_parts(self, parts: Parts, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "parts", parts):
            return function(*args, **kwargs)

    def attend(self, attention: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """One of `ATTENTIONS`: on the shard of a DTensor, and block by block if it is long."""
        if name_of(attention) == "multi_head_attention_forward":
            query, key = Given(args, kwargs)(0, "query"), Given(args, kwargs)(1, "key")
            if is_ordinary(query) and is_ordinary(key) and may_be_long(query.shape[0], key.shape[0]):
                inner = partial(self._attend_locally, torch.nn.functional.scaled_dot_product_attention)
                attention = own_source(name_of(attention), inner)
            return attention(*args, **kwargs)
        local = partial(self._attend_locally, attention)
        if not distributed_in((args, kwargs)):
            return local(*args, **kwargs)
        # Attention's own decomposition would merge the batch with sharded heads.
        return attention_on_shard(lambda parts, a, k: self.on_parts(parts, local, *a, **k), args, kwargs)

    def _attend_locally(self, attention: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = long_attention(self.deferred, *args, **kwargs) if self.attends_in_blocks() else None
        return attention(*args, **kwargs) if result is None else result

    def attends_in_blocks(self) -> bool:
        return True

    def source(self, call: KernelCall) -> recipes.PhiloxSource:
        """Take the next draw, for this call."""
        if call.kernel.is_fused:
            raise Unpinnable(f"{call.name} draws inside its own kernel; streams='eager' can pin it")
        shape, dtype = recipes.form_of(call)
        state, number = self._next_draw(call, whole_shape(shape, self.parts))
        return recipes.PhiloxSource(state, number, shape, dtype, call.device, self.parts)

    def deferred(self, call: KernelCall) -> recipes.PhiloxSource:
        """The same, for a draw whose stream is never held whole."""
        return self.source(call)

    def stream(self, call: KernelCall) -> Tensor:
        stream: Tensor = recipes.stream_of(call.name, call.arguments, self.source(call))
        return stream

    def draw(self, call: KernelCall) -> Any:
        if distributed_in((call.args, call.kwargs)):
            return on_shard(call, lambda local, parts: self.on_parts(parts, self._draw_locally, local))
        return self._draw_locally(call)

    def _draw_locally(self, call: KernelCall) -> Any:
        stream, a = self.stream(call), call.arguments
        if call.name == "native_dropout":
            return _dropped(call, stream)
        in_place = call.op._schema.name.endswith("_")
        if call.name == "rrelu_with_noise":
            a["noise"].copy_(stream)
            stream = a["self"] * stream
        if (out := a.get("out")) is not None:  # `resize_` takes no dynamic sizes, even to leave them alone
            return (out if out.shape == stream.shape else out.resize_(stream.shape)).copy_(stream)
        if in_place:
            return a["self"].copy_(stream)
        if call.name.endswith("_like"):
            like = torch.empty_like(a["self"], memory_format=a["memory_format"])
            return laid_out(stream, layout_of(like))
        return stream


def register(kind: str, thing: Any) -> str:
    name = f"{kind} {next(_numbers)}"
    NAMED[name] = thing
    return name


def has_layout(leaf: Any) -> bool:
    is_strided = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
    return (
        is_strided and not is_distributed(leaf) and not torch._C._functorch.is_functorch_wrapped_tensor(leaf)
    )


def layouts_of(args: Any, kwargs: Any) -> Layouts:
    return [layout_of(leaf) if has_layout(leaf) else None for leaf in tree_leaves((args, kwargs))]


@dataclass(frozen=True)
class PinnedSite:
    """One random call, as the compiled program makes it.

    Attributes:
        draws: Under "philox", the numbers of its draws, counted from the first of its graph.
        layouts: Under "eager", how eager lays out its arguments.
        writes: It overwrites its first argument.
    """

    op: str
    function: Callable[..., Any]
    line: Line | None
    streams: str
    device: torch.device
    draws: range = range(0)
    layouts: Layouts = ()
    writes: bool = False

    @contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except (Unpinnable, OutOfSight) as reason:
            raise refusal(self.op, self.line, reason) from None

    def run(self, state: Tensor, args: Any, kwargs: Any, layouts: Layouts) -> tuple[Any, Tensor]:
        """The call's result, and the state for the next draw."""
        with self.refusing(), _seen_by_modes():
            if self.streams == "philox":
                return self._with_philox(state, args, kwargs), state
            return self._with_eagers(state, args, kwargs, layouts)

    def _with_philox(self, state: Tensor, args: Any, kwargs: Any) -> Any:
        refuse_dtensor_factory([self.line])
        numbers = iter(self.draws)
        uneven = Unpinnable("it does not always make the same number of draws")

        def next_draw(*_: object) -> tuple[Tensor, int]:
            if (number := next(numbers, None)) is None:
                raise uneven
            return state, number

        with unfused_attention(self.op), PhiloxDraws(next_draw) as draws:
            is_attention = self.op in ATTENTIONS
            result = (
                draws.attend(self.function, args, kwargs) if is_attention else self.function(*args, **kwargs)
            )
        if next(numbers, None) is not None:
            raise uneven
        return result

    def _with_eagers(self, state: Tensor, args: Any, kwargs: Any, layouts: Layouts) -> tuple[Any, Tensor]:
        given, structure = tree_flatten((args, kwargs))
        # Attention asks whether two arguments are one tensor, so they share their copy.
        pairs = zip(given, layouts, strict=False)
        copies = {id(leaf): laid_out(leaf, layout) for leaf, layout in pairs if layout and has_layout(leaf)}
        args, kwargs = tree_unflatten([copies.get(id(leaf), leaf) for leaf in given], structure)
        with EagerDraws(state, self.device) as mode:
            result = self.function(*args, **kwargs)
        if self.op in RNNS and mode.state is state:
            raise Unpinnable("torch's decomposition of it has no dropout; leave allow_rnn off")
        if self.writes and (copy := copies.get(id(given[0]), given[0])) is not given[0]:
            given[0].copy_(copy)
            result = tree_map(lambda leaf: given[0] if leaf is copy else leaf, result)
        return result, mode.state


class _TracedForExport(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.PreDispatch, False):
            return op(*args, **(kwargs or {}))


@contextmanager
def _seen_by_modes() -> Iterator[None]:
    """`torch.export` would record a random call before our modes could replace it. This delays it."""
    if not torch.compiler.is_exporting() or torch.compiler.is_dynamo_compiling():
        yield
        return
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.PreDispatch, True), _TracedForExport():
        yield


def unfused_attention(op: str) -> Any:
    """A block in which attention, if `op` is that, avoids the fused kernels, which hide their masks."""
    if op not in ATTENTIONS:
        return nullcontext()
    return shared("unfused attention", lambda: sdpa_kernel(SDPBackend.MATH))


def pinned_call(name: str, state: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """What stands for a random call in a graph. Under "eager" it gives the next state as well."""
    site: PinnedSite = NAMED[name]
    result, state = site.run(state, args, kwargs, site.layouts)
    return result if site.streams == "philox" else (result, state)


torch.compiler.allow_in_graph(pinned_call)  # a user's executor may trace the graph once more
