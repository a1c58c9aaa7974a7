"""A row while its update is under way. Its tensors stay on their device until it is finished."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rngparity.runs.capture.graphs import FLOAT32_EPSILON, epsilon_of
from rngparity.runs.capture.sketches import Sketcher, all_readable, readable
from rngparity.runs.capture.states import TorchStates, other_states
from rngparity.runs.format.rows import LISTED_TENSORS, PRIVATE, ROW, digest

States = tuple[TorchStates, list[int]]
Enter = Callable[[Any], None]

_MOST_WAITING = 4096  # keeps memory flat in a loop that calls the model and never steps
_MIXER = 0x9E3779B97F4A7C15


def shapes_of(tensors: Iterable[Tensor], earlier: int = 0) -> int:
    return digest(repr((earlier, [tensor.numel() for tensor in tensors])).encode())


class RowDraft:
    """Made at the update's entry, whose generator states it takes unless `entry` has earlier ones.

    Attributes:
        row: A structured scalar of `ROW`.
        exit: The states at its end, once it is finished.
    """

    def __init__(
        self,
        sketcher_for: Callable[[torch.device], Sketcher],
        private: Sequence[object],
        entry: States | None = None,
    ) -> None:
        self.row: Any = np.zeros(1, ROW)[0]
        self.row["epsilon"] = FLOAT32_EPSILON
        self.exit: States | None = None
        self._sketcher_for, self._private = sketcher_for, private
        self._entry, self._other_entries = entry or (TorchStates.now(), other_states(private))
        self._seeded: TorchStates | None = None
        self._waiting: list[tuple[str, Tensor, Enter]] = []

    def note_epsilon(self, epsilon: float) -> None:
        self.row["epsilon"] = max(self.row["epsilon"], epsilon)

    def note_seeding(self, seeded: TorchStates) -> None:
        self._seeded = seeded

    def note_draws_since(self, earlier: TorchStates) -> None:
        """Those between two updates make the batch, as a diffusion model's noise does."""
        self.row["used_before_entry"][:2] = self._entry.moved_since(earlier)

    def note_forward_draws(self) -> None:
        used = self.row["used_in_forward"]
        if not used[:2].any():
            used[:2] = TorchStates.now().moved_since(self._seeded or self._entry)

    def forget(self, *fields: str) -> None:
        self._waiting = [each for each in self._waiting if each[0] not in fields]
        for field in fields:
            self.row[field] = 0

    def add_batch(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            field = "float_digest" if tensor.is_floating_point() else "integer_digest"
            enter = partial(self._enter_digest, field, int(self.row["batch_tensors"]))
            self._later(field, self._sketcher_for(tensor.device).digest(tensor), enter)
            self.row["batch_tensors"] += 1
            self.row["batch_elements"] += tensor.numel()
        self._add_sketch("batch", [each for each in tensors if each.is_floating_point()], may_be_masked=True)

    def add_outputs(self, tensors: Sequence[Tensor]) -> None:
        self.row["output_shapes"] = shapes_of(tensors, int(self.row["output_shapes"]))
        self.row["output_elements"] += sum(tensor.numel() for tensor in tensors)
        self.note_epsilon(epsilon_of(tensor.dtype for tensor in tensors))
        self._add_sketch("outputs", tensors, "output_checksum", may_be_masked=True)

    def add_buffers(self, tensors: Sequence[Tensor]) -> None:
        self.row["buffer_shapes"] = shapes_of(tensors, int(self.row["buffer_shapes"]))
        self._add_sketch("buffers", tensors, may_be_masked=True)

    def add_state(self, field: str | None, tensors: Sequence[Tensor], checksum: str | None = None) -> None:
        """Sketch weights, gradients or moments. One that cannot be read leaves the row incomplete."""
        found = all_readable(tensors)
        if len(found) < len(tensors) and field is not None:
            self.row["is_incomplete"] = True
        self._add_sketch(field, found, checksum)

    def add_number(self, field: str, value: Any, column: int | None = None) -> None:
        def enter(number: Any) -> None:
            if column is None:
                self.row[field] += number
            else:
                self.row[field][column] += number

        if not isinstance(value, Tensor):
            enter(value)
        elif (plain := readable(value)) is not None:
            self._later(field, plain.sum(dtype=torch.float32), lambda values: enter(values[0]))

    def finished(self) -> bytes:
        row = self.row
        self.exit = now, others = TorchStates.now(), other_states(self._private)
        row["entry"][: PRIVATE + 1] = [*self._entry.columns(now), *self._other_entries]
        row["exit"][: PRIVATE + 1] = [*now.columns(self._entry), *others]
        moved = [a != b for a, b in zip(others, self._other_entries, strict=True)]
        row["used"][: PRIVATE + 1] = [*now.moved_since(self._seeded or self._entry), *moved]
        row["used"] |= row["used_in_forward"]
        if self._seeded is not None:
            row["seeded"][:2] = self._seeded.columns(now)
        self._fetch()
        return bytes(row.tobytes())

    def _add_sketch(
        self,
        field: str | None,
        tensors: Sequence[Tensor],
        checksum: str | None = None,
        *,
        may_be_masked: bool = False,
    ) -> None:
        by_device: dict[torch.device, list[Tensor]] = {}
        for tensor in tensors:
            by_device.setdefault(tensor.device, []).append(tensor)
        for device, own in by_device.items():
            sketch, bits = self._sketcher_for(device).sketch(
                own, ROW[field or "batch"].shape[0], with_checksum=bool(checksum), may_be_masked=may_be_masked
            )
            if field is not None:
                self._later(field, sketch, partial(self._enter_sketch, field))
            if checksum is not None and bits is not None:
                self._later(checksum, bits, partial(self._mix, checksum))

    def _enter_sketch(self, field: str, values: Any) -> None:
        """What came earlier moves by one place, so that the order of micro-batches counts."""
        earlier = self.row[field]
        self.row[field] = np.roll(earlier, 1) + values if np.count_nonzero(earlier) else values

    def _enter_digest(self, field: str, position: int, values: Any) -> None:
        self._mix(field, values)
        if position < LISTED_TENSORS:
            self.row["batch_digests"][position] = int.from_bytes(values.tobytes(), "little")

    def _mix(self, field: str, values: Any) -> None:
        mixed = int(self.row[field]) * _MIXER + int.from_bytes(values.tobytes(), "little")
        self.row[field] = mixed % 256 ** ROW[field].itemsize

    def _later(self, field: str, tensor: Tensor, enter: Enter) -> None:
        """Integers travel as the bits of floats, so that one copy brings everything."""
        flat = tensor if tensor.dim() else tensor.view(1)
        self._waiting.append(
            (field, flat if flat.dtype is torch.float32 else flat.view(torch.float32), enter)
        )
        if len(self._waiting) > _MOST_WAITING:
            self._fetch()

    def _fetch(self) -> None:
        """The one wait for each device."""
        waiting, self._waiting = self._waiting, []
        for device in dict.fromkeys(tensor.device for _, tensor, _ in waiting):
            own = [(tensor, enter) for _, tensor, enter in waiting if tensor.device == device]
            values, start = torch.cat([tensor for tensor, _ in own]).cpu().numpy(), 0
            with np.errstate(all="ignore"):  # a run that overflows is recorded as it is
                for tensor, enter in own:
                    enter(values[start : start + tensor.numel()])
                    start += tensor.numel()
