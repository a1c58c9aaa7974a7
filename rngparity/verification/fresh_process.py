"""Calling a function in a new process, since a process has either real or simulated devices, for good."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from rngparity.core.errors import RngParityError

TIMEOUT_SECONDS = 1200
_SCRIPT = """\
import pathlib, pickle, pkgutil, sys
sys.path[:], devices, function, arguments = pickle.load(sys.stdin.buffer)
if devices:
    pkgutil.resolve_name("rngparity.simulator:install")(devices)
pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(pkgutil.resolve_name(function)(*arguments)))
"""


def call_in_new_process(function: str, *arguments: Any, simulated_devices: int = 0) -> Any:
    """`function` is `module:name`, as its module may be imported only once the devices are installed."""
    task = pickle.dumps((sys.path, simulated_devices, function, arguments))
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        command = [sys.executable, "-c", _SCRIPT, str(result)]
        try:
            process = subprocess.run(command, input=task, capture_output=True, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise RngParityError(f"a measuring process did not finish in {TIMEOUT_SECONDS} s") from None
        if process.returncode:
            last_words = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise RngParityError(f"a measuring process ended with status {process.returncode}: {last_words}")
        return pickle.loads(result.read_bytes())
