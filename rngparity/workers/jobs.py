"""An examination packed for another process or device, and its unpacking."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from rngparity import simulator
from rngparity.backends import registry
from rngparity.backends.executor import Executor
from rngparity.errors import ProgramError
from rngparity.examination import Plan, examine, unexamined
from rngparity.reporting.progress import Progress
from rngparity.reporting.report import ExecutorReport
from rngparity.running.reference import Reference, reference_for
from rngparity.workers import transfer


@dataclass(frozen=True)
class Job:
    """Attributes:
    program: The pickled function and inputs, with the executor, which may share objects with them.
    to_cuda: The tensors arrive on the GPU, and it is the default device while the program runs.
    """

    program: bytes
    plan: Plan
    to_cuda: bool
    fails_in_eager: bool

    @classmethod
    def pack(cls, reference: Reference, executor: Executor, plan: Plan, to_cuda: bool) -> "Job":
        subject = reference.subject
        subject.surroundings.restore()
        sources = (subject.fn, executor.compile, executor.compiled)
        program = transfer.dumps((subject.fn, subject.inputs, executor), to_cuda=to_cuda, sources=sources)
        return cls(program, plan, to_cuda, reference.failure is not None)

    def run(self, progress: Progress, on_ready: Callable[[], None] = lambda: None) -> ExecutorReport:
        fn, inputs, executor = pickle.loads(self.program)
        if executor.traits.family:
            registry.unavailable_reason(
                executor.traits.family
            )  # imports the compiler, before the clock starts
        on_ready()
        with ExitStack() as stack:
            if self.to_cuda and torch.is_autocast_enabled("cpu"):
                stack.enter_context(torch.autocast("cuda", torch.get_autocast_dtype("cpu")))
            try:
                device = "cuda" if self.to_cuda else None
                reference = stack.enter_context(
                    reference_for(
                        fn, inputs, self.plan.seed, default_device=device, may_fail=self.fails_in_eager
                    )
                )
            except ProgramError as error:
                where = simulator.DEVICE_NAME if simulator.is_installed() else None
                return unexamined(
                    executor, self.plan, "error", f"{'moved to CUDA, ' * self.to_cuda}{error}", where
                )
            return examine(reference, executor, self.plan, progress)
