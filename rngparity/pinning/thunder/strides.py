"""A Thunder trace run again on fake tensors, as the torch calls that the program made.

Thunder's proxies have no strides, and eager's numbers depend on them.
"""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import thunder.torch
import torch
from thunder.core import devices, dtypes, prims
from thunder.core.proxies import NumberProxy, Proxy, TensorProxy
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rngparity.core.portable import uniform_like
from rngparity.pinning.common.eager_stream import empty_at, lead_of
from rngparity.pinning.common.real_strides import fakes_with_real_strides, warn_of_lost_layout
from rngparity.pinning.common.sites import Layouts, layouts_of
from rngparity.tracing.kernels import tensors_in
from rngparity.tracing.thunder_traces import Symbol


def _uniform(shape: Sequence[int], minval: float = 0.0, maxval: float = 1.0, **form: Any) -> Tensor:
    return torch.empty(shape, **form).uniform_(minval, maxval)


def _convolution(*args: Any) -> Tensor:
    *leading, is_transposed, output_padding, groups = args
    return torch.convolution(*leading, bool(is_transposed), output_padding, groups)  # type: ignore[call-arg]


@cache
def _functions() -> dict[Any, list[Callable[..., Any]]]:
    functions: dict[Any, list[Callable[..., Any]]] = defaultdict(list)
    for function, symbol in thunder.torch._torch_to_thunder_function_map.items():
        functions[getattr(symbol, "id", None)].append(function)
    own = {
        thunder.torch.uniform_like: uniform_like,
        thunder.torch.uniform: _uniform,
        prims.uniform: _uniform,
        prims.randn: torch.randn,
        prims.randint: torch.randint,
        thunder.torch.exponential: lambda a, rate=1, generator=None: torch.empty_like(a).exponential_(rate),
        prims.transpose: torch.permute,
        prims.squeeze: torch.squeeze,
        prims.convert_element_type: Tensor.to,
        prims.convolution: _convolution,  # autocast puts these three in the place of torch's calls
        prims.linear: torch.nn.functional.linear,
        prims.matmul: torch.matmul,
        prims.update_aliases: tuple,
        prims.shallow_copy: lambda a: a,
    }
    functions.update({symbol.id: [function] for symbol, function in own.items()})
    return functions


def torch_functions(symbol: Symbol) -> list[Callable[..., Any]]:
    """The torch functions that Thunder takes this symbol for."""
    if functions := _functions().get(symbol.sym.id):
        return functions
    # Thunder's table has dispatchers in the place of `add`, `silu` and their like.
    for home in torch, torch.nn.functional:
        namesake = getattr(home, symbol.sym.name, None)
        if symbol.sym.id == f"{home.__name__}.{symbol.sym.name}" and callable(namesake):
            return [namesake]
    return []


def to_torch(value: Any) -> Any:
    if isinstance(value, devices.Device):
        return devices.to_torch_device(value)
    return dtypes.to_torch_dtype(value) if isinstance(value, dtypes.dtype) else value


def fakes(tree: Any, known: Mapping[str, Any] | None = None) -> Any:
    """Proxies as torch's own values: the `known` ones, or contiguous. Call it under a fake mode."""

    def fake(value: Any) -> Any:
        if isinstance(value, Proxy) and known and value.name in known:
            return known[value.name]
        if isinstance(value, TensorProxy):
            return torch.empty(fakes(value.shape), dtype=to_torch(value.dtype), device=to_torch(value.device))
        return value.value if isinstance(value, NumberProxy) else to_torch(value)

    return tree_map(fake, tree)


def _spellings(symbol: Symbol, values: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Thunder passes by position what torch may take only by name, as `sort` does `stable`.

    It also passes None for options of its own, as `tril` does `fill_value`.
    """
    args, kwargs = fakes((symbol.args, symbol.kwargs), values)
    spellings = [(args, kwargs)]
    names = list(inspect.signature(symbol.sym.meta).parameters) if symbol.sym.meta else []
    if len(names) >= len(args):
        spellings.append((args[:1], dict(zip(names[1:], args[1:], strict=False)) | kwargs))
    return spellings + [(a, {name: v for name, v in k.items() if v is not None}) for a, k in spellings]


def _run(symbol: Symbol, values: dict[str, Any]) -> None:
    outputs = [proxy for proxy in symbol.flat_outs if isinstance(proxy, TensorProxy)]
    if not outputs:
        return
    for function, (args, kwargs) in itertools.product(torch_functions(symbol), _spellings(symbol, values)):
        with suppress(Exception):  # a function and the method of its name may differ in their arguments
            results = [leaf for leaf in tree_leaves(function(*args, **kwargs)) if isinstance(leaf, Tensor)]
            if [tuple(result.shape) for result in results] == [fakes(tuple(p.shape)) for p in outputs]:
                values.update((proxy.name, result) for proxy, result in zip(outputs, results, strict=True))
                return
    for part in symbol.subsymbols:
        _run(part, values)


def _is_lost(symbol: Symbol, values: Mapping[str, Any]) -> bool:
    """Whether eager may lay out its results otherwise. Unknown ones are taken to be contiguous."""
    results = [values.get(proxy.name) for proxy in symbol.flat_outs if isinstance(proxy, TensorProxy)]
    if symbol.sym.name == "max_pool1d":  # on the CPU its kernel depends on whether a gradient is needed
        return any(each is not None and each.is_cpu and not each.is_contiguous() for each in results)
    operands = tensors_in([values.get(proxy.name) for proxy in symbol.flat_proxy_args])
    return any(each is None for each in results) and not all(map(Tensor.is_contiguous, operands))


class LayoutTable:
    """The layouts that eager gives a trace's draws, for each set of strides that its inputs have had."""

    def __init__(self, symbols: Sequence[Symbol], inputs: Sequence[str], draws: Sequence[Symbol]) -> None:
        self._symbols, self._inputs, self._draws = symbols, inputs, draws
        self._choices: dict[Any, int] = {}
        self.layouts: list[list[Layouts]] = [[] for _ in draws]

    def choose(self, tensors: Sequence[Tensor]) -> int:
        strides = tuple((tensor.stride(), lead_of(tensor)) for tensor in tensors)
        if strides not in self._choices:
            forms: Any = [(t.shape, {"dtype": t.dtype, "device": t.device}) for t in tensors]
            with fakes_with_real_strides():
                pairs = zip(forms, strides, strict=True)
                inputs = [empty_at(lead, shape, steps, **kind) for (shape, kind), (steps, lead) in pairs]
                values = dict(zip(self._inputs, inputs, strict=True))
                self._follow(values)
                found = [layouts_of(*fakes((draw.args, draw.kwargs), values)) for draw in self._draws]
            for known, layouts in zip(self.layouts, found, strict=True):
                known.append(layouts)
            self._choices[strides] = len(self._choices)
        return self._choices[strides]

    def _follow(self, values: dict[str, Any]) -> None:
        lost: dict[str, str] = {}  # each proxy whose layout is unknown, with the op that is to blame
        for symbol in self._symbols:
            _run(symbol, values)
            culprit = next((lost[proxy.name] for proxy in symbol.flat_proxy_args if proxy.name in lost), None)
            if culprit and any(symbol is draw for draw in self._draws):
                warn_of_lost_layout(culprit)
            if symbol.sym.name != "contiguous" and (culprit or _is_lost(symbol, values)):
                lost |= {proxy.name: culprit or symbol.sym.name for proxy in symbol.flat_proxy_outs}
