"""What a worker process does for the fuzzer. Uses private Dynamo names, to spare it needless work."""

import gc
import linecache
import runpy
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
import torch._dynamo.guards
import torch._dynamo.utils
import torch._inductor.config

from rngparity.checking import check
from rngparity.fuzzing import crashes
from rngparity.fuzzing.screening import Screening, screen
from rngparity.fuzzing.targets import Target
from rngparity.programs import Program, Step
from rngparity.programs.inputs import Input
from rngparity.report.results import Outcome

Emit = Callable[..., None]

_JOBS_BETWEEN_RESETS = 25
_WARM_UP = Program([Input((8, 16), requires_grad=True)], [Step("uniform", (0,)), Step("mul", (0, 1))], [2])
_jobs_done = 0


@dataclass(frozen=True)
class Screen:
    target: Target
    variants: Sequence[Program]
    enough: int
    seed: int
    until_recut: bool = False

    def run(self, emit: Emit) -> Screening:
        def on_compile(variant: Program) -> None:
            emit("ready")  # each variant has the whole timeout
            emit("compiling", variant)

        arguments = self.target, self.variants, self.enough, self.seed
        return screen(*arguments, until_recut=self.until_recut, on_compile=on_compile)


@dataclass(frozen=True)
class CheckValues:
    """The `values` property in full, which is many times slower than the screen."""

    target: Target
    program: Program
    seed: int

    def run(self, emit: Emit) -> Outcome:
        emit("ready")
        program, executor = self.program, self.target.executor
        report = check(program.fn, program.args, executors=[executor], properties=["values"], seed=self.seed)
        return report.executors[executor.name].outcomes["values"]


@dataclass(frozen=True)
class RunScript:
    target: Target
    source: str

    def run(self, emit: Emit) -> str | None:
        """What it raised, if anything."""
        emit("ready")
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "script.py")
            path.write_text(self.source, encoding="utf-8")
            try:
                runpy.run_path(str(path))
            except (Exception, SystemExit) as error:
                return crashes.message_of(error)
        return None


Job = Screen | CheckValues | RunScript


def serve(job: Job, emit: Emit) -> tuple[Any, int]:
    """The job's result, and the memory that the worker holds, in bytes."""
    global _jobs_done
    _warm_up(job.target.base, job.target.mode)
    result = job.run(emit)
    _jobs_done += 1
    if _jobs_done % _JOBS_BETWEEN_RESETS == 0:
        torch.compiler.reset()
        linecache.clearcache()
        gc.collect()
    return result, psutil.Process().memory_info().rss


@cache
def _warm_up(base: str, mode: str | None) -> None:
    """A compiler's first use imports and builds much. That is outside every timeout and every timing."""
    _configure()
    if ":" not in base:  # a user's executor might hang even on this
        screen(Target(base, mode), [_WARM_UP], 1, 0)
    gc.collect()
    gc.freeze()  # or each full collection would walk through all that was imported


@cache
def _configure() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    # After each compile Dynamo times its guards, flushing the CPU's caches first, and copies every setting
    # for a log. That is half of what a small program costs it.
    for module, name, result in (
        (torch._dynamo.guards, "profile_guard_manager", 0.0),
        (torch._dynamo.utils, "_scrubbed_inductor_config_for_logging", None),
        (torch._dynamo.utils, "_get_dynamo_config_for_logging", None),
    ):
        if hasattr(module, name):
            setattr(module, name, lambda *_, result=result: result)
