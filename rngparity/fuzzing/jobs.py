"""What a worker process does for the fuzzer."""

import gc
import linecache
import runpy
import tempfile
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch._inductor.config

from rngparity.compat.dynamo import without_compile_metrics
from rngparity.compat.inductor_cache import key_by_donations
from rngparity.fuzzing.examining import Examination, examine
from rngparity.fuzzing.symptoms import message_of
from rngparity.fuzzing.targets import Target
from rngparity.programs import Program, Step
from rngparity.programs.inputs import Input

Emit = Callable[..., None]

_JOBS_BETWEEN_RESETS = 25
_WARM_UP = Program([Input((8, 16), requires_grad=True)], [Step("uniform", (0,)), Step("mul", (0, 1))], [2])
_jobs_done = 0


@dataclass(frozen=True)
class Examine:
    """The arguments of `examine`."""

    target: Target
    variants: Sequence[Program]
    enough: int
    seed: int
    until_recut: bool = False
    in_full: bool = False

    def run(self, emit: Emit) -> Examination:
        def on_step(variant: Program) -> None:
            emit("ready")  # each step has the whole timeout
            emit("working on", variant)

        arguments = self.target, self.variants, self.enough, self.seed
        return examine(*arguments, until_recut=self.until_recut, in_full=self.in_full, on_step=on_step)


class ScriptFailure(NamedTuple):
    """What a script raised. `is_own_check` says that one of its own assertions failed."""

    message: str
    is_own_check: bool


@dataclass(frozen=True)
class RunScript:
    target: Target
    source: str

    def run(self, emit: Emit) -> ScriptFailure | None:
        emit("ready")
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "script.py")
            path.write_text(self.source, encoding="utf-8")
            try:
                runpy.run_path(str(path))
            except (Exception, SystemExit) as error:
                last = traceback.extract_tb(error.__traceback__)[-1]
                is_own = last.filename == str(path) or last.name in ("assert_close", "assert_parity")
                return ScriptFailure(message_of(error), is_own and isinstance(error, AssertionError))
        return None


FuzzJob = Examine | RunScript


def serve(job: FuzzJob, emit: Emit) -> tuple[Any, int]:
    """The job's result, and the memory that the worker holds, in bytes."""
    global _jobs_done
    _warm_up(job.target)
    with without_compile_metrics():
        result = job.run(emit)
    _jobs_done += 1
    if _jobs_done % _JOBS_BETWEEN_RESETS == 0:
        torch.compiler.reset()
        linecache.clearcache()
        gc.collect()
    return result, psutil.Process().memory_info().rss


@cache
def _warm_up(target: Target) -> None:
    """Use a compiler once outside every timeout and timing, since its first use imports and builds much."""
    _configure()
    if not target.parts.is_users:  # a user's executor might hang even on this
        examine(target, [_WARM_UP], 1, 0)
    gc.collect()
    gc.freeze()  # or each full collection would walk through all that was imported


@cache
def _configure() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    key_by_donations(everywhere=True)  # or else a finding would depend on the variants before it
