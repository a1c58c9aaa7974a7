"""`record` and `mark_step`.

The hooks wait for the script's own imports, since a script may set environment variables before those.
"""

import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rngparity.compat.imports import AfterImport
from rngparity.core.errors import RngParityError, UsageError
from rngparity.runs.format.files import SPAWNED, RecordWriter, log, spawned_records

if TYPE_CHECKING:
    from rngparity.report.report import Report
    from rngparity.runs.capture.recorder import ModelCall, StepRecorder

_open: list["RunRecording"] = []


class StepChecked(BaseException):
    """Ends a script once the step that it was run for is checked. `except Exception` lets it pass."""


def _rank_and_ranks() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, ranks = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
    if not (rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks)):
        raise UsageError(f"the environment's RANK={rank!r} and WORLD_SIZE={ranks!r} name no rank")
    return int(rank), int(ranks)


class RunRecording:
    """What `record` returns.

    Args:
        command: The script and its arguments, if the whole script is recorded. It then ends after
            `check_step`, unless it is spawned.
        spawned_as: The rank and the number of ranks, in a process that a recorded one has spawned.

    Attributes:
        reports: For `check_step`, the report of each model that the step calls.
    """

    def __init__(
        self,
        path: Path,
        generators: Sequence[object] = (),
        check_step: int | None = None,
        command: Sequence[str] | None = None,
        spawned_as: tuple[int, int] | None = None,
    ) -> None:
        self._spawned_as, self._spawns, self._process = spawned_as, 0, os.getpid()
        self.path, self._generators, self._check_step, self._command = path, generators, check_step, command
        self.reports: list[Report] = []
        self.recorder: StepRecorder | None = None
        self._checked: list[object] = []
        self._stack = ExitStack()

    def __enter__(self) -> "RunRecording":
        if _open and (_open[0]._spawned_as or _open[0]._process != os.getpid()):
            _open[0]._stack.close()  # a child's own record takes the place of what came from its parent
        if _open:
            raise UsageError(f"this run is being recorded already, in {_open[0].path}")
        rank, ranks = self._spawned_as or _rank_and_ranks()
        self._writer = RecordWriter(self.path, rank, ranks, self._command, is_spawned=bool(self._spawned_as))
        _open.append(self)
        self._stack.callback(_open.clear)
        self._stack.callback(self._writer.close)
        self._after_import("torch", self._watch_loaders)
        self._after_import("torch", self._watch_spawns)
        self._after_import("torch._dynamo", self._watch_steps)  # every optimizer imports it
        return self

    def note_leaving(self, error: BaseException | None) -> None:
        """Note how the script ended, if it broke off."""
        # Lightning leaves with the status 0 when it is preempted.
        if isinstance(error, Exception | KeyboardInterrupt) or type(error).__name__ == "SIGTERMException":
            self.note_crash(type(error).__name__)  # its message may quote the data
        elif isinstance(error, SystemExit) and error.code:
            self.note_crash(f"exit status {error.code if isinstance(error.code, int) else 1}")

    def note_crash(self, how: str) -> None:
        self._writer.crash = how

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.note_leaving(error)
        if self._spawned_as and self._checked and self._writer.is_open:
            with suppress(OSError):
                self._writer.write_event("check", ok=self.is_checked_and_ok)
        self._stack.close()
        if self._check_step is not None and not self._checked and not self._spawns:
            log.warning(
                "rngparity: the run called no model in step %d, so nothing was checked.", self._check_step
            )

    def _after_import(self, name: str, install: Callable[[], None]) -> None:
        def installed(_: object) -> None:
            try:
                install()
            except Exception as error:
                self._writer.close(error)

        self._stack.callback(AfterImport(name, installed).cancel)

    def _watch_loaders(self) -> None:
        from rngparity.runs.capture.loaders import LoaderWatcher

        watcher = LoaderWatcher(self._writer, lambda: self.recorder.upcoming_step if self.recorder else 0)
        self._stack.enter_context(watcher.installed())

    def _watch_spawns(self) -> None:
        from rngparity.runs.capture.spawning import wrapping_spawned

        self._stack.enter_context(wrapping_spawned(self._recorded_in_children))

    def _recorded_in_children(self, target: Callable[..., Any], ranks: int) -> Callable[..., Any]:
        if self._generators:
            log.warning("rngparity: spawned processes are recorded without those in generators=.")
        self._spawns += 1
        path = self._writer.path.with_suffix(f"{SPAWNED}{self._spawns}")
        return partial(_run_spawned, target, path, ranks, self._check_step, self._command)

    def _watch_steps(self) -> None:
        from rngparity.runs.capture.hooks import Hooks
        from rngparity.runs.capture.recorder import StepRecorder

        self.recorder = StepRecorder(self._writer, self._generators)
        self._stack.callback(self.recorder.note_end)
        on_call = None if self._check_step is None else self._check_if_due
        self._stack.enter_context(Hooks(self.recorder, on_call).installed())

    def _check_if_due(self, call: "ModelCall") -> None:
        if self._check_step is None or self.recorder is None:
            return
        step = self.recorder.upcoming_step
        if step > self._check_step and self._command is not None and not self._spawned_as:
            raise StepChecked
        if step != self._check_step or any(call.callee is each for each in self._checked):
            return
        from rngparity.generators import guard

        with guard(None, self._generators):
            from rngparity.runs.capture.step_check import check_call, save_call

            save_call(call, self._writer, f"step-{step}-call-{len(self._checked)}", self._generators)
            self._checked.append(call.callee)
            try:
                self.reports.append(check_call(call))
            except RngParityError as error:
                log.warning("rngparity: step %d cannot be checked: %s", step, error)
            else:
                print(self.reports[-1])

    @property
    def is_checked_and_ok(self) -> bool:
        if self._spawns and not self._checked:
            from rngparity.runs.format.reading import read_record

            runs = map(read_record, spawned_records(self._writer.directory))
            checks = [each.of_kind("check") for run in runs for each in run.ranks.values()]
            return bool(checks) and all(found and found[0]["ok"] for found in checks)
        return 0 < len(self.reports) == len(self._checked) and all(report.ok for report in self.reports)


def _run_spawned(
    target: Callable[..., Any],
    path: Path,
    ranks: int,
    check_step: int | None,
    command: Sequence[str] | None,
    rank: int,
    *args: Any,
) -> Any:
    with ExitStack() as stack:
        try:
            stack.enter_context(RunRecording(path, (), check_step, command, (rank, ranks)))
        except UsageError as error:  # a failure to record must not end the training
            log.warning("rngparity: spawned process %d is not recorded: %s.", rank, error)
        return target(rank, *args)


def record(
    path: str | os.PathLike[str], *, generators: Iterable[object] = (), check_step: int | None = None
) -> RunRecording:
    """A block whose training is recorded, step by step, for `diff` and `audit`. It changes no number.

        with rngparity.record("runs/eager"):
            train()

    Args:
        path: A directory that holds no record yet. All the ranks of a run name the same one.
        generators: More generators to watch, as for `guard`.
        check_step: Save this step's weights and batch in the record, and print what `check` says of it.
    """
    from rngparity.generators.guarding import checked_generators

    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must name a directory, not be a {type(path).__name__}")
    if check_step is not None and (not hasattr(check_step, "__index__") or operator.index(check_step) < 0):
        raise UsageError(f"check_step must be a step's number, from 0, not {check_step!r}")
    return RunRecording(
        Path(path), [generator for generator, _ in checked_generators(generators)], check_step
    )


@contextmanager
def mark_step(weights: Any = (), batch: Any = ()) -> Iterator[Callable[..., None]]:
    """A block that is one step of a loop with no optimizer. It does nothing unless the run is recorded.

    The models that the block calls are recorded, with or without gradients. So are the tensors that are given
    to the function that it yields:

        with rngparity.mark_step() as keep:
            x = denoise(x)
            keep(x)

    Args:
        weights: What the step updates in place: a module, or tensors in any container.
        batch: Tensors that the step takes in, other than through a module.
    """
    if _open:
        import_module("torch._dynamo")
    recorder = _open[0].recorder if _open else None
    if recorder is None:
        yield lambda *outputs: None
        return
    if recorder.is_marking:
        raise UsageError("mark_step was entered inside another mark_step")
    from rngparity.compat.patches import replaced
    from rngparity.core.trees import tensors_of

    tensors = list(weights.parameters()) if hasattr(weights, "parameters") else tensors_of(weights)
    with replaced(recorder, "is_marking", True):
        recorder.begin_mark(tensors, batch)
        yield lambda *outputs: recorder.add_outputs(outputs)
        recorder.end_mark(tensors)
