"""Copying a program, with all that it refers to, to another process or onto the GPU."""

import io
import marshal
import pickle
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from rngparity import generators
from rngparity.core.errors import UsageError
from rngparity.core.wording import describe
from rngparity.tracing.calls import is_standard_library
from rngparity.tracing.flow import memory_of
from rngparity.tracing.kernels import same_generator


@dataclass(frozen=True, eq=False)
class _SharedBytes:
    """A storage, pickled once for all the tensors that share it."""

    data: bytes
    device: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _storage, (self.data, self.device)


def _storage(data: bytes, device: str) -> torch.UntypedStorage:
    octets = (
        torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
    )
    return octets.to(device, copy=True).untyped_storage()


def _tensor(
    storage: torch.UntypedStorage, dtype: torch.dtype, view: Any, kind: type, needs_grad: bool
) -> Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view)
    if kind is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, needs_grad)
    return tensor.requires_grad_(needs_grad)


def _cuda_generator(seed: int) -> torch.Generator:
    return torch.Generator("cuda").manual_seed(seed)


def _global_generator(name: str) -> object:
    return torch.default_generator if name == "torch" else getattr(generators, name)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, to_cuda: bool) -> None:
        super().__init__(file)
        self._to_cuda = to_cuda
        self._memory: dict[int, tuple[Tensor, _SharedBytes]] = {}

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, CodeType):  # cloudpickle would erase the file name, which names the draws
            return marshal.loads, (marshal.dumps(thing),)
        if isinstance(thing, FunctionType):
            # A copy's globals are no module's. Given a `__name__`, Dynamo would look them up in that module.
            kept = {key: thing.__globals__.get(key) for key in ("__package__", "__file__")}
            self.globals_ref.setdefault(id(thing.__globals__), kept)
        for name in ("PYTHON_GLOBAL", "NUMPY_GLOBAL"):
            if thing is getattr(generators, name):
                return _global_generator, (name,)
        if isinstance(thing, torch.Generator) and self._to_cuda:
            return _cuda_generator, (thing.initial_seed(),)
        if same_generator(thing, torch.default_generator):
            return _global_generator, ("torch",)
        if isinstance(thing, torch.device) and self._to_cuda:
            return torch.device, ("cuda",)
        is_plain = type(thing) in (Tensor, torch.nn.Parameter)
        if is_plain and thing.layout == torch.strided and not thing.is_nested:
            return self._reduce_tensor(thing.resolve_conj().resolve_neg())
        return super().reducer_override(thing)

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        memory, device = memory_of(tensor), "cuda" if self._to_cuda else str(tensor.device)
        if memory not in self._memory:
            octets = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
            self._memory[memory] = (tensor, _SharedBytes(octets.cpu().numpy().tobytes(), device))
        view = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        arguments = (self._memory[memory][1], tensor.dtype, view, type(tensor), tensor.requires_grad)
        return _tensor, arguments, vars(tensor) or None, None, None, _set_attributes


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def loads(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:  # unpickling imports the user's modules, and runs their methods
        raise UsageError(f"the program cannot be unpickled: {describe(error)}") from error


def is_users(module: str | None) -> bool:
    """Whether a module is neither installed nor ours."""
    path = getattr(sys.modules.get(module or ""), "__file__", None)
    is_installed = path is None or "-packages" in path or is_standard_library(path)
    return not is_installed and str(module).partition(".")[0] != "rngparity"


def dumps(thing: Any, *, to_cuda: bool = False, sources: Iterable[Any] = ()) -> bytes:
    """A pickle in which the user's modules that define `sources` go by value, with their present globals."""
    names = {getattr(source, "__module__", None) for source in sources}
    file = io.BytesIO()
    with ExitStack() as stack:
        for name in names - cloudpickle.list_registry_pickle_by_value():
            if is_users(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        _Pickler(file, to_cuda).dump(thing)
    return file.getvalue()
