"""Search generated programs for faults, and shrink each to a script."""

import argparse
import sys

from rngparity.cli.common import CLEAN, FINDINGS, INTERRUPTED, duration


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "NAME is a built-in executor, or MODULE:ATTRIBUTE of your own. MODE is pin_eager, pin_philox or, for "
        "nvfuser_direct, explicit. SHARE is the fraction of the programs that it gets."
    )
    add = parser.add_argument
    add("-e", "--executors", nargs="+", action="extend", metavar="NAME[+MODE][@SHARE]", help="(default: all)")
    add("-n", "--examples", type=int, metavar="N", help="stop after N programs (default: 100, unless --time)")
    add("-t", "--time", type=duration, dest="seconds", metavar="TIME", help="stop after 90s, 10m or 2h")
    add("--seed", type=int, default=0, help="chooses the programs and their numbers (default: 0)")
    add("--start", type=int, default=0, metavar="N", help="begin with the seed's program N (default: 0)")
    add("-j", "--workers", type=int, default=1, metavar="N", help="compiles to run at once (default: 1)")
    add("-o", "--output", default="fuzz-findings", dest="directory", help="(default: %(default)s)")
    add("--timeout", type=duration, default=120, metavar="TIME", help="for one compile (default: 120s)")
    add("--variants", type=int, metavar="N", help="of each program (default: 2, or 1 if held to eager)")
    add(
        "--values-share",
        type=float,
        default=0.02,
        metavar="SHARE",
        help="of programs that also get the values property in full (default: %(default)s)",
    )
    add("--no-shrink", action="store_false", dest="shrink", help="write each fault's script as it was found")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from rngparity.cli.fuzz_progress import interrupted_by_termination, showing_progress
    from rngparity.fuzzing.campaign import DEFAULT_EXAMPLES, fuzz

    sys.path.append("")  # a user's executor may lie in the working directory
    settings = {name: value for name, value in vars(options).items() if name != "run"}
    examples = options.examples or (None if options.seconds else DEFAULT_EXAMPLES)
    with interrupted_by_termination(), showing_progress(examples, options.seconds) as show:
        results = fuzz(**settings, on_progress=show)
    print(f"{results}\n\nThe scripts and summary.json are in {options.directory}")
    return INTERRUPTED if results.interrupted else CLEAN if results.ok else FINDINGS
