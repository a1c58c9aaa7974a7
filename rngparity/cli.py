"""The `rngparity` command. It exits with 0 when all is well, 1 on findings, and 2 on misuse.

Each subcommand imports what it needs, so that `--help` and `simulate` do not wait for torch.
"""

import argparse
import json
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from rngparity.errors import RngParityError, UsageError

CLEAN, FINDINGS, MISUSE, INTERRUPTED = 0, 1, 2, 130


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
        ("fuzz", "search generated programs for faults, and shrink each to a script", _declare_fuzz),
        ("simulate", "run an unchanged CUDA script on the simulated device", _declare_simulate),
        ("verify-gpu", "compare the simulated device with this machine's GPU", _declare_verify_gpu),
    ):
        declare(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def _duration(text: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+)([smh]?)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is no duration such as 90, 90s, 10m or 2h")
    return float(found[1]) * {"m": 60, "h": 3600}.get(found[2], 1)


def _declare_fuzz(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "NAME is a built-in executor, or MODULE:ATTRIBUTE of your own. MODE is pin_eager, pin_philox or, for "
        "nvfuser_direct, explicit. SHARE is the fraction of the programs that it gets."
    )
    add = parser.add_argument
    add("-e", "--executors", nargs="+", action="extend", metavar="NAME[+MODE][@SHARE]", help="(default: all)")
    add("-n", "--examples", type=int, metavar="N", help="stop after N programs (default: 100, unless --time)")
    add("-t", "--time", type=_duration, dest="seconds", metavar="TIME", help="stop after 90s, 10m or 2h")
    add("--seed", type=int, default=0, help="chooses the programs and their numbers (default: 0)")
    add("--start", type=int, default=0, metavar="N", help="begin with the seed's program N (default: 0)")
    add("-j", "--workers", type=int, default=1, metavar="N", help="compiles to run at once (default: 1)")
    add("-o", "--output", default="fuzz-findings", dest="directory", help="(default: %(default)s)")
    add("--timeout", type=_duration, default=120, metavar="TIME", help="for one compile (default: 120s)")
    add("--variants", type=int, metavar="N", help="of each program (default: 2, or 1 if held to eager)")
    add(
        "--values-share",
        type=float,
        default=0.02,
        metavar="SHARE",
        help="of programs that also get the values property in full (default: %(default)s)",
    )
    add("--no-shrink", action="store_false", dest="shrink", help="write each fault's script as it was found")
    parser.set_defaults(run=_fuzz)


def _fuzz(options: argparse.Namespace) -> int:
    from rngparity.fuzzing.campaign import DEFAULT_EXAMPLES, fuzz
    from rngparity.fuzzing.command import interrupted_by_termination, showing_progress

    sys.path.append("")  # a user's executor may lie in the working directory
    settings = {name: value for name, value in vars(options).items() if name != "run"}
    examples = options.examples or (None if options.seconds else DEFAULT_EXAMPLES)
    with interrupted_by_termination(), showing_progress(examples, options.seconds) as show:
        results = fuzz(**settings, on_progress=show)
    print(f"{results}\n\nThe scripts and summary.json are in {options.directory}")
    return INTERRUPTED if results.interrupted else CLEAN if results.ok else FINDINGS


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
