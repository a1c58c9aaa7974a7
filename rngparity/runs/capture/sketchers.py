"""Choosing how tensors are read: in place by the C if they allow it, or else by their devices' sketchers."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from rngparity.runs.capture import cpu_sketches
from rngparity.runs.capture.graphs import FLOAT32_EPSILON, epsilon_of
from rngparity.runs.capture.sketches import Sketcher
from rngparity.runs.capture.tensors import CHUNK, addresses_of, all_readable, first_elements

Value = Tensor | bytes
"""A result on its device, or its bytes."""


class Sketchers:
    """One for each device. `in_c` is the CPU's, or None where it cannot be built."""

    def __init__(self) -> None:
        loaded = cpu_sketches.library()
        self.in_c = None if loaded is None else cpu_sketches.CpuSketcher(loaded)
        self._by_torch = cache(Sketcher)

    def of(self, tensor: Tensor) -> Sketcher | cpu_sketches.CpuSketcher:
        return self.in_c if self.in_c is not None and tensor.is_cpu else self._by_torch(tensor.device)


class TensorGroup:
    """Tensors that are located once, and may then be sketched several times, all or in part."""

    def __init__(self, sketchers: Sketchers, tensors: Sequence[Tensor]) -> None:
        self.tensors, self._sketchers = tensors, sketchers
        self._addresses = sketchers.in_c and addresses_of(tensors, torch.float32)
        self.lengths = list(map(Tensor.numel, tensors))

    @property
    def epsilon(self) -> float:
        return FLOAT32_EPSILON if self._addresses else epsilon_of([each.dtype for each in self.tensors])

    @property
    def is_readable(self) -> bool:
        return bool(self._addresses) or len(all_readable(self.tensors)) == len(self.tensors)

    def sketches(
        self,
        width: int,
        part: slice = slice(None),
        most: int | None = None,
        *,
        with_checksum: bool = False,
        may_be_masked: bool = False,
    ) -> list[tuple[Value, Value | None]]:
        """A sketch and a checksum for each device. `most` limits the elements read of each tensor."""
        if self._addresses and (in_c := self._sketchers.in_c):
            lengths = self.lengths[part] if most is None else [min(n, most) for n in self.lengths[part]]
            if sum(lengths) <= CHUNK:
                return [in_c.sketch_at(self._addresses[part], lengths, width, may_be_masked)]
        by_device: dict[torch.device, list[Tensor]] = {}
        for tensor in all_readable(self.tensors[part]):
            own = by_device.setdefault(tensor.device, [])
            own.append(tensor if most is None else first_elements(tensor, most))
        return [
            self._sketchers.of(own[0]).sketch(
                own, width, with_checksum=with_checksum, may_be_masked=may_be_masked
            )
            for own in by_device.values()
        ]
