"""Count the generated programs that nvFuser cuts differently when their outputs change.

    python -m rngparity.simulator tests/programs/survey_cuts.py [PROGRAMS [SEED]]

Each variant is run with explicit offsets, and compared with the Python function on the same streams.
"""

import sys
import time
from collections import Counter
from pathlib import Path

import hypothesis
import torch

from rngparity.strategies import programs

sys.path.insert(0, str(Path(__file__).parent))
from given_streams import agree, run_on_streams


def examples(count, seed=0, **restrictions):
    found = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(programs(**restrictions))
    def collect(program):
        found.append(program)

    collect()
    return found


def run_fusion(lowered, seed):
    """Its outputs on the CPU, and its segments."""
    from rngparity.backends.nvfuser_segments import recording_segments

    args = [arg.cuda() for arg in lowered.program.args]
    torch.cuda.manual_seed(seed)
    with recording_segments() as recorded:
        outputs = lowered(*args)
    (segments,) = recorded
    return tuple(output.cpu() for output in outputs), segments


def survey(program, seed):
    """The names of the counts that this program adds to."""
    from rngparity.programs.fusion import lower

    variants = {"as generated": program}
    if len(program.outputs) > 1:
        variants["reversed"] = program.returning(program.outputs[::-1])
        variants["first dropped"] = program.returning(program.outputs[1:])
    cuts, counts = {}, set()
    for name, variant in variants.items():
        outputs, segments = run_fusion(lower(variant, offsets="explicit"), seed)
        cuts[name] = [segment for segment in segments if segment.scheduler != "expr_eval"]
        if not agree(outputs, run_on_streams(variant, seed, range(len(variant.draws)))):
            counts.add("wrong numbers")
            print(f"wrong numbers: {variant!r}\n{variant.source()}")
    original = cuts["as generated"]
    if len(original) > 1:
        counts.add("several kernels")
    if len(variants) > 1:
        counts.add("several outputs")
        if cuts["reversed"] != original:
            counts |= {"cut differently", "cut differently when reversed"}
        # Dropping an output drops its draws, which alone is no other cut.
        if [each.scheduler for each in cuts["first dropped"]] != [each.scheduler for each in original]:
            counts |= {"cut differently", "cut differently with the first output dropped"}
    return counts


def main(count=60, seed=0):
    totals, start = Counter({"wrong numbers": 0, "refused": 0}), time.perf_counter()
    distinct = list(dict.fromkeys(examples(count, seed)))
    for program in distinct:
        try:
            totals.update(survey(program, seed))
        except RuntimeError as error:
            totals["refused"] += 1
            print(f"refused: {program!r}\n{str(error)[:500]}")
    for name, total in totals.most_common():
        print(f"{total:4} of {len(distinct)}  {name}")
    print(f"{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
