"""Where an executor is examined, when the caller's process and device will not do."""

import atexit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from rngparity import simulator
from rngparity.backends.executor import Executor
from rngparity.backends.requirements import has_gpu
from rngparity.examination import Plan, unexamined
from rngparity.reporting.progress import Progress
from rngparity.reporting.report import ExecutorReport, Outcome
from rngparity.reporting.wording import describe
from rngparity.running.reference import Reference
from rngparity.workers import transfer
from rngparity.workers.jobs import Job
from rngparity.workers.process import Worker, WorkerFailure
from rngparity.workers.settings import Settings

_simulated: list[Worker] = []


def simulated_worker() -> Worker:
    """One for all checks: starting it, and loading nvFuser, takes seconds."""
    if not _simulated or not _simulated[0].is_usable:
        _simulated[:] = [Worker(simulated=True)]
        atexit.register(_simulated[0].close)
    return _simulated[0]


def _run_job(job: Job, settings: Settings, emit: Callable[..., None]) -> ExecutorReport:
    with settings.applied():
        return job.run(
            Progress(partial(emit, "compiling"), partial(emit, "finished")), partial(emit, "ready")
        )


class Elsewhere:
    """For one check. Leaving the block ends the worker that a timeout needed."""

    def __init__(self, reference: Reference, plan: Plan) -> None:
        self._reference, self._plan = reference, plan
        self._worker: Worker | None = None

    def __enter__(self) -> "Elsewhere":
        return self

    def __exit__(self, *_: object) -> None:
        if self._worker is not None:
            self._worker.close()

    def is_needed_for(self, executor: Executor) -> bool:
        return self._plan.timeout is not None or self._moves(executor)

    def examine(self, executor: Executor, progress: Progress) -> ExecutorReport:
        needs_simulator = self._moves(executor) and not has_gpu()
        device = simulator.DEVICE_NAME if needs_simulator else None
        try:
            job = Job.pack(self._reference, executor, self._plan, self._moves(executor))
            task = transfer.dumps(partial(_run_job, job, Settings.current()))
        except Exception as error:
            reason = f"the function, its arguments or the executor cannot be pickled: {describe(error)}"
            return unexamined(executor, self._plan, "error", reason, device)
        if self._plan.timeout is None and not needs_simulator:
            return job.run(progress)

        finished: dict[str, Outcome] = {}

        def on_event(kind: str, *payload: Any) -> None:
            getattr(progress, kind)(*payload)
            if kind == "finished":
                finished[payload[0]] = payload[1]

        worker = simulated_worker() if needs_simulator else self._own_worker()
        try:
            report: ExecutorReport = worker.call(task, on_event, self._plan.timeout)
        except WorkerFailure as failure:
            report = unexamined(executor, self._plan, "error", str(failure), device)
            return replace(report, outcomes={**report.outcomes, **finished}, coverage="did not finish")
        return report

    def _moves(self, executor: Executor) -> bool:
        return executor.traits.cuda != "no" and not self._reference.subject.is_on_cuda

    def _own_worker(self) -> Worker:
        if self._worker is None or not self._worker.is_usable:
            self._worker = Worker(simulated=simulator.is_installed())
        return self._worker
