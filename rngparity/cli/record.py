"""Run an unchanged training script, and record each of its steps."""

import argparse
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from rngparity.cli.common import CLEAN, FINDINGS
from rngparity.core.errors import UsageError


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] -o DIRECTORY [--check-step N] (SCRIPT.py | -m MODULE) [args]"
    parser.epilog = "For several ranks: torchrun --nproc-per-node 2 -m rngparity record -o runs/ddp train.py"
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="DIRECTORY", help="one that holds no record yet")
    add("--check-step", type=int, metavar="N", help="save this step in full, check it, and end the script")
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT.py [args]")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    """Returns the script's own exit status, or with --check-step that of the check."""
    from rngparity.runs.recording import RunRecording, StepChecked

    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise UsageError("name a script to run: `rngparity record -o DIRECTORY SCRIPT.py [args]`")
    if not options.is_module and not Path(command[0]).is_file():
        raise UsageError(f"there is no file {command[0]}")
    if options.check_step is not None and options.check_step < 0:
        raise UsageError(f"--check-step must be a step's number, from 0, not {options.check_step}")
    written = ["-m", *command] if options.is_module else command
    with RunRecording(options.output, check_step=options.check_step, command=written) as recording:
        try:
            status = _run_script(command, options.is_module, recording.note_leaving)
        except StepChecked:
            status = CLEAN
        if status:
            recording.note_crash(f"exit status {status}")
    if options.check_step is not None and not recording.is_checked_and_ok:
        return status or FINDINGS
    return status


def _run_script(command: list[str], is_module: bool, on_exit: Callable[[SystemExit], None]) -> int:
    """As `python` would. What the script raises is its own, and must not pass for misuse of the command."""
    sys.argv = list(command)
    sys.path[0] = os.getcwd() if is_module else str(Path(command[0]).resolve().parent)
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:  # unlike runpy, this leaves the script as `__main__` for its threads and exit handlers
            main = sys.modules["__main__"] = ModuleType("__main__")
            main.__file__ = path = os.path.abspath(command[0])
            exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))
    except SystemExit as leaving:
        on_exit(leaving)
        if isinstance(leaving.code, int | None):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        return 1
    return 0
