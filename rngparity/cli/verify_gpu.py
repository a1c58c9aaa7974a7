"""Compare the simulated device with this machine's GPU."""

import argparse
import json
from pathlib import Path

from rngparity.cli.common import CLEAN, FINDINGS, require_writable, write


def declare(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, "verify-gpu.json"
    add("-o", "--output", type=Path, default=default, help="where to write JSON (default: %(default)s)")
    rehearsal = "put the simulated device on both sides: this tries the command, and verifies nothing"
    add("--no-gpu", action="store_true", help=rehearsal)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from rngparity.verification.measuring import verify

    require_writable(options.output)
    verification = verify(real_gpu=not options.no_gpu)
    print(verification)
    write(options.output, json.dumps(verification.to_dict(), indent=2))
    return CLEAN if verification.ok else FINDINGS
