"""A row while its update is under way. Its tensors stay on their device until it is finished."""

import ctypes
import io
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rngparity.runs.capture.graphs import FLOAT32_EPSILON
from rngparity.runs.capture.sketchers import Sketchers, TensorGroup, Value
from rngparity.runs.capture.states import Seedings, States, TorchStates, moved_since, other_states
from rngparity.runs.capture.tensors import addresses_of, readable
from rngparity.runs.format.rows import CUDA, KEY, LISTED_TENSORS, ROW, TORCH, digest

Enter = Callable[[str, bytes, Any], None]
"""Is given a field, a value for it, and a place within it."""

_MOST_WAITING = 4096  # keeps memory flat in a loop that calls the model and never steps
_MIXER = 0x9E3779B97F4A7C15
_SLICES = {
    name: slice(start, start + kind.itemsize) for name, (kind, start, *_) in dict(ROW.fields or {}).items()
}
_WIDTHS = {name: ROW[name].shape[0] for name in _SLICES if ROW[name].shape}


class _PackedRow(ctypes.Structure):
    """`ROW`, whose fields are many times quicker to set than those of NumPy's scalars."""

    _layout_, _pack_ = "ms", 1
    _fields_ = tuple((name, np.ctypeslib.as_ctypes_type(ROW[name])) for name in _SLICES)


@lru_cache(64)
def shapes_of(earlier: int, *lengths: int) -> int:
    return digest(repr((earlier, list(lengths))).encode())


class RowDraft:
    """Made at the update's entry, whose generator states are `entry`.

    Attributes:
        row: Has the fields of `ROW` as attributes.
        exit: The states at its end, once it is finished.
        samples: The bytes of what `set_samples` was given, once it is finished.
    """

    def __init__(self, sketchers: Sketchers, private: Sequence[object], entry: States) -> None:
        self.row: Any = _PackedRow()
        self.exit: States | None = None
        self.samples: list[bytes] = []
        self._bytes = memoryview(self.row).cast("B")
        self._sketchers, self._private = sketchers, private
        self._entry = entry
        self._seeded = Seedings()
        self._waiting: list[tuple[str, Value, Enter, int | None]] = []

    def note_epsilon(self, epsilon: float) -> None:
        if epsilon > self.row.epsilon:
            self.row.epsilon = epsilon

    def note_seedings(self, seeded: Seedings) -> None:
        self._seeded = self._seeded.then(seeded)

    def note_draws_since(self, earlier: States) -> None:
        """Those between two updates make the batch, as a diffusion model's noise does."""
        self.row.used_before_entry[:KEY] = moved_since(earlier, self._entry)

    def note_forward_draws(self, now: TorchStates | None = None) -> None:
        used = self.row.used_in_forward
        if not (used[TORCH] or used[CUDA]):
            used[:2] = (now or TorchStates.now()).moved_since(self._seeded.torch or self._entry[0])

    def forget(self, *fields: str) -> None:
        self._waiting = [each for each in self._waiting if each[0] not in fields]
        for field in fields:
            self._bytes[_SLICES[field]] = bytes(ROW[field].itemsize)

    def add_batch(self, tensors: Sequence[Tensor]) -> None:
        row, floats = self.row, []
        for tensor in tensors:
            field = "integer_digest"
            if tensor.is_floating_point():
                field = "float_digest"
                floats.append(tensor)
            self._later(
                field, self._sketchers.of(tensor).digest(tensor), self._enter_digest, row.batch_tensors
            )
            row.batch_tensors += 1
            row.batch_elements += tensor.numel()
        if floats:
            self.add_sketch("batch", TensorGroup(self._sketchers, floats), may_be_masked=True)

    def add_outputs(self, tensors: Sequence[Tensor]) -> None:
        group = TensorGroup(self._sketchers, tensors)
        self.row.output_shapes = shapes_of(self.row.output_shapes, *group.lengths)
        self.row.output_elements += sum(group.lengths)
        self.note_epsilon(group.epsilon)
        if 1 in group.lengths and max(group.lengths) > 1:  # a loss that differs must not hide equal logits
            scalars = TensorGroup(self._sketchers, [each for each in tensors if each.numel() == 1])
            self.add_sketch("outputs", scalars, may_be_masked=True)
            group = TensorGroup(self._sketchers, [each for each in tensors if each.numel() != 1])
        self.add_sketch("outputs", group, checksum="output_checksum", may_be_masked=True)

    def add_buffers(self, tensors: Sequence[Tensor]) -> None:
        group = TensorGroup(self._sketchers, tensors)
        self.row.buffer_shapes = shapes_of(self.row.buffer_shapes, *group.lengths)
        self.add_sketch("buffers", group, may_be_masked=True)

    def add_sketch(
        self,
        field: str | None,
        group: TensorGroup,
        part: slice = slice(None),
        *,
        most: int | None = None,
        checksum: str | None = None,
        may_be_masked: bool = False,
    ) -> None:
        """A tensor that cannot be read leaves the row incomplete, unless it is for a sample or a checksum."""
        if field is not None and most is None and not group.is_readable:
            self.row.is_incomplete = True
        width = _WIDTHS[field or "batch"]
        for sketch, bits in group.sketches(
            width, part, most, with_checksum=checksum is not None, may_be_masked=may_be_masked
        ):
            if field is not None:
                self._later(field, sketch, self._enter_sketch)
            if checksum is not None and bits is not None:
                self._later(checksum, bits, self._enter_digest)

    def divide(self, field: str, scale: Tensor) -> None:
        """What the sketch holds so far."""
        self._later(field, scale.float(), self._enter_divisor)

    def set_samples(self, samples: Sequence[Value]) -> None:
        """They are no part of the row, and only share its one copy from the device."""
        self.samples = [b""] * len(samples)
        self._waiting = [each for each in self._waiting if each[0] != "samples"]
        for place, sample in enumerate(samples):
            self._later("samples", sample, self._enter_sample, place)

    def add_number(self, field: str, value: Any, column: int | None = None) -> None:
        if not isinstance(value, Tensor):
            self._add_to(field, value, column)
        elif (addresses := addresses_of([value], torch.float32)) and value.numel() == 1:
            self._add_to(field, ctypes.c_float.from_address(addresses[0]).value, column)
        elif (plain := readable(value)) is not None:
            dtype = torch.float64 if plain.dtype is torch.float64 else torch.float32
            self._later(field, plain.sum(dtype=dtype), self._enter_number, column)

    def fetch_with(self, flag: Tensor) -> bool:
        """Whether it is set. It shares the row's one copy from the device."""
        fetched: list[bytes] = []
        self._later("flag", flag.sum(dtype=torch.float32), lambda _, data, __: fetched.append(data))
        self._fetch()
        return any(fetched[0])

    def finished(self) -> bytes:
        row = self.row
        self.exit = now, others = TorchStates.now(), other_states(self._private)
        row.entry[:KEY] = [*self._entry[0].columns(now), *self._entry[1].values()]
        row.exit[:KEY] = [*now.columns(self._entry[0]), *others.values()]
        used = [*moved_since(self._seeded.over(self._entry), self.exit), False]
        row.used[:] = [a or b for a, b in zip(used, row.used_in_forward[:], strict=True)]
        row.epsilon = row.epsilon or FLOAT32_EPSILON
        if self._seeded.torch is not None:
            row.seeded[:2] = self._seeded.torch.columns(now)
        for column, state in self._seeded.others.items():
            row.seeded[column] = state
        self._fetch()
        return self._bytes.tobytes()

    def _enter_sample(self, _: str, sample: bytes, place: int) -> None:
        self.samples[place] = sample

    def _enter_sketch(self, field: str, sketch: bytes, _: None) -> None:
        """What came earlier moves by one place, so that the order of micro-batches counts."""
        place = self._bytes[_SLICES[field]]
        if place.tobytes() != bytes(len(sketch)):
            with np.errstate(all="ignore"):  # a run that overflows is recorded as it is
                earlier = np.frombuffer(place, np.float32)
                sketch = (np.roll(earlier, 1) + np.frombuffer(sketch, np.float32)).tobytes()
        place[:] = sketch

    def _enter_divisor(self, field: str, divisor: bytes, _: None) -> None:
        sketch = np.frombuffer(self._bytes[_SLICES[field]], np.float32)
        with np.errstate(all="ignore"):
            sketch /= np.frombuffer(divisor, np.float32)

    def _enter_digest(self, field: str, data: bytes, position: int | None) -> None:
        number = int.from_bytes(data, "little")
        setattr(self.row, field, getattr(self.row, field) * _MIXER + number)  # ctypes keeps the low bits
        if position is not None and position < LISTED_TENSORS:
            self.row.batch_digests[position] = number

    def _enter_number(self, field: str, data: bytes, column: int | None) -> None:
        self._add_to(field, memoryview(data).cast("f" if len(data) == 4 else "d")[0], column)

    def _add_to(self, field: str, number: float, column: int | None) -> None:
        if column is None:
            setattr(self.row, field, getattr(self.row, field) + number)
        else:
            getattr(self.row, field)[column] += number

    def _later(self, field: str, value: Value, enter: Enter, place: int | None = None) -> None:
        """Values are entered in the order in which they came, whatever their devices."""
        if isinstance(value, bytes) and not self._waiting:
            enter(field, value, place)
            return
        self._waiting.append((field, value, enter, place))
        if len(self._waiting) > _MOST_WAITING:
            self._fetch()

    def _fetch(self) -> None:
        """The one wait for each device. All travel as the bits of floats, so that one copy brings them."""
        waiting, self._waiting = self._waiting, []
        by_device: dict[torch.device, list[Tensor]] = {}
        for _, value, _, _ in waiting:
            if isinstance(value, Tensor):
                by_device.setdefault(value.device, []).append(value.view(-1).view(torch.float32))
        fetched = {
            device: io.BytesIO(torch.cat(own).cpu().numpy().tobytes()) for device, own in by_device.items()
        }
        for field, value, enter, place in waiting:
            enter(
                field, value if isinstance(value, bytes) else fetched[value.device].read(value.nbytes), place
            )
