"""A check in a process group.

How often a check runs the program depends on what it sees, and that differs from rank to rank. So each rank
runs it without the others, and they meet only in `gather`, which every rank reaches whatever has gone wrong.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import distributed

from rngparity.compat.collectives import with_other_ranks, without_other_ranks
from rngparity.compat.data_parallel import is_data_parallel, kept_local, process_groups_size
from rngparity.compat.patches import replaced
from rngparity.core.wording import describe
from rngparity.running.python_state import PythonState
from rngparity.tracing.flow import is_distributed

T = TypeVar("T")


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


@dataclass(frozen=True)
class Parallelism:
    """The DDP and FSDP2 modules and the DTensors that a program holds."""

    modules: list[Any]
    meshes: list[Any]

    @classmethod
    def of(cls, *roots: Any) -> "Parallelism":
        if not (distributed.is_available() and distributed.is_initialized()):
            return cls([], [])
        state = PythonState(lambda _: None)
        state.save(roots)
        meshes = [thing.device_mesh for thing in state.reached if is_distributed(thing)]
        return cls(list(filter(is_data_parallel, state.reached)), meshes)

    @property
    def has_several_ranks(self) -> bool:
        sizes = [*map(process_groups_size, self.modules), *(mesh.size() for mesh in self.meshes)]
        return max(sizes, default=1) > 1

    @contextmanager
    def on_this_rank(self, *, is_collective: bool) -> Iterator[None]:
        """A block in which the program communicates with no other rank."""
        with ExitStack() as stack:
            if self.modules or self.meshes or is_collective:
                stack.enter_context(kept_local(self.modules))
                stack.enter_context(without_other_ranks())
            yield


class RankFailure(Exception):
    """`gather` has no result. Every rank raises it.

    Attributes:
        is_everywhere: All have failed by themselves, and `__cause__` is this rank's own exception.
    """

    def __init__(self, message: str, is_everywhere: bool = False) -> None:
        super().__init__(message)
        self.is_everywhere = is_everywhere


class _Message(NamedTuple):
    depth: int
    value: Any
    failure: str | None
    is_relayed: bool


class _Nesting(threading.local):
    depth = 0


_local = _Nesting()


def is_collective() -> bool:
    """Whether this code runs inside a `gather`, and so on every rank."""
    return _local.depth > 0


def gather(compute: Callable[[], T]) -> list[T]:
    """Each rank's result of `compute`, which may itself gather.

    A rank that leaves an outer `compute` early ends the inner gathers at which others wait, and meets them
    again at its own.
    """
    depth, value, error = _local.depth + 1, None, None
    try:
        with replaced(_local, "depth", depth):
            value = compute()
    except Exception as raised:
        error = raised
    failure = None if error is None else str(error) if isinstance(error, RankFailure) else describe(error)
    messages = _exchange(own := _Message(depth, value, failure, isinstance(error, RankFailure)))
    while min(message.depth for message in messages) == depth < max(message.depth for message in messages):
        messages = _exchange(own)
    for rank, message in enumerate(messages):
        if message.depth < depth:
            raise RankFailure(f"on rank {rank}: {message.failure or 'the check took another path'}")
    if not any(message.failure for message in messages):
        return [message.value for message in messages]
    origins = [rank for rank, each in enumerate(messages) if each.failure and not each.is_relayed]
    if not origins and isinstance(error, RankFailure):
        raise error
    rank = next(iter(origins or (n for n, each in enumerate(messages) if each.failure)))
    raise RankFailure(f"on rank {rank}: {messages[rank].failure}", len(origins) == len(messages)) from error


def _exchange(own: _Message) -> list[_Message]:
    messages: list[Any] = [None] * world_size()
    with with_other_ranks():
        distributed.all_gather_object(messages, own)
    return messages
