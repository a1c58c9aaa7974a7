"""The `rngparity` command. It exits with 0 when all is well, 1 on findings, and 2 on misuse."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import NoReturn

from rngparity.cli import audit, check, demo, diff, doctor, fuzz, record, simulate, verify_gpu
from rngparity.cli.common import CLEAN, FINDINGS, INTERRUPTED, MISUSE
from rngparity.core.errors import HarnessError, RngParityError, UsageError

COMMANDS = {
    "check": check,
    "record": record,
    "diff": diff,
    "audit": audit,
    "doctor": doctor,
    "demo": demo,
    "fuzz": fuzz,
    "simulate": simulate,
    "verify-gpu": verify_gpu,
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = _parsed(argv)
        status: int = CLEAN if options is None else options.run(options)
    except HarnessError as bug:  # nothing was shown to be well, and the user did nothing wrong
        print(f"rngparity: {bug}", file=sys.stderr)
        return FINDINGS
    except RngParityError as error:
        print(f"rngparity: error: {error}", file=sys.stderr)
        return MISUSE
    except SystemExit as leaving:  # whatever its status, it must not pass for a result
        print(f"rngparity: error: the code under check called sys.exit({leaving.code!r})", file=sys.stderr)
        return MISUSE
    except KeyboardInterrupt:
        print("rngparity: interrupted", file=sys.stderr)
        return INTERRUPTED
    return status


def _parsed(argv: Sequence[str] | None) -> argparse.Namespace | None:
    """None if argparse has printed the help or the version."""
    with suppress(SystemExit):
        return _parser().parse_args(argv)
    return None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    description = "Check the random numbers of compiled PyTorch."
    parser = _Parser(prog="rngparity", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"rngparity {version('rngparity')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        summary = module.__doc__
        module.declare(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser
