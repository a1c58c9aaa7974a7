"""Stand-ins for the flash, memory-efficient and cuDNN attention kernels.

They keep the real kernels' signatures, layouts and refusals, so that torch's own choice among them runs.
Their masks follow the CUDA generator, but are not a GPU's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from rngparity.simulator.attention import Attention
from rngparity.simulator.eager.generators import host_generator, reserve_unmodelled
from rngparity.simulator.eager.host import host_view
from rngparity.simulator.errors import SimulatorError

_HALVES = (torch.float16, torch.bfloat16)
_KINDS = ("flash", "efficient", "cudnn")
_Arguments = dict[str, Any]


def _require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _refuse_as_the_kernel_does(kind: str, a: _Arguments) -> None:
    query, bias = a["query"], a.get("attn_bias")
    operands = {name: a[name] for name in ("query", "key", "value")}
    dtypes = (*_HALVES, torch.float32) if kind == "efficient" else _HALVES
    _require(query.dtype in dtypes, f"{kind} attention does not support {query.dtype}")
    for name, tensor in operands.items():
        _require(tensor.dim() == 4 and tensor.dtype == query.dtype, f"{name} must be 4-D, of query's dtype")
        _require(tensor.stride(-1) == 1, f"{name}: last dimension must be contiguous")
        _require(tensor.size(-1) * tensor.itemsize % 16 == 0, f"{name}'s head size must fill whole 16 bytes")
        _require(
            kind == "efficient" or tensor.size(-1) <= 256, f"{kind} attention's head size is at most 256"
        )
    if kind != "efficient":
        return
    if bias is not None:
        _require(bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
        _require(bias.stride(-1) == 1, "attn_bias: wrong alignment (last dimension must be contiguous)")
        operands["attn_bias"] = bias
    for name, tensor in operands.items():
        _require(tensor.data_ptr() % 16 == 0, f"{name} is not correctly aligned")
        for letter, size, stride in zip("BHM", tensor.shape, tensor.stride(), strict=False):
            is_aligned = size <= 1 or stride * tensor.itemsize % 16 == 0
            _require(is_aligned, f"{name} is not correctly aligned (stride{letter})")


def _on_host(kind: str, a: _Arguments, seed: int, offset: int) -> Attention:
    query, key, value = (host_view(a[name]) for name in ("query", "key", "value"))
    bias, p, mask = a.get("attn_bias"), a["dropout_p"], None
    if p:
        # Each kernel has a layout of its own, so each gives another mask from one state.
        shape = (len(_KINDS), *query.shape[:3], key.size(2))
        units = torch.rand(shape, generator=host_generator(seed, offset), dtype=torch.float32, device="cpu")
        mask = units[_KINDS.index(kind)] >= p
    return Attention(
        query, key, value, None if bias is None else host_view(bias), mask, p, a["is_causal"], a["scale"]
    )


def _allocated(op: OpOverload, a: _Arguments) -> list[Any]:
    """The op's results, unfilled, with the shapes and strides that torch's meta kernel promises."""

    def on(device: Any, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)

    return [on(a["query"].device, each) for each in op(**{name: on("meta", v) for name, v in a.items()})]


def _forward(kind: str, op: OpOverload, a: _Arguments) -> tuple[Any, ...]:
    _refuse_as_the_kernel_does(kind, a)
    if a.get("return_debug_mask"):
        raise SimulatorError("the simulated device does not model attention's debug mask")
    name, device = op.overloadpacket.__name__, a["query"].device
    seed, offset = reserve_unmodelled(name, None, device) if a["dropout_p"] else (0, 0)
    results, (output, totals) = _allocated(op, a), _on_host(kind, a, seed, offset).forward()
    host_view(results[0]).copy_(output)
    if results[1].numel():  # it may be padded, or have a last dimension of one
        host_view(results[1]).zero_().flatten(2)[..., : totals.size(2)].copy_(totals)
    position = torch.tensor([seed, 4 * offset], dtype=torch.uint64, device="cpu")
    if kind == "flash":
        host_view(results[6]).copy_(position)
    else:
        at = slice(2, 4) if kind == "efficient" else slice(6, 8)
        results[at] = [
            each.to("cpu" if kind == "efficient" else device, copy=True)
            for each in position.view(torch.int64)
        ]
    return tuple(results)


def _backward(kind: str, op: OpOverload, a: _Arguments) -> tuple[Any, ...]:
    _refuse_as_the_kernel_does(kind, a)
    seed, offset = 0, 0
    if a["dropout_p"]:
        held = a["philox_seed"], a["philox_offset"]
        seed, offset = (
            host_view(held[0]).tolist() if kind == "flash" else (int(each) % 2**64 for each in held)
        )
    grads = _on_host(kind, a, seed, offset // 4).backward(host_view(next(iter(a.values()))))
    results = _allocated(op, a)
    for result, grad in zip(results, grads, strict=False):
        if result is not None:
            host_view(result).copy_(grad.sum_to_size(result.shape))
    return tuple(results)


def _kernel(run: Callable[[str, OpOverload, _Arguments], Any], kind: str, name: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        op = getattr(torch.ops.aten, name).default
        schema = op._schema.arguments
        defaults = {each.name: each.default_value for each in schema}
        return run(kind, op, defaults | dict(zip(defaults, args, strict=False)) | kwargs)

    return kernel


STAND_INS = {
    name: _kernel(run, kind, name)
    for kind in _KINDS
    for run, suffix in ((_forward, ""), (_backward, "_backward"))
    for name in [f"_scaled_dot_product_{kind}_attention{suffix}"]
}
