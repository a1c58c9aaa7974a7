"""`python -m rngparity.simulator SCRIPT.py [args]`: run an unchanged CUDA script on the simulated device."""

import argparse
import os
import sys
import types
from pathlib import Path

from rngparity import simulator


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m rngparity.simulator", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--devices", type=int, default=1, help="how many devices to simulate (default: 1)")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT.py [args]")
    options = parser.parse_args()
    if not options.command:
        parser.error("name a script to run")
    script = Path(options.command[0])
    # The working directory must not shadow torch's imports, as it would not under `python SCRIPT.py`.
    if not getattr(sys.flags, "safe_path", False) and not sys.flags.isolated:
        sys.path[0] = str(script.resolve().parent)
    try:
        source = script.read_bytes()
        simulator.install(options.devices)
    except (OSError, simulator.SimulatorError) as error:
        parser.exit(2, f"rngparity: error: {error}\n")
    sys.argv = options.command
    _run_as_main(source, os.path.abspath(script))


def _run_as_main(source: bytes, path: str) -> None:
    # Unlike runpy, this leaves the script as `__main__` for its threads and exit handlers.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = path
    exec(compile(source, path, "exec"), vars(module))


if __name__ == "__main__":
    main()
