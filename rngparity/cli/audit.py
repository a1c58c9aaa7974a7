"""Find the random numbers that a recorded run's ranks, workers, steps or epochs share."""

import argparse
from pathlib import Path

from rngparity.cli.common import CLEAN, FINDINGS, require_outside, require_writable, write


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "record", type=Path, metavar="RECORD", help="a directory that `rngparity record` made"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings as JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from rngparity import audit

    if options.json is not None:
        require_writable(options.json)
        require_outside(options.json, [options.record])
    result = audit(options.record)
    print(result)
    if options.json is not None:
        write(options.json, result.to_json())
    return CLEAN if result.ok else FINDINGS
