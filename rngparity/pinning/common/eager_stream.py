"""Eager's own kernels as a pure op, `rngparity::eager_draw`: a generator's state goes in, and comes out.

Each draw needs the state that the one before it left, so no compiler can drop, merge or reorder them,
and one that is recomputed gets its numbers again. They depend on how tensors lie in memory, so each draw
is made in the layouts that eager would have had.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from rngparity.compat.patches import setting
from rngparity.generators.cuda import quiet_alias
from rngparity.pinning.common.refusals import refuse_under_capture
from rngparity.tracing.kernels import ALIGNMENT, KernelCall, default_generator, tensors_in


class Layout(NamedTuple):
    """How a tensor lies in memory, whatever its sizes.

    Attributes:
        order: The dimensions, outermost first.
        gaps: Whether it has gaps or overlaps and, if so, whether between its rows or within them.
        lead: On CUDA, by how many elements it starts after an aligned address.
    """

    order: Sequence[int]
    gaps: Literal["none", "rows", "elements"] = "none"
    lead: int = 0


def hint(size: Any) -> int:
    """The present value of a symbolic size, with no guard on it. An unknown one stands for any above 1."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    known = size.node.hint
    if known is not None:
        return int(known)
    return max(2, int(expression.subs(dict.fromkeys(expression.free_symbols, 2))))


def lead_of(tensor: Tensor) -> int:
    """Dropout on CUDA chooses its vector width, and so its mask, by this. A symbolic one gets a guard."""
    if not tensor.is_cuda:
        return 0
    lead = tensor.storage_offset() % (ALIGNMENT // tensor.itemsize)
    return int(lead) if isinstance(lead, int) or lead.node.has_hint() else 0


def layout_of(tensor: Tensor) -> Layout:
    return _layout(tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride())), lead_of(tensor))


@lru_cache(1024)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], lead: int) -> Layout:
    if 0 in shape:
        return Layout(tuple(range(len(shape))))
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        packed = torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()
    dense = all(size == 1 or own == tight for size, own, tight in zip(shape, strides, packed, strict=True))
    # A dimension of size one stays in its place, so that equal layouts compare equal.
    long = sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: -packed[dim])
    gaps: Any = "none" if dense else "rows" if strides[long[-1]] == 1 else "elements"
    return Layout(tuple(long.pop(0) if size > 1 else dim for dim, size in enumerate(shape)), gaps, lead)


def empty_in(layout: Layout, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    strides, step = [0] * len(shape), 2 if layout.gaps == "elements" else 1
    is_row_next = layout.gaps == "rows"
    for dim in reversed(layout.order):
        strides[dim], step = step, step * shape[dim]
        if is_row_next and shape[dim] > 1:  # fused attention wants each row aligned
            step, is_row_next = (step // ALIGNMENT + 1) * ALIGNMENT, False
    return empty_at(layout.lead, shape, strides, dtype=dtype, device=device)


def empty_at(lead: int, shape: Sequence[int], strides: Sequence[int], **kind: Any) -> Tensor:
    """`empty_strided`, so many elements into its memory."""
    if not lead:
        return torch.empty_strided(shape, strides, **kind)
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return torch.empty(lead + span, **kind).as_strided(shape, strides, lead)


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor itself if it has this layout, or else a copy that has."""
    if layout_of(tensor) == layout:
        return tensor
    return empty_in(layout, tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


def _described(call: KernelCall) -> tuple[str, list[Tensor], list[Any]]:
    """The call as JSON, which is the same in every process, with its tensors and integers apart."""
    tensors: list[Tensor] = []
    integers: list[Any] = []

    def describe(value: Any, is_template: bool = False) -> Any:
        if isinstance(value, Tensor) and is_template:  # so that it need not be computed first
            return {"empty": [layout_of(value), *map(describe, (value.shape, value.dtype, value.device))]}
        if isinstance(value, Tensor):
            tensors.append(value)
            return {"tensor": [len(tensors) - 1, layout_of(value)]}
        if isinstance(value, torch.SymInt):
            integers.append(value)
            return {"integer": len(integers) - 1}
        if isinstance(value, list | tuple):
            return [describe(item) for item in value]
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        return float(value) if isinstance(value, torch.SymFloat) else value

    template = call.name == "native_dropout" or not call.reads_self
    is_template = [template and argument.name in ("self", "input") for argument in call.op._schema.arguments]
    args = [describe(value, flag) for value, flag in zip(call.args, is_template, strict=False)]
    kwargs = {name: describe(value) for name, value in call.kwargs.items()}
    return json.dumps([str(call.op), args, kwargs]), tensors, integers


_Builder = Callable[[Sequence[Tensor], Sequence[int]], Any]


def _builder(value: Any) -> _Builder:
    """What makes one described argument again, from the call's tensors and integers."""
    match value:
        case list() if any(isinstance(item, dict | list) for item in value):
            items = list(map(_builder, value))
            return lambda *given: [item(*given) for item in items]
        case {"empty": [layout, *form]}:
            empty, build_form = partial(empty_in, Layout(*layout)), _builder(form)
            return lambda *given: empty(*build_form(*given))
        case {"tensor": [position, [order, *rest]]}:
            return lambda tensors, _: laid_out(tensors[position], Layout(tuple(order), *rest))
        case {"integer": position}:
            return lambda _, integers: integers[position]
        case {"torch": name}:
            value = getattr(torch, name)
        case {"device": name}:
            value = torch.device(name)
    return lambda *_: value


@lru_cache(4096)
def _parsed(description: str) -> tuple[Any, _Builder, dict[str, _Builder]]:
    op, args, kwargs = json.loads(description)
    return attrgetter(op)(torch.ops), _builder(args), {name: _builder(each) for name, each in kwargs.items()}


def _rebuilt(description: str, tensors: Sequence[Tensor], integers: Sequence[int]) -> KernelCall:
    op, args, kwargs = _parsed(description)
    return KernelCall(op, args(tensors, integers), {k: v(tensors, integers) for k, v in kwargs.items()})


def _products(call: KernelCall, given: Sequence[Tensor]) -> list[Tensor]:
    """Run the kernel, and give the arguments that it writes and then its new tensors."""
    if call.name == "native_dropout":
        if call.device.type != "cpu":
            return [call.run()[1]]
        return [torch.empty_like(call.args[0], dtype=torch.bool).bernoulli_(call.keep_probability)]
    written = call.written
    if written:
        arguments = call.arguments
        for name in written:
            if any(arguments[name] is tensor for tensor in given):
                arguments[name] = arguments[name].clone()
        call = KernelCall(call.op, (), arguments)
    targets = [call.kwargs[name] for name in written]
    new = [tensor for tensor in tensors_in(call.run()) if not any(tensor is target for target in targets)]
    # For the kernels that read a tensor, torch's fake strides are not always the real ones.
    exact = not given or call.kernel.is_fused
    return targets + new if exact else [tensor.contiguous() for tensor in targets + new]


def _run(state: Tensor, description: str, tensors: list[Tensor], integers: list[int]) -> list[Tensor]:
    call = _rebuilt(description, tensors, integers)
    refuse_under_capture()
    generator = quiet_alias(default_generator(call.device))  # many kernels take no other
    state = state.clone() if state.storage_offset() else state  # `set_state` ignores the offset
    with setting(generator.get_state, generator.set_state, state):
        return [*_products(call, tensors), generator.get_state()]


def _fake(state: Tensor, description: str, tensors: list[Tensor], integers: list[int]) -> list[Tensor]:
    call = _rebuilt(description, tensors, integers)
    products = _products(call, tensors)
    if "efficient_attention" in call.name and torch.version.hip is None:
        # Its seed and offset are on the CPU, though torch's fake ones are not. Triton must not be given them.
        products = [each if each.dim() else torch.empty_like(each, device="cpu") for each in products]
    return [*products, torch.empty_like(state)]


torch.library.define(
    "rngparity::eager_draw",
    "(Tensor state, str call, Tensor[] tensors, SymInt[] integers) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),  # it sets a generator from Python
)
torch.library.impl("rngparity::eager_draw", "default", torch.compiler.disable(_run))
torch.library.register_fake("rngparity::eager_draw", _fake)
_eager_draw = torch.ops.rngparity.eager_draw.default


def draw(call: KernelCall, state: Tensor) -> tuple[Any, Tensor]:
    """The kernel's result, or for `native_dropout` its mask, and the generator's next state."""
    *products, after = _eager_draw(state, *_described(call))
    if call.name == "native_dropout":
        return products[0], after
    arguments, new = call.arguments, iter(products)
    targets = {name: arguments[name].copy_(next(new)) for name in call.written}
    schema = call.op._schema
    if any(str(returned.type) != "Tensor" for returned in schema.returns):
        with disable_proxy_modes_tracing(), ExitStack() as stack:  # fused attention also returns sizes
            if torch._guards.active_fake_mode() is None:
                generator = quiet_alias(default_generator(call.device))
                stack.callback(generator.set_state, generator.get_state())
            return tree_map_only(Tensor, lambda _: next(new), call.run()), after
    aliases = {min(a.alias_info.before_set): a.name for a in schema.arguments if a.name in targets}  # type: ignore[union-attr]
    results = [
        targets[aliases[min(returned.alias_info.before_set)]] if returned.alias_info else next(new, None)
        for returned in schema.returns
    ]
    return results[0] if len(results) == 1 else tuple(results), after
