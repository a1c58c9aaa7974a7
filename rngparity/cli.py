"""The `rngparity` command. It exits with 0 when all is well, 1 on findings, and 2 on misuse.

Each subcommand imports what it needs, so that `--help` and `simulate` do not wait for torch.
"""

import argparse
import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from rngparity.errors import RngParityError, UsageError

CLEAN, FINDINGS, MISUSE = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = _parser().parse_args(argv)
        status: int = options.run(options)
    except RngParityError as error:
        print(f"rngparity: error: {error}", file=sys.stderr)
        return MISUSE
    except SystemExit:  # argparse has printed the help or the version
        return CLEAN
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="rngparity", description="Check the random numbers of compiled PyTorch.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"rngparity {version('rngparity')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary, declare in (
        ("simulate", "run an unchanged CUDA script on the simulated device", _declare_simulate),
        ("verify-gpu", "compare the simulated device with this machine's GPU", _declare_verify_gpu),
    ):
        declare(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def _declare_simulate(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--devices N] SCRIPT.py [args]"
    parser.add_argument(
        "--devices", type=int, default=1, metavar="N", help="how many to simulate (default: 1)"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT.py [args]")
    parser.set_defaults(run=_simulate)


def _simulate(options: argparse.Namespace) -> int:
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


def _declare_verify_gpu(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="verify-gpu.json",
        help="where to write JSON (default: %(default)s)",
    )
    parser.add_argument(
        "--no-gpu",
        action="store_true",
        help="put the simulated device on both sides: this tries the command, and verifies nothing",
    )
    parser.set_defaults(run=_verify_gpu)


def _verify_gpu(options: argparse.Namespace) -> int:
    from rngparity.verification import verify

    if options.output.is_dir() or not options.output.parent.is_dir():
        raise UsageError(f"cannot write {options.output}: name a file in a directory that exists")
    verification = verify(real_gpu=not options.no_gpu)
    print(verification)
    try:
        options.output.write_text(json.dumps(verification.to_dict(), indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {options.output}: {error.strerror}") from error
    print(f"wrote {options.output}")
    return CLEAN if verification.ok else FINDINGS


if __name__ == "__main__":
    sys.exit(main())
