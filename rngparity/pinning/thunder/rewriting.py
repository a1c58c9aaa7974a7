"""Pinned draws in the place of a Thunder trace's random symbols.

Dropout, attention and Philox draws are spelled out, so that they fuse. Any other random call runs whole,
as torch's own, and its backward pass runs it again from the same state.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import thunder.torch
import torch
from thunder.core import jit_ext, prims, transforms
from thunder.core.compile_data import get_compile_data
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.symbol import Symbol as SymbolKind
from thunder.core.trace import get_tracectx
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from rngparity.compat.patches import replaced
from rngparity.generators.cuda import quiet_alias
from rngparity.pinning.common import recipes
from rngparity.pinning.common.eager_stream import Layout, empty_in
from rngparity.pinning.common.long_attention import may_be_long
from rngparity.pinning.common.sites import (
    NAMED,
    Layouts,
    PinnedSite,
    pinned_call,
    register,
    unfused_attention,
)
from rngparity.pinning.thunder.ops import ThunderSource, operator, proxy_like
from rngparity.pinning.thunder.strides import fakes, to_torch
from rngparity.tracing.catalogue import KERNELS, Given, canonical
from rngparity.tracing.decompositions import attention
from rngparity.tracing.kernels import DrawCollector, KernelCall, default_generator, tensors_in
from rngparity.tracing.thunder_traces import Symbol

_WHOLE = {
    "multinomial",
    "randperm",
    "native_dropout",
    "rrelu_with_noise",
    "_standard_gamma",
    "_sample_dirichlet",
}
_FUSED = frozenset(recipes.RECIPES) - _WHOLE
_TEMPLATES = ("rand", "rand_like", "randn_like", "randint_like", "exponential")
"""Calls that take only the shape of their first argument, if it is a tensor."""
_attention = partial(attention, ones=thunder.torch.ones, torch_dtype=lambda proxy: to_torch(proxy.dtype))


def _layouts(site: PinnedSite, choice: int | None) -> Layouts:
    """The layouts of the site's arguments. Under a transform, `choice` picks those for the call's strides."""
    return site.layouts if choice is None else site.layouts[choice]  # type: ignore[return-value]


class _DrawnLocal(threading.local):
    states: dict[torch.device, Tensor] | None = None


_drawn = _DrawnLocal()


@contextmanager
def drawn_states_kept() -> Iterator[None]:
    """A trace sets the generators at its end. If it raises, this leaves them after the last draw that ran."""
    states: dict[torch.device, Tensor] = {}
    try:
        with replaced(_drawn, "states", states):
            yield
    except Exception:
        for device, state in states.items():
            quiet_alias(default_generator(device)).set_state(state)
        raise


def _run_site(
    site: PinnedSite, state: Tensor, args: Any, kwargs: Any, layouts: Layouts
) -> tuple[Any, Tensor]:
    result, after = site.run(state, args, kwargs, layouts)
    if _drawn.states is not None and site.streams == "eager":
        _drawn.states[site.device] = after
    return result, after


def _run_whole(name: str, state: Tensor, choice: int | None, args: Any, kwargs: Any) -> Any:
    site = NAMED[name]
    result, after = _run_site(site, state, args, kwargs, _layouts(site, choice))
    return *tensors_in(result), after.clone() if after is state else after


def _whole_meta(name: str, state: Any, choice: Any, args: Any, kwargs: Any) -> Any:
    with FakeTensorMode():
        args, kwargs = fakes((args, kwargs))
        results = tensors_in(NAMED[name].function(*args, **kwargs))
    return *map(proxy_like, results), TensorProxy(like=state)


def _floats(tree: Any) -> list[Any]:
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor | TensorProxy)]
    return [tensor for tensor in tensors if to_torch(tensor.dtype).is_floating_point]


def _run_backward(name: str, state: Tensor, choice: int | None, args: Any, kwargs: Any, grads: Any) -> Any:
    operands = _floats((args, kwargs))
    leaves = {id(tensor): tensor.detach().requires_grad_() for tensor in operands}
    with torch.enable_grad():
        args, kwargs = tree_map_only(Tensor, lambda t: leaves.get(id(t), t), (args, kwargs))
        results = _floats(_run_whole(name, state, choice, args, kwargs))
    pairs = [(result, grad) for result, grad in zip(results, grads, strict=True) if result.requires_grad]
    if pairs:
        torch.autograd.backward([result for result, _ in pairs], [grad for _, grad in pairs])
    found = {key: leaf.grad for key, leaf in leaves.items() if leaf.grad is not None}
    # An operand that was given twice gets its gradient once.
    return tuple(found.pop(id(t)) if id(t) in found else torch.zeros_like(t) for t in operands)


def _backward_meta(name: str, state: Any, choice: Any, args: Any, kwargs: Any, grads: Any) -> Any:
    return tuple(TensorProxy(like=proxy) for proxy in _floats((args, kwargs)))


_draw = operator("pinned_draw", _whole_meta, _run_whole)
_whole = operator("pinned_whole", _whole_meta, _run_whole, constant=False)
_whole_backward = operator("pinned_whole_backward", _backward_meta, _run_backward)


def _whole_with_gradient(name: str, state: Any, choice: Any, args: Any, kwargs: Any) -> Any:
    results = _whole(name, state, choice, args, kwargs)
    grads = tuple(prims.get_grad(result) for result in _floats(results))
    operand_grads = _whole_backward(name, state, choice, args, kwargs, grads)
    for operand, grad in zip(_floats((args, kwargs)), operand_grads, strict=True):
        prims.put_grad(operand, grad)
    return results


transforms.register_grad(_whole, _whole_with_gradient)


def kernels_of(site: PinnedSite, args: Any, kwargs: Any) -> tuple[list[KernelCall], dict[int, Any]]:
    """The random kernels of the call, and the proxy that each of their fake tensors stands for."""
    given, structure = tree_flatten((args, kwargs))
    with FakeTensorMode():
        leaves = fakes(given)
        args, kwargs = tree_unflatten(leaves, structure)
        with unfused_attention(site.op if site.streams == "philox" else ""), DrawCollector() as collector:
            site.function(*args, **kwargs)
    return collector.calls, {id(f): p for f, p in zip(leaves, given, strict=True) if isinstance(f, Tensor)}


def _keep_mask(x: Tensor, p: float) -> Tensor:
    return torch.native_dropout(x, p, True)[1]


class Pinner:
    """Emits one site's pinned draws into the trace that is being written.

    Attributes:
        state: Under "eager", the generator's state after what has been emitted.
    """

    def __init__(self, site: PinnedSite, state: Any, choice: Any = None) -> None:
        self._site, self.state, self._choice = site, state, choice

    @langctx(Languages.TORCH)  # type: ignore[untyped-decorator]
    def emit(self, symbol: Symbol) -> Any:
        """The result of the symbol, computed anew."""
        with self._site.refusing():
            args, kwargs = tree_map(to_torch, (symbol.args, symbol.kwargs))
            if symbol.sym is thunder.torch.dropout:
                return self._dropout(args[0], Given(args, kwargs)(1, "p", default=0.5))
            kernels, proxies = kernels_of(self._site, args, kwargs)
            is_attention = symbol.sym is thunder.torch.scaled_dot_product_attention
            if is_attention and not kernels[0].kernel.is_fused and not self._is_long(kernels[0]):
                dropout = partial(self._dropout, own_layout=True)
                return _attention(*args, **kwargs, dropout=dropout)
            name = canonical(symbol.sym.name)
            if self._site.streams == "philox" and name in _FUSED:
                (kernel,) = kernels
                arguments = {k: proxies.get(id(value), value) for k, value in kernel.arguments.items()}
                return self._from_philox(kernel.name, arguments, *recipes.form_of(kernel))
            if name in _TEMPLATES and isinstance(args[0], TensorProxy):
                return self._on_template(self._site, args[0], args[1:], kwargs)
            op = _draw if name in KERNELS and name not in ("_standard_gamma", "native_dropout") else _whole
            function = _on_copy(self._site.function) if self._site.writes else self._site.function
            site = replace(self._site, function=function, writes=False)
            *results, self.state = op(register(site.op, site), self.state, self._choice, args, kwargs)
            new = iter(results)
            return tree_map_only(TensorProxy, lambda _: next(new), symbol.output)

    def _is_long(self, dropout: KernelCall) -> bool:
        """Such attention runs whole, so that it can go block by block."""
        return self._site.streams == "philox" and may_be_long(*dropout.args[0].shape[-2:])

    def _from_philox(self, kernel: str, arguments: Any, shape: Any, dtype: torch.dtype) -> Any:
        source = ThunderSource(self.state, self._site.draws[0], shape, dtype, self._site.device)
        return recipes.stream_of(kernel, arguments, source)

    def _on_template(self, site: PinnedSite, like: Any, args: Any, kwargs: Any) -> Any:
        """A draw that takes only the form of `like`, and so does not keep it from being fused away."""
        form = (tuple(like.shape), to_torch(like.dtype), str(to_torch(like.device)))
        choice = self._choice if site.layouts is self._site.layouts else None
        result, self.state = _template(register(site.op, site), self.state, choice, form, args, kwargs)
        return result

    def _dropout(self, x: Any, p: Any, own_layout: bool = False) -> Any:
        p, dtype = float(fakes(p)), to_torch(x.dtype)
        if self._site.streams == "philox":
            mask = self._from_philox("native_dropout", {"p": p}, x.shape, torch.bool)
        else:
            site = replace(self._site, function=_keep_mask, writes=False)
            mask = self._on_template(replace(site, layouts=[None]) if own_layout else site, x, (p,), {})
        return x * mask * recipes.dropout_scale(p, dtype, self._site.device)


def _on_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *args, **kwargs: function(x.clone(), *args, **kwargs)


def _run_template(name: str, state: Tensor, choice: int | None, form: Any, args: Any, kwargs: Any) -> Any:
    site, (shape, dtype, device) = NAMED[name], form
    layout = _layouts(site, choice)[0] or Layout(range(len(shape)))
    like = empty_in(layout, shape, dtype, torch.device(device))
    return _run_site(site, state, (like, *args), kwargs, ())


def _template_meta(name: str, state: Any, choice: Any, form: Any, args: Any, kwargs: Any) -> Any:
    with FakeTensorMode():
        like = torch.empty(fakes(form[0]), dtype=form[1], device=form[2])
        result = NAMED[name].function(like, *fakes(args), **fakes(kwargs))
    return proxy_like(result), TensorProxy(like=state)


_template = operator("pinned_draw_like", _template_meta, _run_template)


def _autocast(args: Any, kwargs: Any) -> Any:
    """Thunder applies autocast where it meets a torch function, and here it meets ours."""
    data, query = get_compile_data(), Given(args, kwargs)(0, "query")
    dtype = data and data.autocast_stack.get_dtype_for_device_if_enabled(to_torch(query.device).type)
    if not dtype or to_torch(query.dtype) == torch.float64:
        return args, kwargs
    floats = {id(proxy): thunder.torch.to(proxy, dtype) for proxy in _floats((args, kwargs))}
    return tree_map(lambda leaf: floats.get(id(leaf), leaf), (args, kwargs))


def _pinned_call_meta(name: str, state: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`pinned_call` in thunderfx, which leaves a call to Inductor if this raises, as it does unpinned."""
    site = NAMED[name]
    kind = thunder.torch._torch_to_thunder_function_map.get(site.function)
    if not isinstance(kind, SymbolKind) or prims.OpTags.AUTO_REGISTERED in (kind.tags or ()) or site.writes:
        raise NotImplementedError(f"Thunder has no {site.op} of its own")
    if kind is thunder.torch.scaled_dot_product_attention:
        args, kwargs = _autocast(args, kwargs)
    trace = get_tracectx()
    trace.push_scope([])
    try:
        output = kind(*args, **kwargs)
    finally:
        trace.pop_scope()
    pinner = Pinner(site, state)
    result = pinner.emit(BoundSymbol(kind, args, kwargs, output))
    return result if site.streams == "philox" else (result, pinner.state)


_pinned_call = SymbolKind("pinned_call", _pinned_call_meta, id="rngparity.pinned_call", _module=thunder.torch)
thunder.torch._torch_to_thunder_function_map[pinned_call] = _pinned_call
jit_ext._general_jit_lookaside_map[pinned_call] = jit_ext.ensure_recursive_proxies(
    jit_ext.interpreter_needs_wrap(_pinned_call)
)
