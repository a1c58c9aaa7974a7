"""Run an unchanged CUDA script on the simulated device."""

import argparse
import signal
import subprocess
import sys

from rngparity.core.errors import UsageError


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--devices N] SCRIPT.py [args]"
    add = parser.add_argument
    add("--devices", type=int, default=1, metavar="N", help="how many to simulate (default: 1)")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT.py [args]")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    """Returns the script's own exit status."""
    if not options.command:
        raise UsageError("name a script to run: `rngparity simulate SCRIPT.py [args]`")
    command = [sys.executable, "-m", "rngparity.simulator", f"--devices={options.devices}", *options.command]
    with subprocess.Popen(command) as script:
        # The terminal sends Ctrl-C to the script too, and the script decides what it means.
        interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        terminate = signal.signal(signal.SIGTERM, lambda *_: script.terminate())
        try:
            status = script.wait()
        finally:
            signal.signal(signal.SIGINT, interrupt)
            signal.signal(signal.SIGTERM, terminate)
    return status if status >= 0 else 128 - status  # as a shell reports death by a signal
