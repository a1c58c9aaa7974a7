"""The key of a call under "philox", and the count of its draws.

While the call runs, the CPU generator is seeded with a bookmark of the count. So whatever the program does
to the generator is seen: `fork_rng` rewinds the count, and `manual_seed` starts it afresh with a new key.
Afterwards the generator is where taking the key left it.
"""

import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from rngparity.backends.stream_models import PIN_KEY_LIMIT
from rngparity.pinning.common.refusals import refuse_under_capture
from rngparity.tracing.kernels import default_generator

_BOOKMARK_BITS = 40
_BOOKMARK_TAG = 0xB00C3A  # the top 24 bits of a seed that is a bookmark


class Position(NamedTuple):
    """A place in the Philox stream.

    Attributes:
        resting: The generator's state just after it gave the key.
        seed: The generator's seed at that time.
    """

    key: int
    draw: int
    resting: Tensor
    seed: int


class _Shared:
    """Calls in several threads share one generator."""

    lock = threading.RLock()
    calls = 0
    resting: Tensor | None = None


class _CountLocal(threading.local):
    count: "Count | None" = None


_local = _CountLocal()


def _is_bookmarked() -> bool:
    return torch.default_generator.initial_seed() >> _BOOKMARK_BITS == _BOOKMARK_TAG


def _rest() -> None:
    if _Shared.resting is not None and _is_bookmarked():
        torch.default_generator.set_state(_Shared.resting)


def _new_key() -> Position:
    refuse_under_capture()
    _rest()
    key = int(torch.randint(PIN_KEY_LIMIT, (), device="cpu"))
    resting = torch.default_generator.get_state()
    _Shared.resting = resting if _Shared.calls else None
    return Position(key, 0, resting, torch.default_generator.initial_seed())


class Count:
    """Where one outermost call, or one recomputation of a part of it, stands."""

    def __init__(self, position: Position) -> None:
        self._positions: dict[int, Position] = {}
        self._move_to(position)

    def _move_to(self, position: Position) -> None:
        self._position = position
        seed = _BOOKMARK_TAG << _BOOKMARK_BITS | (position.key + position.draw) % 2**_BOOKMARK_BITS
        self._positions[seed] = position
        torch.default_generator.manual_seed(seed)

    def position(self) -> Position:
        with _Shared.lock:
            marked = self._positions.get(torch.default_generator.initial_seed())
            if marked is not None:
                if marked.key != self._position.key:
                    _Shared.resting = marked.resting
                self._position = marked
            elif not _is_bookmarked():
                self._move_to(_new_key())
            return self._position

    def take(self, draws: int) -> Position:
        with _Shared.lock:
            position = self.position()
            self._move_to(position._replace(draw=position.draw + draws))
            return position

    def finish(self) -> None:
        if _is_bookmarked():
            self.position()


def current_count() -> Count | None:
    return _local.count


def take(draws: int, devices: Iterable[torch.device] = ()) -> tuple[int, int]:
    """The key, and the first of so many offsets. Outside a pinned call this is a call of its own."""
    with _Shared.lock:
        position = _new_key() if _local.count is None else _local.count.take(draws)
    for device in devices:
        _warn_if_seeded_apart(position.seed, device)
    return position.key, position.draw


def state_for(draws: int, devices: Iterable[torch.device] = ()) -> Tensor:
    return torch.tensor(take(draws, devices), dtype=torch.int64, device="cpu")


def _warn_if_seeded_apart(cpu_seed: int, device: torch.device) -> None:
    """Generators that nobody has seeded differ too, but then both seeds are random, and so large."""
    own = default_generator(device).initial_seed() if device.type == "cuda" else cpu_seed
    if own != cpu_seed and min(own, cpu_seed) < 2**32:
        warnings.warn(
            f"the generator of {device} was seeded apart from the CPU's, but philox streams take their key "
            "from the CPU's alone, so ranks that share its seed share their masks. Seed both apart, with "
            "torch.manual_seed(seed + rank), or choose the key, with rngparity.keyed(seed, rank, step)",
            stacklevel=1,
        )


@contextmanager
def counting(start: Position | None = None) -> Iterator[Count]:
    """A new call, or a recomputation from `start`, which leaves the generator as it was."""
    with _Shared.lock:
        outer, resting = _local.count, _Shared.resting
        before = None if start is None else torch.default_generator.get_state()
        _Shared.calls += 1
        try:
            _local.count = count = Count(start or _new_key())
        except BaseException:
            _Shared.calls -= 1
            raise
    try:
        yield count
    finally:
        with _Shared.lock:
            _local.count = outer
            count.finish()
            if before is not None:
                torch.default_generator.set_state(before)
                _Shared.resting = resting if resting is not None else _Shared.resting
            elif _Shared.calls == 1:
                _rest()
            _Shared.calls -= 1
            if not _Shared.calls:
                _Shared.resting = None
