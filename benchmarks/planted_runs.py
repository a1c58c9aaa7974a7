"""How often `diff` names the right step and cause in pairs of real training runs.

The first run of each pair is eager. The second is eager too, or pinned under Inductor so that it drifts by
rounding. A faulty pair has one fault, of a random size from 1% to 30%, at a random step of the second run.
The exit status is 1 unless every float32 pair is right.
"""

import argparse
import itertools
import random
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from planted_runs_training import FAULTS, HONEST_RESUME, MODELS, OPTIMIZERS, Event, Setup, Training

import rngparity
from rngparity.core.wording import table
from rngparity.runs.comparison.difference import Difference

GRADES = "right", "inconclusive", "wrong step or cause", "false pass", "false alarm"


@dataclass(frozen=True)
class Pair:
    setup: Setup
    executor: str | None
    event: Event | None

    @property
    def cause(self) -> str | None:
        return FAULTS.get(self.event.name) if self.event else None


def pairs(seed: int, faulty: int, honest: int) -> Iterator[Pair]:
    """Every third is in bfloat16."""
    rng = random.Random(seed)

    def setup(number: int, steps: int) -> Setup:
        model, optimizer = rng.choice(list(MODELS)), rng.choice(list(OPTIMIZERS))
        return Setup(model, optimizer, number % 3 == 2, rng.choice([1, 1, 2]), steps, rng.getrandbits(31))

    faults = itertools.cycle(name for name in FAULTS for _ in range(3))
    for number, name in zip(range(faulty), faults, strict=False):
        event = Event(name, rng.randrange(1, 40), 0.01 * 30 ** rng.random())
        # A pinned run that has drifted is no resume of the eager one.
        executor = None if "resume" in name else rng.choice([None, "inductor"])
        yield Pair(setup(number, event.step + 5), executor, event)
    for number in range(honest):
        executor = ["inductor", "inductor", "inductor", "aot_eager", None][number % 5]
        resume = Event(HONEST_RESUME, rng.randrange(1, 40), 0) if executor is None else None
        yield Pair(setup(number, 200 if executor == "inductor" else 45), executor, resume)


def grade(pair: Pair, difference: Difference) -> str:
    if difference.cause == "inconclusive":
        return "inconclusive"
    if pair.event is None or pair.cause is None:
        return "right" if difference.ok else "false alarm"
    if difference.ok:
        return "false pass"
    return "right" if (difference.step, difference.cause) == (pair.event.step, pair.cause) else GRADES[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faulty", type=int, default=180, help="pairs with a fault (default: 180)")
    parser.add_argument("--honest", type=int, default=75, help="pairs with none (default: 75)")
    parser.add_argument(
        "--keep", type=Path, metavar="DIRECTORY", help="keep the records, and reuse those there"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    tally: dict[tuple[bool, str], Counter[str]] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as temporary:
        root = (options.keep or Path(temporary)) / f"{options.seed}-{options.faulty}-{options.honest}"
        for number, pair in enumerate(pairs(options.seed, options.faulty, options.honest)):
            first, second = root / f"{number}-first", root / f"{number}-second"
            if not first.exists():
                Training(pair.setup, None).run(first)
            if not second.exists():
                Training(pair.setup, pair.executor).run(second, pair.event)
            difference = rngparity.diff(first, second)
            result = grade(pair, difference)
            tally[pair.setup.is_bfloat16, pair.cause or "none (honest)"][result] += 1
            if result != "right":
                print(f"pair {number}, {result}: {pair}\n{difference}\n", flush=True)
    rows = [
        [
            "bfloat16" if is_bfloat16 else "float32",
            cause,
            str(counts.total()),
            *(str(counts[g]) for g in GRADES),
        ]
        for (is_bfloat16, cause), counts in sorted(tally.items(), key=lambda item: item[0][0])
    ]
    print(*table([["precision", "planted cause", "pairs", *GRADES], *rows]), sep="\n")
    return int(any(counts["right"] < counts.total() for (coarse, _), counts in tally.items() if not coarse))


if __name__ == "__main__":
    sys.exit(main())
