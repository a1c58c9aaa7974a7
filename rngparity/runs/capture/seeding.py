"""Seeing the script seed a global generator, and what comes of it."""

import pkgutil
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch

from rngparity.runs.capture.states import Seedings, States, TorchStates, other_states
from rngparity.runs.format.files import RecordWriter
from rngparity.runs.format.rows import GENERATORS, TORCH

_MOST_PLACES = 16


class WatchedSeeder:
    """Stands in for a function that seeds. It equals that function, which Numba looks up in a table.

    Args:
        path: The function's, as in "numpy.random:seed".
        around: Is given each call to make, and returns its result.
    """

    def __init__(self, path: str, around: Callable[[Callable[[], Any]], Any]) -> None:
        module, self.name = path.split(":")
        self.module = pkgutil.resolve_name(module)
        self.original = original = pkgutil.resolve_name(path)
        self._traceable = lambda *args, **kwargs: original(*args, **kwargs)  # as an attribute it is not
        update_wrapper(self, self.original, updated=())
        self._path, self._around = path, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # Dynamo meets this if the script has imported it by name
            return self._traceable(*args, **kwargs)
        return self._around(partial(self.original, *args, **kwargs))

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.original == other)

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader may pickle it as its `worker_init_fn`."""
        return pkgutil.resolve_name, (self._path,)


def _by_column(torch_states: TorchStates | None, others: Any) -> dict[int, Any]:
    return {**({TORCH: torch_states} if torch_states else {}), **others}


class _SeededCall(NamedTuple):
    """A model call that a seeding came before.

    Attributes:
        seeded: The generator's state after the seeding, and `state` that at the call.
        is_as_before: It is where it was before the seeding.
        backwards: Those of the whole run so far.
    """

    seeded: Any
    state: Any
    is_as_before: bool
    step: int
    update: int
    backwards: int


class SeedWatcher:
    """Writes where a run seeds during training, and where one seed makes two batches.

    Attributes:
        since_exit: The seedings since the last update.
    """

    def __init__(self, writer: RecordWriter) -> None:
        self._writer = writer
        self.since_exit, self._since_call = Seedings(), Seedings()
        self._first_states: States = TorchStates.now(), other_states(())
        self._last_moves: dict[int, tuple[Any, Any]] = {}  # by column, from a seeding to the next entry
        self._last_calls: dict[int, _SeededCall] = {}
        self._unseeded = Seedings()  # the states before the first of `_since_call`
        self._places: set[tuple[int, str]] = set()
        self._repeating: set[tuple[int, bool]] = set()

    def note_coming(self, column: int) -> None:
        self._unseeded = Seedings.just_made(column).then(self._unseeded)

    def note(self, seeded: Seedings) -> None:
        self.since_exit, self._since_call = self.since_exit.then(seeded), self._since_call.then(seeded)

    def note_place(self, column: int, place: str, step: int) -> None:
        if (column, place) not in self._places and len(self._places) < _MOST_PLACES:
            self._places.add((column, place))
            self._writer.write_event("reseed", step=step, place=place, generator=list(GENERATORS)[column])

    def that_lasted(self, last_exit: States | None, entry: States) -> Seedings:
        """Those since the last update, less any after which the state was put back.

        Seeding and drawing in every step also leaves the state as it was, but once it has moved it there.
        """
        if self.since_exit == Seedings():
            return self.since_exit
        former, now, lasted = _by_column(*(last_exit or self._first_states)), _by_column(*entry), {}
        for column, state in _by_column(*self.since_exit).items():
            if former[column] != now[column]:
                self._last_moves[column] = state, now[column]
            if self._last_moves.get(column) == (state, now[column]):
                lasted[column] = state
        return Seedings(lasted.pop(TORCH, None), lasted)

    def forget_since_call(self) -> None:
        """They made no batch: they came inside a model call, or before one that does not train."""
        self._since_call = self._unseeded = Seedings()

    def note_call(self, now: TorchStates, step: int, backwards: int) -> None:
        """Passes of one backward, and the updates of one step, may be meant to share their noise."""
        earlier, self._last_calls = self._last_calls, {}
        if self._since_call == Seedings():
            return
        states, unseeded = _by_column(now, other_states(())), _by_column(*self._unseeded)
        for column, seeded in _by_column(*self._since_call).items():
            if seeded == (state := states[column]):  # nothing was drawn
                continue
            call = _SeededCall(
                seeded, state, state == unseeded.get(column), step, self._writer.rows, backwards
            )
            last, self._last_calls[column] = earlier.get(column, call), call
            is_other_batch = last.backwards < backwards and (last.step < step or last.update == call.update)
            # Otherwise the state may have been put back before the batch's draws.
            is_certain = last.state == state and not (last.is_as_before and call.is_as_before)
            if last.seeded == seeded and is_other_batch and (column, is_certain) not in self._repeating:
                self._repeating.add((column, is_certain))
                generator = list(GENERATORS)[column]
                self._writer.write_event("same_seed", step=step, generator=generator, is_certain=is_certain)
        self.forget_since_call()
