"""The operators that pinned traces call, and how nvFuser is to fuse them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core import devices, dtypes, prims, transforms
from thunder.core.compile_data import get_compile_data
from thunder.core.prims import PrimIDs
from thunder.core.proxies import IntegerProxy, TensorProxy
from thunder.core.trace import from_trace
from thunder.executors.torch_compile import torch_compile_ex
from thunder.executors.torchex import ex as torch_executor
from thunder.extend import ImplInfo, get_executor
from torch import Tensor

from rngparity.compat.patches import patch_for_good
from rngparity.pinning.common.philox_stream import philox
from rngparity.pinning.common.recipes import PhiloxSource
from rngparity.pinning.common.sites import NAMED

if _HAS_NVFUSER := get_executor("nvfuser") is not None:
    from thunder.executors import nvfuserex_impl as nvfuser


def _with_keys_read_early(fusion_pass: Callable[[Any], Any], trace: Any) -> Any:
    """Only neighbours are fused, so a key that is read just before each draw would part them all."""
    symbols, key_reader = trace.bound_symbols, f"run_{_seed_and_offset.name}"
    if not any(symbol.sym.name == key_reader for symbol in symbols):
        return fusion_pass(trace)
    made_at: dict[str, int] = {}
    places = []
    for at, symbol in enumerate(symbols):
        places.append(made_at.get(symbol.args[0].name, -1) if symbol.sym.name == key_reader else at)
        for result in symbol.flat_proxy_outs:
            made_at.setdefault(result.name, at)
    hoisted = from_trace(trace)
    hoisted.bound_symbols = [symbols[at] for at in sorted(range(len(symbols)), key=places.__getitem__)]
    return fusion_pass(hoisted)


def _with_padded_draws_cut(create_fusion: Callable[..., Any], symbols: Sequence[Any], *rest: Any) -> Any:
    """nvFuser would zero the edges of a draw that it pads, as `programs.fusion.shielded` describes."""
    padded: set[str] = set()
    for symbol in reversed(symbols):
        is_pad = symbol.sym.id in (PrimIDs.PAD, PrimIDs.CAT)
        if is_pad or any(result.name in padded for result in symbol.flat_proxy_outs):
            padded.update(operand.name for operand in symbol.flat_proxy_args)

    def shielded(symbol: Any) -> Any:
        is_padded_draw = symbol.sym in (_native_uniform, _native_normal) and symbol.output.name in padded
        return symbol.from_bsym(kwargs=symbol.kwargs | {"cut": True}) if is_padded_draw else symbol

    return create_fusion(list(map(shielded, symbols)), *rest)


def _keep_alive(symbol: Any) -> None:
    """What the first argument names joins the globals of the compiled trace, whether forward or backward."""
    if isinstance(name := symbol.args[0], str) and name in NAMED:
        symbol._call_ctx = {**(symbol._call_ctx or {}), name: NAMED[name]}


def operator(name: str, meta: Callable[..., Any], run: Callable[..., Any], *, constant: bool = True) -> Any:
    """A primitive that the torch executor runs, whichever others are listed. A constant has no gradient."""
    symbol = prims.make_prim(f"rngparity.{name}", name, meta=meta, _bind_postprocess=_keep_alive)
    implementation = torch_executor.register_operator(
        f"run_{name}", meta=meta, fn=run, bind_postprocess=_keep_alive
    )
    torch_executor.register_implementation(symbol, implementation, checker=lambda *_, **__: True)
    if constant:
        transforms.nondifferentiable_vjp_symbols.add(symbol.id)
    return symbol


def proxy_like(tensor: Tensor) -> Any:
    device, dtype = devices.to_device(tensor.device), dtypes.to_dtype(tensor.dtype)
    return TensorProxy(shape=tuple(tensor.shape), device=device, dtype=dtype, requires_grad=False)


def _numbers_meta(shape: Sequence[int], device: str, dtype: torch.dtype) -> Any:
    return TensorProxy(shape=shape, device=devices.to_device(device), dtype=dtypes.to_dtype(dtype))


def _philox_meta(state: Any, draw: int, shape: Any, device: str, dtype: torch.dtype, normal: bool) -> Any:
    return _numbers_meta(shape, device, dtype)


def _run_philox(state: Tensor, draw: int, shape: Any, device: str, dtype: torch.dtype, normal: bool) -> Any:
    return philox(state.to(device), draw, shape, dtype, normal)


_philox = operator("pinned_philox", _philox_meta, _run_philox)
torch_compile_ex._implmap[_philox.id] = ImplInfo()

_seed_and_offset = operator(
    "pinned_seed_and_offset",
    lambda state, draw: (IntegerProxy(value=None), IntegerProxy(value=None)),
    lambda state, draw: (int(state[0]), int(state[1]) + draw),
)


def _explicit(name: str, normal: bool) -> Any:
    """nvFuser's own op with an explicit seed and offset."""

    def meta(shape: Any, device: str, dtype: torch.dtype, *, seed: Any, offset: Any) -> Any:
        return _numbers_meta(shape, device, dtype)

    def run(shape: Any, device: str, dtype: torch.dtype, *, seed: int, offset: int) -> Any:
        return philox(torch.tensor([seed, offset], device=device), 0, shape, dtype, normal)

    def translate(
        shape: Any, device: str, dtype: torch.dtype, *, seed: Any, offset: Any, **context: Any
    ) -> Any:
        fd = context["fd"]
        low, high, seed, offset, *sizes = (
            nvfuser.getnv(value, fd, context["lc_to_nv_map"]) for value in (0.0, 1.0, seed, offset, *shape)
        )
        nvfuser._select_device(fd, devices.to_device(device))
        nv_dtype = nvfuser.lcdtype_to_nvdtype(dtypes.to_dtype(dtype))
        op = fd.ops.normal if normal else fd.ops.uniform
        numbers = op(low, high, sizes, dtype=nv_dtype, rng_seed=seed, rng_offset=offset)
        return fd.ops.segment_set(numbers) if context.get("cut") else numbers

    symbol = operator(name, meta, run)
    if _HAS_NVFUSER:
        nvfuser.register_supported(symbol, translate, lambda shape, *_, **__: 0 not in shape and bool(shape))
    return symbol


_native_uniform = _explicit("pinned_uniform_philox", normal=False)
_native_normal = _explicit("pinned_normal_philox", normal=True)


if _HAS_NVFUSER:
    patch_for_good(nvfuser.ex, "fusion_pass", _with_keys_read_early)
    patch_for_good(nvfuser, "create_fd", _with_padded_draws_cut)


def _run_check(holds: Tensor, message: str) -> Tensor:
    torch._assert_async(holds, message)
    return holds.clone()


_check = operator("pinned_check", lambda holds, message: TensorProxy(like=holds), _run_check)


class ThunderSource(PhiloxSource):
    def numbers(self, dtype: torch.dtype, normal: bool = False) -> Any:
        shape, device = tuple(self.shape), str(self.device)
        if self.device.type != "cuda" or all(e.name != "nvfuser" for e in get_compile_data().executors_list):
            return _philox(self.state, self.draw, shape, device, dtype, normal)
        seed, offset = _seed_and_offset(self.state, self.draw)
        if not normal:
            return _native_uniform(shape, device, dtype, seed=seed, offset=offset)
        # nvFuser turns a uniform that rounds to 1 into 0, whose logarithm is not the 0 that it should be.
        value = _native_normal(shape, device, dtype, seed=seed, offset=offset)
        return value.masked_fill(~(value.abs() < math.inf), 0.0)

    def checked(self, result: Any, conditions: Any, message: str) -> Any:
        # Thunder's forward pass keeps only what leads to an output.
        return result.masked_fill(~_check(conditions.all(), message), 0)
