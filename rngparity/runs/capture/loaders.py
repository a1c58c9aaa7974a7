"""Noting each epoch of a DataLoader, and the generator states with which its workers start.

This file is imported as soon as torch is, perhaps by our own `generators`: so it imports that only when used.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, dataloader, get_worker_info

from rngparity.compat.patches import patched, replaced
from rngparity.runs.format.files import WORKERS, RecordWriter, append, as_line
from rngparity.runs.format.rows import digest

_DEEPEST, _LONGEST = 4, 32


def _held_generators(holder: Any, name: str, depth: int = 0) -> Iterator[tuple[str, object]]:
    """Those of a dataset and its transforms. Long lists are its samples, which must not be walked."""
    from rngparity.generators import is_generator

    if is_generator(holder):
        yield name, holder
    elif depth < _DEEPEST and isinstance(holder, list | tuple):
        for index, item in enumerate(holder if len(holder) <= _LONGEST else ()):
            yield from _held_generators(item, f"{name}[{index}]", depth + 1)
    elif depth < _DEEPEST and not isinstance(holder, type(torch) | type):
        for attribute, value in list(getattr(holder, "__dict__", {}).items())[: 4 * _LONGEST]:
            yield from _held_generators(value, f"{name}.{attribute}", depth + 1)


def _states(dataset: Any) -> dict[str, int]:
    from rngparity.generators.guarding import GLOBALS
    from rngparity.generators.kinds import peek

    held = {name: each for name, each in _held_generators(dataset, "dataset") if each not in GLOBALS.values()}
    return {name: digest(peek(generator)) for name, generator in (GLOBALS | held).items()}


def _name_of(dataset: Any) -> str:
    return type(dataset).__name__


@dataclass
class _WorkerProbe:
    """Is copied to each worker, where it stands in for the loader's `worker_init_fn` and `collate_fn`."""

    path: Path
    iterator: int
    init: Callable[[int], None] | None
    collate: Callable[[Any], Any]
    states: dict[str, int] = field(default_factory=dict)
    batches: int = 0

    def start(self, worker: int) -> None:
        if self.init is not None:
            self.init(worker)
        with suppress(Exception):  # a failure to record must not end the worker
            info: Any = get_worker_info()
            self.states = _states(info.dataset)
            self._write("worker", dataset=_name_of(info.dataset), seed=info.seed, states=self.states)

    def collated(self, samples: Any) -> Any:
        batch = self.collate(samples)
        self.batches += 1
        if self.states and self.batches.bit_count() == 1:  # after batches 1, 2, 4, 8...
            with suppress(Exception):
                info: Any = get_worker_info()
                now = _states(info.dataset)
                if used := [name for name, state in self.states.items() if now.get(name) != state]:
                    self.states = {name: state for name, state in self.states.items() if name not in used}
                    self._write("worker_draws", used=used)
        return batch

    def _write(self, event: str, **fields: Any) -> None:
        info: Any = get_worker_info()
        append(self.path, as_line(event, iterator=self.iterator, worker=info.id, **fields))


def _order_of(loader: DataLoader[Any]) -> int | None:
    """A digest of what decides the order of a shuffled epoch."""
    from rngparity.generators.kinds import peek

    sampler = loader.sampler
    if isinstance(sampler, DistributedSampler) and sampler.shuffle:
        return digest(repr((sampler.seed + sampler.epoch, len(sampler))).encode())
    if type(sampler) is RandomSampler:
        return digest(peek(sampler.generator or torch.default_generator))
    return None


class LoaderWatcher:
    """An epoch is written once an update has come between two of its batches, so validation's are not."""

    def __init__(self, writer: RecordWriter, upcoming_step: Callable[[], int]) -> None:
        self._writer, self._upcoming_step = writer, upcoming_step
        self._serials = itertools.count()
        self._epochs: WeakKeyDictionary[Any, tuple[int, dict[str, Any]]] = WeakKeyDictionary()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            patched(DataLoader, "__iter__", self._begin_epoch),
            patched(dataloader._BaseDataLoaderIter, "__next__", self._next_batch),
        ):
            yield

    def _begin_epoch(self, begin: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        if not self._writer.is_open:
            return begin(loader)
        serial, order = next(self._serials), _order_of(loader)
        with ExitStack() as stack:
            if loader.num_workers:
                path = self._writer.path.with_suffix(WORKERS)
                probe = _WorkerProbe(path, serial, loader.worker_init_fn, loader.collate_fn)
                stack.enter_context(replaced(loader, "worker_init_fn", probe.start))
                stack.enter_context(replaced(loader, "collate_fn", probe.collated))
            iterator = begin(loader)
        is_distributed = isinstance(loader.sampler, DistributedSampler)
        epoch = {"iterator": serial, "step": self._upcoming_step(), "dataset": _name_of(loader.dataset)}
        self._epochs[iterator] = self._writer.rows, epoch | {"order": order, "is_distributed": is_distributed}
        return iterator

    def _next_batch(self, advance: Callable[[Any], Any], iterator: Any) -> Any:
        updates, epoch = self._epochs.get(iterator, (0, None))
        if epoch is not None and self._writer.rows > updates and self._writer.is_open:
            del self._epochs[iterator]
            try:
                self._writer.write_event("epoch", **epoch)
            except OSError as error:
                self._writer.close(error)
        return advance(iterator)
