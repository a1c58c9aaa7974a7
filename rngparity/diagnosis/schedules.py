"""Guesses at how an executor used the generator: which draws it made, in what order, and by which model."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from rngparity.backends.stream_models import EAGER, Seeds, StreamModel, Style
from rngparity.tracing.kernels import state_bytes
from rngparity.tracing.recording import Recording

EARLY_GUESSES = 40
FITS = -math.inf
"""The distance of a schedule that gives what was observed."""

Slot = tuple[int, StreamModel]


@dataclass(frozen=True)
class Schedule:
    """The draws in the order in which they took from the generator. A draw's place is its stream's number.

    Attributes:
        merged: Pairs of a draw that was not made, and the draw whose numbers it got.
    """

    slots: tuple[Slot, ...]
    merged: tuple[tuple[int, int], ...] = ()

    @property
    def places(self) -> dict[int, int]:
        places = {index: place for place, (index, _) in enumerate(self.slots)}
        return places | {copy: places[original] for copy, original in self.merged}

    @property
    def models(self) -> dict[int, StreamModel]:
        models = dict(self.slots)
        return models | {copy: models[original] for copy, original in self.merged}

    def draw(
        self, recording: Recording, graph_safe: tuple[bytes, ...] = ()
    ) -> tuple[dict[int, Tensor], set[bytes]]:
        """Move the generators through the schedule. Gives the streams, and the states that were used."""
        streams, used, seeds = {}, set(), Seeds(graph_safe)
        for index, model in self.slots:
            recorded = recording.kernels[index]
            if 0 not in recorded.draw.shape:
                used.add(state_bytes(recorded.kernel.generator))
            if (stream := model.sample(recorded, seeds)) is not None:
                streams[index] = stream
        return streams | {copy: streams[source] for copy, source in self.merged if source in streams}, used


def schedulable(recording: Recording) -> list[int]:
    return [index for index, recorded in recording.kernels.items() if recorded.draw.is_torchs]


def in_eager_order(indices: Sequence[int]) -> Schedule:
    return Schedule(tuple((index, EAGER) for index in indices))


def guesses(recording: Recording, live: frozenset[int], styles: Sequence[Style]) -> Iterator[Schedule]:
    """Schedules, the least disturbed first. Moves the generators."""
    every = schedulable(recording)
    used = [index for index in every if index in live]

    @cache
    def choice(style: Style) -> dict[int, StreamModel]:
        return {index: style.model_of(recording.kernels[index]) for index in every}

    def styled(order: Sequence[int], merged: tuple[tuple[int, int], ...] = ()) -> Iterator[Schedule]:
        seen = []
        for models in map(choice, styles):
            if models not in seen:
                seen.append(models)
                yield Schedule(tuple((index, models[index]) for index in order), merged)

    sets = [used, every] if used != every else [used]
    for order in sets:
        yield from styled(order)
    twins = [(b, a) for a, b in itertools.combinations(used, 2) if _alike(recording, a, b)]
    every_twin = tuple(dict(reversed(twins)).items())
    for merged in dict.fromkeys(filter(None, [every_twin, *((pair,) for pair in twins[:8])])):
        yield from styled([index for index in used if index not in dict(merged)], merged)
    for order in sets:
        for permutation in itertools.islice(itertools.permutations(order), 1, None):
            yield from styled(permutation)


def nearest_schedule(
    recording: Recording,
    live: frozenset[int],
    styles: Sequence[Style],
    distance: Callable[[Schedule], float],
    budget: int,
    hint: Schedule | None = None,
) -> Schedule:
    """The first schedule that `FITS`, or else the nearest of those tried. Moves the generators.

    A guess that is right for one more draw lies nearer, so few are needed. A descent by swaps from the `hint`
    comes first, then the likeliest guesses and a descent from each style, and then a best-first search over
    every kind of change. `distance` is on a logarithmic scale.
    """
    tried: dict[Schedule, float] = {}

    @cache
    def models(index: int) -> list[StreamModel]:
        return [model for model in models_of(styles) if model.sample(recording.kernels[index]) is not None]

    def descent(schedule: Schedule) -> Iterator[Schedule]:
        """Move to the nearest neighbour for as long as that is nearer."""
        while neighbours := list(_swaps(schedule)):
            yield from neighbours
            if tried[nearest := min(neighbours, key=tried.__getitem__)] >= tried[schedule]:
                return
            schedule = nearest

    def candidates() -> Iterator[Schedule]:
        if hint is not None:
            yield hint
            yield from descent(hint)
        yield from (early := list(itertools.islice(guesses(recording, live, styles), EARLY_GUESSES)))
        in_program_order = [each for each in early if list(each.places) == sorted(each.places)]
        for start in sorted((each for each in in_program_order if not each.merged), key=tried.__getitem__):
            yield from descent(start)
        expanded = set()
        while waiting := [each for each in tried if each not in expanded]:
            expanded.add(nearest := min(waiting, key=tried.__getitem__))
            for neighbour in _neighbours(nearest, recording, live, models):
                yield neighbour
                if tried[neighbour] < tried[nearest] - 0.1 and neighbour not in expanded:
                    expanded.discard(nearest)  # go on from the better guess, and come back later
                    break

    for schedule in candidates():
        if schedule not in tried:
            tried[schedule] = distance(schedule)
            if tried[schedule] == FITS or len(tried) >= budget:
                break
    return min(tried, key=tried.__getitem__)


def reorderings(schedule: Schedule) -> Iterator[Schedule]:
    return (replace(schedule, slots=slots) for slots in itertools.permutations(schedule.slots))


def _swaps(schedule: Schedule) -> Iterator[Schedule]:
    for i, j in itertools.combinations(range(len(schedule.slots)), 2):
        slots = list(schedule.slots)
        slots[i], slots[j] = slots[j], slots[i]
        yield Schedule(tuple(slots), schedule.merged)


def _neighbours(
    schedule: Schedule, recording: Recording, live: frozenset[int], models: Callable[[int], list[StreamModel]]
) -> Iterator[Schedule]:
    """The schedule with two draws swapped or merged, or with one remodelled, dropped, added or moved."""
    slots, merged, made = schedule.slots, schedule.merged, dict(schedule.slots)
    yield from _swaps(schedule)
    for index in made:
        yield from (Schedule(tuple((made | {index: model}).items()), merged) for model in models(index))
    in_use = {EAGER, *made.values()}
    for index in schedulable(recording):
        rest = tuple(slot for slot in slots if slot[0] != index)
        if index not in live or index in dict(merged):
            yield Schedule(rest, merged)
        for model in [made[index]] if index in made else filter(in_use.__contains__, models(index)):
            for at in range(len(rest) + 1):
                yield Schedule((*rest[:at], (index, model), *rest[at:]), merged)
    unmerged = sorted(live.intersection(made).difference(dict(merged)))
    for original, copy in itertools.combinations(unmerged, 2):
        if _alike(recording, original, copy) and copy not in dict(merged).values():
            for kept in tuple(slot for slot in slots if slot[0] != copy), slots:
                yield Schedule(kept, (*merged, (copy, original)))


def models_of(styles: Sequence[Style]) -> list[StreamModel]:
    return list(
        dict.fromkeys([EAGER, *(model for style in styles for model in (*style.models, *style.spare))])
    )


def _alike(recording: Recording, a: int, b: int) -> bool:
    first, second = recording.kernels[a], recording.kernels[b]
    same_kind = first.kernel.kernel.family == second.kernel.kernel.family
    return same_kind and first.draw.shape == second.draw.shape


def _as_real(stream: Tensor) -> Tensor:
    """A complex number is two real ones."""
    return torch.view_as_real(stream.resolve_conj()) if stream.is_complex() else stream


def same_stream(a: Tensor, b: Tensor) -> bool:
    """Whether two streams are equal but for rounding, wherever both are known."""
    if a.shape != b.shape or a.is_complex() != b.is_complex():
        return False
    a, b = _as_real(a), _as_real(b)
    eps = max(torch.finfo(t.dtype if t.is_floating_point() else torch.float64).eps for t in (a, b))
    a, b = a.cpu().double(), b.cpu().double()
    close = torch.isclose(a, b, rtol=max(2 * eps, 1e-5), atol=max(2 * eps, 1e-5))
    return bool((close | a.isnan() | b.isnan()).all())


def are_twins(a: Tensor, b: Tensor) -> bool:
    """Whether two streams are the same, and too rich for that to be chance."""
    parts = (a.real, a.imag) if a.is_complex() else (a,)
    return any(map(_is_rich, parts)) and same_stream(a, b)


def _is_rich(real: Tensor) -> bool:
    fractions = real[real.frac().nan_to_num() != 0].unique().numel() if real.is_floating_point() else 0
    return fractions > 3 or (real.numel() > 16 and real.unique().numel() > 1)
