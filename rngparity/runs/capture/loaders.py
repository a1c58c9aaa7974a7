"""Noting each epoch of a DataLoader, and the generator states with which its workers start.

This file is imported as soon as torch is, perhaps by our own `generators`: so it imports that only when used.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, dataloader, get_worker_info

from rngparity.compat.patches import patched, replaced
from rngparity.runs.format.files import WORKERS, RecordWriter, append, as_line
from rngparity.runs.format.rows import GENERATORS, digest

_LONGEST, _MOST_OBJECTS = 32, 4096
_METHODS = "__getitem__", "__getitems__", "__iter__", "__call__", "forward"


def _parts_of(holder: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What an object holds, and what its code names. Long containers are samples, and must not be walked."""
    if isinstance(holder, list | tuple | dict):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        yield from ((f"{name}[{key!r}]", item) for key, item in (items if len(holder) <= _LONGEST else ()))
    elif isinstance(holder, FunctionType):
        code, cells = holder.__code__, holder.__closure__ or ()
        yield from ((each, holder.__globals__[each]) for each in code.co_names if each in holder.__globals__)
        with suppress(ValueError):  # a cell may be empty
            yield from zip(code.co_freevars, (cell.cell_contents for cell in cells), strict=True)
    elif isinstance(holder, MethodType):
        yield from ((name, holder.__self__), (name, holder.__func__))
    elif isinstance(holder, partial):
        yield from ((name, holder.func), (f"{name}.args", holder.args), (f"{name}.keywords", holder.keywords))
    elif not isinstance(holder, ModuleType | type):
        attributes = itertools.islice(getattr(holder, "__dict__", {}).items(), 4 * _LONGEST)
        yield from ((f"{name}.{attribute}", value) for attribute, value in attributes)
        yield from ((name, getattr(type(holder), method, None)) for method in _METHODS)


def _generators_within(roots: dict[str, Any]) -> dict[str, object]:
    """The global ones, and those that the roots can reach, the nearest first."""
    from rngparity.generators import is_generator
    from rngparity.generators.guarding import GLOBALS

    found, reached = dict(GLOBALS), list(roots.items())
    seen = {id(each) for each in (*found.values(), *roots.values())}
    for name, holder in itertools.islice(reached, _MOST_OBJECTS):
        if is_generator(holder):
            found[name] = holder
            continue
        for part in _parts_of(holder, name):
            if id(part[1]) not in seen:
                seen.add(id(part[1]))
                reached.append(part)
    return found


def _states(generators: dict[str, object]) -> dict[str, int]:
    from rngparity.generators.kinds import peek

    return {name: digest(peek(generator)) for name, generator in generators.items()}


def _name_of(dataset: Any) -> str:
    return type(dataset).__name__


@dataclass
class _WorkerProbe:
    """Is copied to each worker, where it stands in for the loader's `worker_init_fn` and `collate_fn`."""

    path: Path
    iterator: int
    init: Callable[[int], None] | None
    collate: Callable[[Any], Any]
    generators: dict[str, object] = field(default_factory=dict)
    states: dict[str, int] = field(default_factory=dict)
    batches: int = 0
    after_first: dict[str, int] = field(default_factory=dict)
    seeded: dict[tuple[str, int], int] = field(default_factory=dict)  # by generator and batch

    def start(self, worker: int) -> None:
        if self.init is not None:
            self.init(worker)
        with suppress(Exception):  # a failure to record must not end the worker
            info: Any = get_worker_info()
            self.generators = _generators_within({"dataset": info.dataset, "collate_fn": self.collate})
            self.states = _states(self.generators)
            self._write("worker", dataset=_name_of(info.dataset), seed=info.seed, states=self.states)
            self._watch_seeds()

    def collated(self, samples: Any) -> Any:
        batch = self.collate(samples)
        self.batches += 1
        if self.states and self.batches.bit_count() == 1:  # after batches 1, 2, 4, 8...
            with suppress(Exception):
                now = _states(self.generators)
                self.after_first = self.after_first or now
                if used := [name for name, state in self.states.items() if now.get(name) != state]:
                    self.states = {name: state for name, state in self.states.items() if name not in used}
                    self._write("worker_draws", used=used)
        if self.batches == 2:
            with suppress(Exception):
                self._write_repeated_seeds()
        return batch

    def _watch_seeds(self) -> None:
        """For the rest of the worker's life."""
        from rngparity.runs.capture.seeding import WatchedSeeder
        from rngparity.runs.capture.states import SEEDERS

        for column, path in SEEDERS.items():
            seeder = WatchedSeeder(path, partial(self._meet_seeding, list(GENERATORS)[column]))
            setattr(seeder.module, seeder.name, seeder)

    def _meet_seeding(self, name: str, seed: Callable[[], Any]) -> Any:
        result = seed()
        if self.batches < 2:
            self.seeded[name, self.batches] = _states({name: self.generators[name]})[name]
        return result

    def _write_repeated_seeds(self) -> None:
        """It is certain that the seed made both batches if they also leave the generator in one state."""
        for name, state in _states(self.generators).items():
            is_drawn = name not in self.states and state != self.seeded.get((name, 1), state)
            if is_drawn and self.seeded.get((name, 0)) == self.seeded[name, 1]:
                self._write("worker_same_seed", generator=name, is_certain=state == self.after_first[name])

    def _write(self, event: str, **fields: Any) -> None:
        info: Any = get_worker_info()
        append(self.path, as_line(event, iterator=self.iterator, worker=info.id, **fields))


def _order_of(sampler: Any) -> int | None:
    """A digest of what decides the order of a shuffled epoch."""
    from rngparity.generators.kinds import peek

    if isinstance(sampler, DistributedSampler) and {"shuffle", "seed", "epoch"} <= set(vars(sampler)):
        if not sampler.shuffle:
            return None
        return digest(repr((sampler.seed + sampler.epoch, vars(sampler).get("num_samples"))).encode())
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
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        serial, order = next(self._serials), _order_of(sampler)
        with ExitStack() as stack:
            if loader.num_workers:
                path = self._writer.path.with_suffix(WORKERS)
                probe = _WorkerProbe(path, serial, loader.worker_init_fn, loader.collate_fn)
                stack.enter_context(replaced(loader, "worker_init_fn", probe.start))
                stack.enter_context(replaced(loader, "collate_fn", probe.collated))
            iterator = begin(loader)
        is_distributed = isinstance(sampler, DistributedSampler)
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
