"""Find which stream each draw got, from the outputs of the unaltered program.

An answer stands only if the program, run in float64 on those streams, gives the outputs that were seen.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from rngparity.fuzzing.reference import Reference, error
from rngparity.fuzzing.sources import Source, Stream, unrecognised
from rngparity.programs import Program
from rngparity.programs.evaluation import Streams, coarsest_eps, shown_stream

Assignment = Mapping[int, Stream]
"""For each live draw."""
_Options = Mapping[int, Sequence[Stream]]

MOST_GUESSES = 1500


def numbers_of(assignment: Assignment) -> Streams:
    return {draw: stream.numbers for draw, stream in assignment.items()}


def decode(
    program: Program,
    reference: Reference,
    outputs: Sequence[Tensor],
    sources: Sequence[Source],
    hints: Iterable[Assignment] = (),
) -> Assignment | None:
    """Best first: a guess that is right for one more draw lies nearer, so few guesses are needed."""
    options = _options(program, sources)
    queue: list[tuple[float, int, Assignment]] = []
    tried: dict[tuple[Stream, ...], float] = {}

    def guesses() -> Iterator[Assignment]:
        yield from (
            {d: hint[d] for d in program.live_draws} for hint in hints if hint.keys() >= {*program.live_draws}
        )
        if not all(options[draw] for draw in program.live_draws):
            return
        for taking in program.draws, program.live_draws:
            yield _in_order(taking, program.live_draws, options)
        while queue:
            distance, _, nearest = entry = heapq.heappop(queue)
            for neighbour in _neighbours(nearest, options):
                yield neighbour
                if queue and queue[0][0] < distance - 0.1:  # go on from the better guess at once
                    heapq.heappush(queue, entry)
                    break

    for guess in guesses():
        if (key := tuple(guess[draw] for draw in program.live_draws)) in tried:
            continue
        errors = reference.errors(numbers_of(guess), outputs)
        if max(errors) <= reference.tolerance:
            return guess
        tried[key] = sum(math.log(each + reference.tolerance) for each in errors)
        heapq.heappush(queue, (tried[key], len(tried), guess))
        if len(tried) >= MOST_GUESSES:
            break
    if not tried:
        return None
    # Cancellation can put even the right streams beyond the plain tolerance.
    closest = dict(zip(program.live_draws, min(tried, key=tried.__getitem__), strict=True))
    return closest if reference.gives(numbers_of(closest), outputs) else None


def read_off(revealing: Program, outputs: Sequence[Tensor], sources: Sequence[Source]) -> Assignment:
    """The streams of a program that returns all its live draws."""
    options, tolerance = _options(revealing, sources), max(1e-4, coarsest_eps(revealing))
    found = {}
    for draw in revealing.live_draws:
        step = revealing.numbered_steps[draw]
        shown = unrecognised(
            shown_stream(step, outputs[revealing.outputs.index(draw)]), revealing.types[draw]
        )
        alike = (option for option in options[draw] if error(option.numbers, shown.numbers) <= tolerance)
        if step.definition.role == "mask":  # where its input is zero, a kept element looks dropped
            alike = (
                o for o in options[draw] if shown.numbers.sum() > 16 and (o.numbers >= shown.numbers).all()
            )
        found[draw] = next(alike, shown)
    return found


def _options(program: Program, sources: Sequence[Source]) -> _Options:
    steps, types = program.numbered_steps, program.types
    return {d: [s for source in sources for s in source.streams(steps[d], types[d])] for d in program.draws}


def _in_order(taking: Sequence[int], live: Sequence[int], options: _Options) -> Assignment:
    """Each of the draws `taking` gets the next place that suits it."""
    guess, last = {}, -1
    for draw in taking:
        later = next((option for option in options[draw] if (option.place or 0) > last), None)
        last = last if later is None else later.place or 0
        if draw in live:
            guess[draw] = later or options[draw][0]
    return guess


def _neighbours(guess: Assignment, options: _Options) -> Iterator[Assignment]:
    """Two draws swap places, or one takes any other stream, even one that is taken."""
    for a, b in itertools.combinations(guess, 2):
        for_a = (option for option in options[a] if option.place == guess[b].place)
        for_b = (option for option in options[b] if option.place == guess[a].place)
        yield from ({**guess, a: first, b: second} for first, second in itertools.product(for_a, for_b))
    for draw in guess:
        yield from ({**guess, draw: option} for option in options[draw])
