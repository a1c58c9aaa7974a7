"""A Thunder trace run again on fake tensors, as the torch calls that the program made.

Thunder's proxies have no strides, and eager's numbers depend on them.
"""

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
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map

from rngparity.core.portable import uniform_like
from rngparity.pinning.common.sites import Layouts, layouts_of
from rngparity.tracing.thunder_traces import Symbol


def _uniform(shape: Sequence[int], minval: float = 0.0, maxval: float = 1.0, **form: Any) -> Tensor:
    return torch.empty(shape, **form).uniform_(minval, maxval)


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
        prims.update_aliases: tuple,
        prims.shallow_copy: lambda a: a,
    }
    functions.update({symbol.id: [function] for symbol, function in own.items()})
    return functions


def torch_functions(symbol: Symbol) -> list[Callable[..., Any]]:
    """The torch functions that Thunder takes this symbol for."""
    if functions := _functions().get(symbol.sym.id):
        return functions
    namesake = getattr(torch, symbol.sym.name, None)  # Thunder's table has dispatchers for `add` and its like
    return [namesake] if symbol.sym.id == f"torch.{symbol.sym.name}" and callable(namesake) else []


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


def _run(symbol: Symbol, values: dict[str, Any]) -> None:
    outputs = [proxy for proxy in symbol.flat_outs if isinstance(proxy, TensorProxy)]
    if not outputs:
        return
    args, kwargs = fakes((symbol.args, symbol.kwargs), values)
    for function in torch_functions(symbol):
        with suppress(Exception):  # a function and the method of its name may differ in their arguments
            results = [leaf for leaf in tree_leaves(function(*args, **kwargs)) if isinstance(leaf, Tensor)]
            if [tuple(result.shape) for result in results] == [fakes(tuple(p.shape)) for p in outputs]:
                values.update((proxy.name, result) for proxy, result in zip(outputs, results, strict=True))
                return
    for part in symbol.subsymbols:
        _run(part, values)


def eager_layouts(
    symbols: Sequence[Symbol], inputs: Mapping[str, tuple[Any, ...]], wanted: Sequence[Symbol]
) -> list[Layouts]:
    """How eager would lay out the arguments of the `wanted` symbols, given each input's form."""
    with FakeTensorMode(), torch.no_grad():
        values = {
            name: torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for name, (shape, strides, dtype, device) in inputs.items()
        }
        for symbol in symbols:
            _run(symbol, values)
        return [layouts_of(*fakes((symbol.args, symbol.kwargs), values)) for symbol in wanted]
