"""The key of a call under "philox", and the count of its draws.

While the call runs, the CPU generator holds a bookmark of the count. So whatever the program does to the
generator is seen: `fork_rng` rewinds the count, and `manual_seed` starts it afresh with a new key.
Afterwards the generator is where taking the key left it.
"""

import threading
import warnings
from array import array
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rngparity.backends.stream_models import PIN_KEY_LIMIT
from rngparity.compat.patches import replaced
from rngparity.core.errors import PinError
from rngparity.pinning.common import bookmarks, keyed_blocks
from rngparity.pinning.common.bookmarks import CudaMarks, CudaNudges
from rngparity.pinning.common.refusals import refuse_under_capture
from rngparity.pinning.common.rows.batch_part import NOT_FOLLOWED, BatchPart
from rngparity.pinning.common.shards import require_one_place
from rngparity.tracing.kernels import default_generator

_CUDA_ALONE = (
    "the program sets the generator of cuda:{} by itself, as a tensor-parallel RNG tracker does, but philox "
    "streams follow the CPU's generator alone: set that one too, or pin with streams='eager'"
)
_DRAWN_UNSEEN = (
    "something that the pin cannot see, such as another thread, drew from torch's CPU generator during this "
    "keyed call, and so got numbers that depend on the key and not on its seed: give that code a "
    "torch.Generator of its own"
)


class Position(NamedTuple):
    """A place in the Philox stream.

    Attributes:
        resting: The generator's state for a call that ends here. None leaves it the bookmark.
        seed: The seed of the generator that gave the key, if one did.
    """

    key: int
    draw: int
    resting: Tensor | None = None
    seed: int | None = None
    cuda: CudaMarks = {}  # noqa: RUF012


class _Shared:
    """Calls in several threads share one generator."""

    lock = threading.RLock()
    threads: list[int] = []  # noqa: RUF012  # one entry for each open call
    resting: Tensor | None = None


class _CountLocal(threading.local):
    count: "Count | None" = None


_local = _CountLocal()


def _is_alone() -> bool:
    return set(_Shared.threads) <= {threading.get_ident()}


def _rest() -> None:
    if _Shared.resting is not None and bookmarks.is_seeded_as_one():
        torch.default_generator.set_state(_Shared.resting)


def _drawn_key(**source: torch.Generator) -> int:
    return int(torch.randint(PIN_KEY_LIMIT, (), device="cpu", **source))  # type: ignore[call-overload]


def _new_key(known: Iterable[Position]) -> Position:
    """A bookmark that an earlier call left with the program goes on. Any other state gives a key."""
    saved = bookmarks.read()
    if saved is not None and _is_alone():
        _Shared.resting = next((each.resting for each in known if each.key == saved[0]), None)
        return Position(*saved, _Shared.resting)
    if not _is_alone() or bookmarks.is_blank():
        _rest()
    key = _drawn_key()
    _Shared.resting = torch.default_generator.get_state()
    return Position(key, 0, _Shared.resting, torch.default_generator.initial_seed())


def _next_key() -> int:
    """The key that the generator would give."""
    return _drawn_key(generator=torch.default_generator.clone_state())


class Count:
    """Where one outermost call, or one recomputation of a part of it, stands.

    Attributes:
        is_step: It is that of a method such as `training_step`. It takes a key only once it draws, and the
            pinned calls inside it take their own.
        is_following: It is that of code in backward, which draws from the Philox stream only after it has put
            the generator where the call had it.
        part: The rows of its keyed block.
        missed_a_draw: It is keyed, and its bookmark was drawn from. The same key would repeat that draw.
    """

    def __init__(
        self,
        part: BatchPart | None,
        *,
        is_step: bool = False,
        is_keyed: bool = False,
        forward: "Count | None" = None,
    ) -> None:
        self.part, self.is_step, self.is_following = part, is_step, forward is not None
        self._is_keyed, self.missed_a_draw = is_keyed, False
        self._positions: dict[int, Position] = {} if forward is None else forward._positions
        self._position: Position | None = None
        self._agreed: set[tuple[Hashable, int]] = set()
        self._with_other_rows: set[Hashable] = set()

    def move_to(self, position: Position, marks: CudaMarks | None = None) -> Position:
        self._position = position._replace(cuda=CudaNudges.nudge() if marks is None else marks)
        writer = 0 if _is_alone() else threading.get_native_id()
        self._positions[bookmarks.write(position.key, position.draw, writer)] = self._position
        return self._position

    def _marked(self) -> Position | None:
        """The position, unless the program has given the generator a state that is new to this call."""
        marked = self._positions.get(torch.default_generator.initial_seed())
        if marked is not None:
            if self._position is None or marked.key != self._position.key:
                _Shared.resting = marked.resting
            self._position = marked
            self.missed_a_draw |= self._is_keyed and bookmarks.read() is None
            return marked
        is_another_threads = bookmarks.is_blank() if _is_alone() else bookmarks.is_seeded_as_one()
        return self._position if is_another_threads else None

    def position(self) -> Position:
        with _Shared.lock:
            return self._marked() or self.move_to(_new_key(self._positions.values()))

    def place(self) -> Position | Tensor:
        """For `recounting`. Of a step that has not drawn yet, it is the generator's state."""
        with _Shared.lock:
            if self.is_step and self._marked() is None:
                return torch.default_generator.get_state()
            return self.position()

    def applies(self) -> bool:
        """Whether a draw made now belongs to the Philox stream."""
        if not self.is_following:
            return True
        with _Shared.lock:
            if self._marked() is not None or (_is_alone() and bookmarks.read() is not None):
                return True
            key = _next_key()
            return any(position.key == key for position in self._positions.values())

    def refuse_if_cuda_was_restored(self, device: torch.device) -> None:
        """For a draw to which the count does not apply."""
        for index in _cuda_indices([device]):
            now = bookmarks.cuda_state(index)
            if any(position.cuda.get(index) == now for position in self._positions.values()):
                raise PinError(_CUDA_ALONE.format(index))

    def take(self, draws: int, devices: Iterable[torch.device]) -> Position:
        if not draws:
            return Position(0, 0) if self.is_step or self.is_following else self.position()
        with _Shared.lock:
            position, drawn_on = self.position(), _cuda_indices(devices)
            were_set = [] if self.is_following else bookmarks.were_set(position.cuda)
            for index in set(were_set) & set(drawn_on):
                raise PinError(_CUDA_ALONE.format(index))
            marks = position.cuda if were_set else CudaNudges.nudge(drawn_on)
            self.move_to(position._replace(draw=position.draw + draws), marks)
            return position

    def require_agreement(self, meshes: Iterable[Hashable]) -> None:
        """Compare places with the other ranks, once for each mesh and key. A recomputation needs none."""
        for mesh in meshes if torch._C._current_graph_task_id() == -1 else ():
            key, draw = self.position()[:2]
            if (mesh, key) not in self._agreed:
                if not require_one_place(mesh, key, draw, self.part.start if self.part else 0):
                    self._with_other_rows.add(mesh)
                self._agreed.add((mesh, key))

    def require_same_rows(self, meshes: Iterable[Hashable]) -> None:
        """For draws that have rows, once these meshes have agreed on their place."""
        if self._with_other_rows.intersection(meshes):
            raise PinError(
                "the ranks of a DTensor's mesh gave rngparity.keyed different rows, though the DTensor is "
                "one tensor: take the rows from the data-parallel rank, not the global one"
            )

    def forget_position(self) -> None:
        self._position = None

    def leave(self) -> None:
        marked = self._marked()
        _Shared.threads.remove(threading.get_ident())
        if not _Shared.threads:
            if marked is not None or bookmarks.is_blank():
                _rest()
            _Shared.resting = None
            CudaNudges.undo()
        elif marked is not None and not self.is_following and threading.get_ident() not in _Shared.threads:
            bookmarks.write_blank(marked.key, marked.draw)


def _cuda_indices(devices: Iterable[torch.device]) -> list[int]:
    return [default_generator(device).device.index for device in devices if device.type == "cuda"]


def current_count() -> Count | None:
    return _local.count


def count_to_join() -> Count | None:
    """The count with which a pinned call that starts now goes on, if it does not begin its own."""
    count = _local.count
    return count if count is not None and not count.is_step and count.applies() else None


def _lone_key() -> Position | None:
    """The start of a call that takes all its draws at once, if nothing could see its bookmark."""
    with _Shared.lock:
        if _Shared.threads or keyed_blocks.local.block is not None or bookmarks.is_seeded_as_one():
            return None
        refuse_under_capture()
        return Position(_drawn_key(), 0, seed=torch.default_generator.initial_seed())


def take(
    draws: int,
    devices: Iterable[torch.device] = (),
    count: Count | None = None,
    meshes: Iterable[Hashable] = (),
    has_rows: bool = False,
) -> tuple[int, int]:
    """The key, and the first of so many offsets. Outside a pinned call this is a call of its own.

    Args:
        has_rows: The caller sees to the rows of a keyed block.
    """
    devices, count = list(devices), count or _local.count
    if count is not None or meshes or (position := _lone_key()) is None:
        with nullcontext(count) if count is not None and count.applies() else counting(None) as count:
            if draws and count.part is not None and not has_rows:
                raise PinError(f"cannot pin a draw: {NOT_FOLLOWED}")
            count.require_agreement(meshes)
            position = count.take(draws, devices)
    for device in devices if position.seed is not None else ():
        _warn_if_seeded_apart(position.seed, device)  # type: ignore[arg-type]
    return position.key, position.draw


def state_for(draws: int, devices: Iterable[torch.device] = (), **options: Any) -> Tensor:
    # Every compiled call pays for this, and `torch.tensor` is slower.
    return torch.frombuffer(array("q", take(draws, devices, **options)), dtype=torch.int64)


def _warn_if_seeded_apart(cpu_seed: int, device: torch.device) -> None:
    """Generators that nobody has seeded differ too, but then by random numbers, CUDA's of 53 bits."""
    own = default_generator(device).initial_seed() if device.type == "cuda" else cpu_seed
    if own != cpu_seed and (min(own, cpu_seed, abs(own - cpu_seed)) < 2**32 or own >= 2**53):
        warnings.warn(
            f"the generator of {device} was seeded apart from the CPU's, but philox streams take their key "
            "from the CPU's alone, so ranks that share its seed share their masks. Seed both apart, with "
            "torch.manual_seed(seed + rank), or choose the key, with rngparity.keyed(seed, rank, step)",
            stacklevel=1,
        )


@contextmanager
def _open(count: Count) -> Iterator[None]:
    refuse_under_capture()
    with _Shared.lock:
        _Shared.threads.append(threading.get_ident())
    try:
        with replaced(_local, "count", count):
            yield
    finally:
        with _Shared.lock:
            count.leave()


@contextmanager
def set_aside() -> Iterator[None]:
    """A block in which this thread's open counts have let go of the generator."""
    if (outer := _local.count) is None:
        yield
        return
    with _Shared.lock:
        enclosing = [threading.get_ident()] * (_Shared.threads.count(threading.get_ident()) - 1)
        for thread in enclosing:
            _Shared.threads.remove(thread)
        outer.leave()
        outer.forget_position()
    try:
        with replaced(_local, "count", None):
            yield
    finally:
        with _Shared.lock:
            _Shared.threads += [*enclosing, threading.get_ident()]


@contextmanager
def counting(owner: Hashable, *, is_step: bool = False) -> Iterator[Count]:
    """A new call. `owner` tells pinned functions apart, should backward recompute one of a keyed block's."""
    block = keyed_blocks.block_for(owner)
    count = Count(None, is_step=is_step) if block is None else Count(block.part, is_keyed=True)
    with set_aside(), _open(count):
        if block is None:
            if not is_step:
                count.position()
            yield count
            return
        with _Shared.lock:
            _rest()
            _Shared.resting = torch.default_generator.get_state()
            count.move_to(Position(block.key, block.draw, _Shared.resting))
        try:
            yield count
        finally:
            block.advance(owner, *count.position()[:2])
        if count.missed_a_draw:
            raise PinError(_DRAWN_UNSEEN)


@contextmanager
def recounting(start: Position | Tensor, part: BatchPart | None, *, is_step: bool = False) -> Iterator[Count]:
    """A count from a given place, as for a recomputation. It leaves the generator as it was."""
    count = Count(part, is_step=is_step)
    with _Shared.lock:
        before, resting = torch.default_generator.get_state(), _Shared.resting
    try:
        with _open(count):
            with _Shared.lock:
                if isinstance(start, Position):
                    count.move_to(start)
                    if _is_alone():
                        _Shared.resting = start.resting
                else:
                    torch.default_generator.set_state(start)
            yield count
    finally:
        with _Shared.lock:
            torch.default_generator.set_state(before)
            _Shared.resting = resting if resting is not None else _Shared.resting


@contextmanager
def following(forward: Count) -> Iterator[Count]:
    """A count for code that a call has left for backward to run."""
    count = Count(forward.part, is_step=forward.is_step, forward=forward)
    with _open(count):
        yield count
