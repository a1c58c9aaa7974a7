"""Run tasks on worker processes.

A task is a generator that yields jobs and is sent their results. Tasks all run in the caller's thread, so
they share state without locks; other threads only wait for workers.
"""

import pickle
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from rngparity import simulator
from rngparity.backends.requirements import has_gpu
from rngparity.core.errors import HarnessError
from rngparity.fuzzing.jobs import FuzzJob, serve
from rngparity.fuzzing.targets import Target
from rngparity.programs import Program
from rngparity.workers.process import Worker, WorkerFailure, WorkerLost

T = TypeVar("T")
Task = Generator[FuzzJob, Any, T]

MEMORY_ALLOWANCE = 400 * 2**20
"""Compilers leak. A worker that has grown by this many bytes since its executors warmed up is replaced."""


@dataclass(frozen=True)
class JobFailure:
    """What a task is sent in place of a result.

    Attributes:
        variant: The one that the worker had, if any.
        is_fatal: The worker crashed or hung. Otherwise the fault is the fuzzer's.
    """

    message: str
    variant: Program | None
    is_fatal: bool


class _MeteredWorker:
    """A worker whose process is also replaced when it has grown too much."""

    def __init__(self, simulated: bool, timeout: float) -> None:
        self.worker, self._timeout = Worker(simulated=simulated), timeout
        self._warm: set[tuple[int, str]] = set()
        self._warm_bytes = self.peak_bytes = 0

    def run(self, job: FuzzJob) -> Any:
        variants: list[Program | None] = [None]
        try:
            task = pickle.dumps(partial(serve, job))
            result, held = self.worker.call(task, lambda _, variant: variants.append(variant), self._timeout)
        except (WorkerFailure, HarnessError) as failure:
            return JobFailure(str(failure), variants[-1], isinstance(failure, WorkerLost))
        self.peak_bytes = max(self.peak_bytes, held)
        if (self.worker.starts, job.target.name) not in self._warm:
            self._warm.add((self.worker.starts, job.target.name))
            self._warm_bytes = held
        elif held > self._warm_bytes + MEMORY_ALLOWANCE:
            self.worker.stop()
        return result


class Pool:
    """Lanes that each run one job at a time, with a worker for the CPU and another for a simulated GPU."""

    def __init__(self, lanes: int, timeout: float) -> None:
        self._idle = [{kind: _MeteredWorker(kind, timeout) for kind in (False, True)} for _ in range(lanes)]
        self._processes = [process for lane in self._idle for process in lane.values()]
        self._threads = ThreadPoolExecutor(lanes)
        self._busy: dict[Future[Any], tuple[Task[None], dict[bool, _MeteredWorker]]] = {}

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.worker.close()
        self._threads.shutdown()
        for task, _lane in self._busy.values():
            task.close()

    @property
    def peak_bytes(self) -> int:
        return max(process.peak_bytes for process in self._processes)

    @property
    def starts(self) -> int:
        return sum(process.worker.starts for process in self._processes)

    def run(self, next_task: Callable[[], Task[None] | None], on_tick: Callable[[], None]) -> None:
        """Run until there is no task to start and none is running."""
        while True:
            while self._idle and (task := next_task()) is not None:
                self._resume(task, self._idle.pop(), None)
            if not self._busy:
                return
            for future in wait(self._busy, timeout=1, return_when=FIRST_COMPLETED).done:
                self._resume(*self._busy.pop(future), future.result())
            on_tick()

    def _resume(self, task: Task[None], lane: dict[bool, _MeteredWorker], result: Any) -> None:
        try:
            job = task.send(result)
        except StopIteration:
            self._idle.append(lane)
            return
        self._busy[self._threads.submit(lane[is_simulated(job.target)].run, job)] = task, lane


def is_simulated(target: Target) -> bool:
    return target.executor.device == "cuda" and (simulator.is_installed() or not has_gpu())
