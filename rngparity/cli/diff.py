"""Name the step at which two recorded runs part, and the cause."""

import argparse
from pathlib import Path

from rngparity.cli.common import CLEAN, FINDINGS, require_distinct, require_outside, require_writable, write


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs=2, metavar="RECORD", help="a directory that `rngparity record` made")
    add(
        "--precision",
        choices=["bfloat16", "float16", "float32"],
        help="the coarsest that the runs compute in, if both hide it in compiled code",
    )
    add("--json", type=Path, metavar="FILE", help="also write the result as JSON")
    add("--html", type=Path, metavar="FILE", help="also write one HTML page, with plots")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    for path in filter(None, (options.json, options.html)):
        require_writable(path)
        require_outside(path, options.runs)
    require_distinct({"--json": options.json, "--html": options.html})

    import torch

    from rngparity import diff

    difference = diff(*options.runs, precision=options.precision and getattr(torch, options.precision))
    print(difference)
    for path, render in ((options.json, difference.to_json), (options.html, difference.to_html)):
        if path is not None:
            write(path, render())
    return CLEAN if difference.ok else FINDINGS
