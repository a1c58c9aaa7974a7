"""Programs checked per CPU minute under each executor, and whose time that is.

The executor's part is its compile, the first call and the first backward pass, with NVRTC and g++. The
simulator's is decoding and interpreting PTX. All else is the harness's: generating, further calls, decoding
streams and comparing. Starting a worker and shrinking are left out.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

import rngparity
from rngparity.fuzzing.campaign import fuzz
from rngparity.fuzzing.clock import PARTS
from rngparity.fuzzing.results import TargetCoverage

MOST_FOR_THE_HARNESS = {"inductor": 0.25, "nvfuser": 0.25}


def row(name: str, coverage: TargetCoverage) -> list[str]:
    total = sum(coverage.seconds.values())
    shares = {part: coverage.seconds[part] / total for part in PARTS}
    limit = MOST_FOR_THE_HARNESS.get(name)
    verdict = "" if limit is None else f"{limit:.0%}: {'met' if shares['harness'] <= limit else 'missed'}"
    rate = f"{60 * coverage.programs / total:.0f}"
    return [name, str(coverage.programs), rate, *(f"{share:.1%}" for share in shares.values()), verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executors", nargs="*", help="as for `rngparity fuzz` (default: all)")
    parser.add_argument("-n", "--examples", type=int, default=20)
    parser.add_argument("--seed", type=int, help="(default: a new one, whose kernels no cache holds)")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    options = parser.parse_args()
    seed = random.randrange(2**31) if options.seed is None else options.seed
    executors = options.executors or [name for name in rngparity.available_executors() if name != "eager"]

    with tempfile.TemporaryDirectory() as directory:
        results = fuzz(
            executors, examples=options.examples, seed=seed, shrink=False, values_share=0, directory=directory
        )
    columns = "executor", "programs", "per CPU minute", *(f"{part}'s" for part in PARTS), "harness at most"
    table = Table(*columns, box=box.MARKDOWN, caption=f"seed {seed}")
    for name, coverage in results.coverage.items():
        if coverage.programs:
            table.add_row(*row(name, coverage))
    Console(width=120).print(table)
    if options.json:
        options.json.write_text(json.dumps(results.to_dict()["executors"], indent=2) + "\n")


if __name__ == "__main__":
    main()
