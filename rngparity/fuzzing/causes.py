"""Why two decoded runs of one program have other numbers. Every cause is named, so none hides another."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rngparity.fuzzing.decoding import Assignment
from rngparity.fuzzing.reference import error
from rngparity.fuzzing.sources import Stream
from rngparity.programs import Program


class Cause(NamedTuple):
    name: str
    draws: tuple[int, ...]


def twins(assignment: Assignment) -> list[tuple[int, int]]:
    """The pairs of draws that got one stream."""
    return [
        (a, b)
        for (a, first), (b, second) in itertools.combinations(sorted(assignment.items()), 2)
        if (first.place == second.place and (first.place is not None or first.numbers.equal(second.numbers)))
    ]


def causes(program: Program, first: Assignment, second: Assignment, tolerance: float) -> list[Cause]:
    changed = [d for d in first if d in second and error(first[d].numbers, second[d].numbers) > tolerance]
    return list(_causes(program, first, second, changed)) or [Cause("unknown", tuple(changed))]


def _causes(program: Program, a: Assignment, b: Assignment, changed: list[int]) -> Iterator[Cause]:
    merged = set(twins(a)) ^ set(twins(b))
    yield from (Cause("merged", pair) for pair in sorted(merged))
    placed = [draw for draw in a if draw in b and a[draw].place is not None and b[draw].place is not None]
    placed = [draw for draw in placed if not any(draw in pair for pair in merged)]
    here, there = ({draw: run[draw].place or 0 for draw in placed} for run in (a, b))
    pairs = itertools.combinations(placed, 2)
    swapped = [(x, y) for x, y in pairs if (here[x] < here[y]) != (there[x] < there[y])]
    if swapped:
        yield Cause("reordered", swapped[0])
    elif not merged and (moved := [draw for draw in placed if here[draw] != there[draw]]):
        others = tuple(draw for draw in program.draws if draw not in placed)
        yield Cause("dropped" if others else "unknown", (*others, moved[0]))
    for draw in changed:
        if draw in placed and _is_another_method(a[draw], b[draw]):
            yield Cause("algorithm", (draw,))
        elif draw in placed and a[draw].strides != b[draw].strides:
            yield Cause("layout", (draw,))


def _is_another_method(a: Stream, b: Stream) -> bool:
    """Coins often come out alike from uniforms of two dtypes, so those are told apart only at one offset."""
    only_dtypes = a.method.startswith("Philox") and b.method.startswith("Philox")
    return a.method != b.method and (a.place == b.place or not only_dtypes)
