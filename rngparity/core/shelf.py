"""Where a check keeps tensors between runs: off the GPU, and on disk once they are many and large."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from rngparity.core.heap import note_freed
from rngparity.core.scratch import Extent, memory_at, stored
from rngparity.core.tensor_kinds import is_plain

K = TypeVar("K", bound=Hashable)

SMALL = 2**14
"""In bytes. A smaller tensor never goes to disk."""
IN_MEMORY = 2**24
"""How many bytes of the other tensors stay in memory, so that a small check needs no disk."""
_HEAD = 1024

_sizes_in_memory: list[int] = []


@contextmanager
def unobserved() -> Iterator[None]:
    """A block that no mode sees. Keeping a tensor is no part of the program, even in the middle of it."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _memory_of(storage: torch.UntypedStorage) -> memoryview:
    return memory_at(storage.data_ptr(), storage.nbytes())


class Shelved:
    """A tensor that is put away, with all of its storage. Nobody may write to it afterwards.

    It comes back with the same bits, strides and offset. One that is not plain is kept as it is.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._kept: Tensor | Extent = tensor
        self._device: torch.device | None = None
        if not is_plain(tensor) or (tensor.is_cpu and tensor.untyped_storage().nbytes() < SMALL):
            return
        with unobserved():
            self._device, self._dtype = tensor.device, tensor.dtype
            self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
            storage = tensor.untyped_storage().cpu()
            size = storage.nbytes()
            if size < SMALL:
                self._kept = self._on(storage)
            elif size + sum(_sizes_in_memory) <= IN_MEMORY:
                self._kept = self._on(storage)
                _sizes_in_memory.append(size)
                weakref.finalize(self, _sizes_in_memory.remove, size)
            else:
                self._kept = stored(_memory_of(storage))
                note_freed(size)

    @classmethod
    def copy_of(cls, tensor: Tensor) -> "Shelved":
        """A CPU copy of a plain tensor that may yet be written to. Writing it to disk is copy enough."""
        fills_storage = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        if tensor.is_cpu and fills_storage and tensor.nbytes >= SMALL:
            direct = cls(tensor)
            if isinstance(direct._kept, Extent):
                return direct
            del direct  # so that the copy gets its place in memory
        return cls(tensor.detach().to("cpu", copy=True))

    @property
    def shape(self) -> torch.Size:
        return self._kept.shape if isinstance(self._kept, Tensor) else self._geometry[1]

    def load(self) -> Tensor:
        """The tensor, on its own device. The caller must not write to it."""
        if isinstance(self._kept, Tensor) and (self._device is None or self._device.type == "cpu"):
            return self._kept
        with unobserved():
            if isinstance(self._kept, Tensor):
                storage = self._kept.untyped_storage()
            else:
                storage = torch.UntypedStorage(self._kept.size, device="cpu")
                self._kept.read_into(_memory_of(storage))
            octets = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            return self._on(octets.to(self._device).untyped_storage())

    def head(self) -> Tensor | None:
        """The first elements of a contiguous tensor on disk, on the CPU. None for any other."""
        if not isinstance(self._kept, Extent):
            return None
        offset, shape, strides = self._geometry
        if offset or tuple(strides) != make_contiguous_strides_for(shape):
            return None
        with unobserved():
            head = torch.empty(min(shape.numel(), _HEAD), dtype=self._dtype, device="cpu")
            self._kept.read_into(_memory_of(head.untyped_storage()))
        return head

    def is_copy_of(self, other: "Shelved") -> bool:
        """True only if the two are equal bit for bit. False tells nothing. Neither is read."""
        if not isinstance(self._kept, Extent) or self._kept is not other._kept:
            return False
        return (self._dtype, self._geometry) == (other._dtype, other._geometry)

    def has_bytes(self, octets: Tensor) -> bool:
        """Whether its storage holds exactly the bytes of this contiguous tensor."""
        octets = octets.cpu()
        data = memory_at(octets.data_ptr(), octets.nbytes)
        if isinstance(self._kept, Extent):
            return self._kept.equals(data)
        return bytearray(_memory_of(self._kept.untyped_storage())) == data

    def _on(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._geometry)


class Shelf(Mapping[K, Tensor]):
    """Shelved tensors by name. Each is loaded when it is asked for, so go through them one at a time."""

    def __init__(self, items: Mapping[K, Shelved] | None = None) -> None:
        self._items = dict(items or {})

    @classmethod
    def of(cls, tensors: Iterable[tuple[K, Tensor]]) -> "Shelf[K]":
        return cls({name: Shelved(tensor) for name, tensor in tensors})

    def __getitem__(self, name: K) -> Tensor:
        return self._items[name].load()

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[K]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __or__(self, other: "Shelf[K]") -> "Shelf[K]":
        return Shelf(self._items | other._items)

    def shape(self, name: K) -> torch.Size:
        return self._items[name].shape

    def head(self, name: K) -> Tensor | None:
        return self._items[name].head() if name in self else None

    def shares(self, name: K, other: Mapping[K, Tensor]) -> bool:
        """True only if both have the same bits under this name. False tells nothing."""
        if not isinstance(other, Shelf) or name not in self or name not in other:
            return False
        return self._items[name].is_copy_of(other._items[name])


class ShelvedArguments:
    """The arguments of a call. `copy` makes a tensor safe to keep. Small ones stay on their device."""

    def __init__(self, arguments: Any, copy: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        self._is_shelved = False

        def keep(tensor: Tensor) -> Tensor | Shelved:
            made = copy(tensor)
            if not is_plain(made) or made.untyped_storage().nbytes() < SMALL:
                return made  # a search for streams asks for these thousands of times
            self._is_shelved = True
            return Shelved(made)

        self._kept = tree_map_only(Tensor, keep, arguments)

    def load(self) -> Any:
        return tree_map_only(Shelved, Shelved.load, self._kept) if self._is_shelved else self._kept


class Derived(Mapping[K, Tensor]):
    """Tensors that are computed when they are asked for. Only the last is kept."""

    def __init__(self, names: Iterable[K], compute: Callable[[K], Tensor]) -> None:
        self._names, self._compute = dict.fromkeys(names), compute
        self._last: dict[K, Tensor] = {}

    def __getitem__(self, name: K) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._last:
            self._last.clear()
            self._last[name] = self._compute(name)
        return self._last[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[K]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
