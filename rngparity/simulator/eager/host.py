"""Run an op's CPU kernel on "device" memory, which is host memory."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from rngparity.simulator.errors import SimulatorError

_CPU = torch.device("cpu")
# CUDA lets these take CPU tensors with dimensions: indices, lengths or scalars.
_MIXED_DEVICE_OPS = (
    "aten::index",
    "aten::_index_put_impl_",
    "aten::_ctc_loss",
    "aten::_foreach_",
    "aten::_fused_",
)


def host_view(tensor: Tensor, storages: dict[int, Any] | None = None) -> Tensor:
    """The same memory as a CPU tensor. Views made with the same `storages` can be seen to overlap."""
    if not tensor.is_cuda:
        return tensor
    _require_dense(tensor)
    storages = {} if storages is None else storages
    memory = tensor.untyped_storage()
    address = memory.data_ptr()
    if address not in storages:
        storages[address] = torch._C._construct_storage_from_data_pointer(address, _CPU, memory.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    view.set_(storages[address], tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        torch._C._set_conj(view, True)
    if tensor.is_neg():
        torch._C._set_neg(view, True)
    return view


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy with the same strides."""
    _require_dense(tensor)
    tensor = tensor.resolve_conj().resolve_neg()
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), copy.untyped_storage().nbytes())
    return copy


def run_on_host(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Call `op` with CPU views of its CUDA arguments, and move its results to their device."""
    call = _HostCall(op)
    host_args = [call.argument(value) for value in args]
    host_kwargs = {name: call.argument(value) for name, value in kwargs.items()}
    # A view of device memory cannot be resized, so `out=` arguments are computed in copies.
    outs = [argument.name for argument in op._schema.arguments if argument.is_out] if kwargs else []
    outs = [name for name in outs if isinstance(kwargs[name], Tensor)]
    for name in outs:
        host_kwargs[name] = call.stand_in(kwargs[name], host_kwargs[name].clone())
    result = _overload_for(op, args)(*host_args, **host_kwargs)
    for name in outs:
        _fill_out(kwargs[name], host_kwargs[name])
    return call.result(result)


def _require_dense(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise SimulatorError("the simulated device does not model sparse or quantized tensors")


def _overload_for(op: OpOverload, args: tuple[Any, ...]) -> Any:
    """A scalar that C++ had wrapped in a tensor arrives as a number, which only another overload may take."""
    for value, argument in zip(args, op._schema.arguments, strict=False):
        if isinstance(value, int | float | complex) and isinstance(argument.type, torch.TensorType):
            return op.overloadpacket
    return op


def _fill_out(out: Tensor, computed: Tensor) -> None:
    if out.shape != computed.shape:
        out.resize_(computed.shape)
        out.as_strided_(computed.shape, torch.empty_like(computed).stride())
    host_view(out).copy_(computed)


class _HostCall:
    """Translates one call's arguments to the host, and its results back."""

    def __init__(self, op: OpOverload) -> None:
        self._name = op._schema.name
        self._device: torch.device | None = None
        self._storages: dict[int, Any] = {}
        self._originals: dict[int, Tensor] = {}
        self._views: dict[int, Tensor] = {}

    def argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_cuda:
                self._use(value.device)
                if id(value) not in self._views:
                    self._views[id(value)] = self.stand_in(value, host_view(value, self._storages))
                return self._views[id(value)]
            if value.dim() and not self._name.startswith(_MIXED_DEVICE_OPS):
                self._use(value.device)
        elif isinstance(value, list | tuple):
            return [self.argument(item) for item in value]
        elif isinstance(value, torch.device):
            self._use(value)
            return _CPU
        return value

    def stand_in(self, original: Tensor, host: Tensor) -> Tensor:
        self._originals[id(host)] = original
        return host

    def result(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self._originals:
                return self._originals[id(value)]
            return to_device(value, self._device or torch.device("cuda"))
        if isinstance(value, list | tuple):
            return type(value)(map(self.result, value))
        return value

    def _use(self, device: torch.device) -> None:
        if self._device not in (None, device) and not self._name.startswith("aten::_foreach_"):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{self._device} and {device}, in {self._name}"
            )
        self._device = device
