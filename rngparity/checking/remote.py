"""Examining an executor in another process or on the GPU, where the caller's own will not do."""

import atexit
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.machinery import PathFinder
from typing import Any

import torch

from rngparity import simulator
from rngparity.backends import registry
from rngparity.backends.executor import Executor
from rngparity.backends.requirements import has_gpu
from rngparity.checking.examination import CheckOptions, examine, unexamined
from rngparity.core.errors import HarnessError, ProgramError
from rngparity.core.verdicts import Status
from rngparity.core.wording import describe
from rngparity.report.progress import Progress
from rngparity.report.results import ExecutorReport, Outcome
from rngparity.running.reference import Reference, reference_for
from rngparity.workers import transfer
from rngparity.workers.module_state import ModuleState, reload_if_edited
from rngparity.workers.process import Worker, WorkerFailure
from rngparity.workers.settings import Settings


@dataclass(frozen=True)
class PackedCheck:
    """The examination of one executor, ready to run elsewhere.

    Attributes:
        program: The pickled function and inputs, with the executor, which may share objects with them.
        to_cuda: The tensors arrive on the GPU, and it is the default device while the program runs.
        parts: How many compiled parts the program had before it was pickled.
        code: That of the user's functions which the other process will import.
    """

    program: bytes
    options: CheckOptions
    to_cuda: bool
    fails_in_eager: bool
    parts: int
    code: dict[str, str]

    @classmethod
    def of(
        cls, reference: Reference, executor: Executor, options: CheckOptions, to_cuda: bool
    ) -> "PackedCheck":
        subject = reference.subject
        subject.captured.restore()
        scripts = [function for function in reference.functions if not _is_importable(function.__module__)]
        sources = (subject.fn, executor.compile, executor.compiled, *scripts)
        state = ModuleState.of(reference.functions, {getattr(each, "__module__", "") for each in sources})
        program = transfer.dumps(
            (subject.fn, subject.inputs, executor, state), to_cuda=to_cuda, sources=sources
        )
        return cls(program, options, to_cuda, reference.failure is not None, len(reference.parts), state.code)

    def run(self, progress: Progress, on_ready: Callable[[], None] = lambda: None) -> ExecutorReport:
        reload_if_edited(self.code)
        fn, inputs, executor, state = transfer.loads(self.program)
        simulator.take_unmodelled_draws()  # those of an earlier check
        registry.load_compiler(executor)  # before the timeout's clock starts
        on_ready()
        with ExitStack() as stack:
            stack.enter_context(state.applied())
            if self.to_cuda and torch.is_autocast_enabled("cpu"):
                stack.enter_context(torch.autocast("cuda", torch.get_autocast_dtype("cpu")))
            device, seed = "cuda" if self.to_cuda else None, self.options.seed
            try:
                reference = stack.enter_context(
                    reference_for(fn, inputs, seed, default_device=device, may_fail=self.fails_in_eager)
                )
            except ProgramError as error:
                where = simulator.DEVICE_NAME if simulator.is_installed() else None
                reason = f"moved to CUDA, {error}" if self.to_cuda else str(error)
                return unexamined(executor, self.options, _error(reason), where)
            if executor.keeps_parts and len(reference.parts) < self.parts:
                reason = "pickling drops what `Module.compile` has compiled: check it without a timeout"
                return unexamined(executor, self.options, Outcome(Status.INCONCLUSIVE, reasons=(reason,)))
            kernels = (
                reference.recording(reference.base).kernels.values() if reference.failure is None else ()
            )
            on_cpu = [each.draw for each in kernels if self.to_cuda and each.kernel.device.type == "cpu"]
            notes = tuple(f"{draw} was made on the CPU, not on CUDA" for draw in on_cpu)
            if notes and len(notes) == len(kernels):
                reason = (
                    f"{notes[0]}, and no draw was: the program names its device, or uses a tensor subclass"
                )
                return unexamined(executor, self.options, Outcome(Status.INCONCLUSIVE, reasons=(reason,)))
            report = examine(reference, executor, self.options, progress)
            return replace(report, notes=(*report.notes, *notes))


def _is_importable(module: str | None) -> bool:
    """Of the user's modules, one that was loaded from a path under a name of someone's choosing is not."""
    return not transfer.is_users(module) or PathFinder.find_spec(str(module).partition(".")[0]) is not None


def _error(reason: str) -> Outcome:
    return Outcome(Status.ERROR, reasons=(reason,), crashes=(reason,))


@cache
def simulated_worker() -> Worker:
    """One for all checks: starting it, and loading nvFuser, takes seconds."""
    worker = Worker(simulated=True)
    atexit.register(worker.stop)
    return worker


def _run_in_worker(packed: PackedCheck, settings: Settings, emit: Callable[..., None]) -> ExecutorReport:
    progress = Progress(partial(emit, "compiling"), partial(emit, "finished"))
    with settings.applied():
        return packed.run(progress, partial(emit, "ready"))


def is_remote(reference: Reference, executor: Executor, options: CheckOptions) -> bool:
    return options.timeout is not None or _must_move(reference, executor)


def _must_move(reference: Reference, executor: Executor) -> bool:
    return executor.device == "cuda" and not reference.subject.is_on_cuda


def examine_remotely(
    reference: Reference, executor: Executor, options: CheckOptions, progress: Progress, worker: Worker
) -> ExecutorReport:
    """`worker` serves under a timeout, unless the simulated device is needed too."""
    to_cuda = _must_move(reference, executor)
    needs_simulator = to_cuda and not has_gpu()
    device = simulator.DEVICE_NAME if needs_simulator else None
    try:
        packed = PackedCheck.of(reference, executor, options, to_cuda)
        task = transfer.dumps(partial(_run_in_worker, packed, Settings.current()))
    except Exception as error:  # pickling runs the user's own methods
        reason = f"the function, its arguments or the executor cannot be pickled: {describe(error)}"
        return unexamined(executor, options, _error(reason), device)
    if options.timeout is None and not needs_simulator:
        return packed.run(progress)

    finished: dict[str, Outcome] = {}

    def on_event(kind: str, *payload: Any) -> None:
        getattr(progress, kind)(*payload)
        if kind == "finished":
            finished[payload[0]] = payload[1]

    try:
        chosen = simulated_worker() if needs_simulator else worker
        report: ExecutorReport = chosen.call(task, on_event, options.timeout)
        return report
    except WorkerFailure as failure:
        outcome = _error(str(failure))
    except HarnessError as bug:
        outcome = Outcome(Status.ERROR, reasons=(str(bug),), harness_bugs=(str(bug),))
    report = unexamined(executor, options, outcome, device)
    return replace(report, outcomes={**report.outcomes, **finished}, coverage="did not finish")
