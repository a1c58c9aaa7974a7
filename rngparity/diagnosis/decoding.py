"""Reading a schedule back from the streams that its draws got, and from where it left the generators."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from rngparity.backends.stream_models import Seeds, StreamModel, Style
from rngparity.diagnosis.schedules import Schedule, Slot, are_twins, models_of, same_stream, schedulable
from rngparity.tracing.kernels import state_bytes
from rngparity.tracing.recording import Recording

_MOST_SKIPPED = 3
_MOST_SUBSETS, _MOST_ELEMENTS_DRAWN = 256, 2**26


def decode(
    recording: Recording,
    streams: Mapping[int, Tensor],
    styles: Sequence[Style],
    graph_safe: tuple[bytes, ...],
) -> Schedule | None:
    """The schedule that gives these streams, if there is one. Moves the generators.

    A draw whose stream is not given is in it only if a later one shows that it was made.
    """
    waiting = [index for index in schedulable(recording) if index in streams]
    unknown = [index for index in schedulable(recording) if index not in streams]
    decoder, schedule = _Decoder(recording, streams, styles, Seeds(graph_safe)), Schedule(())
    while waiting:
        slots = decoder.next_slots(waiting, unknown[:_MOST_SKIPPED])
        if not (slots := slots or decoder.next_slots_after_any(waiting, unknown)):
            return None
        found = slots[-1][0]
        unknown = [index for index in unknown if index not in dict(slots)]
        twins = [i for i in waiting if i != found and are_twins(streams[i], streams[found])]
        waiting = [index for index in waiting if index not in (found, *twins)]
        schedule = Schedule((*schedule.slots, *slots), (*schedule.merged, *((twin, found) for twin in twins)))
    return schedule


def with_late_draws(
    schedule: Schedule,
    recording: Recording,
    styles: Sequence[Style],
    graph_safe: tuple[bytes, ...],
    is_at_the_end: Callable[[], bool],
) -> Schedule:
    """The schedule with the unused draws that were made after all of its own. Moves the generators.

    No stream shows those, but without them a draw that was only put off would count as dropped.
    """
    if not (unknown := [index for index in schedulable(recording) if index not in schedule.places]):
        return schedule
    decoder = _Decoder(recording, {}, styles, Seeds(graph_safe))
    decoder.make(schedule.slots)
    if is_at_the_end():
        return schedule
    for slots in decoder.subsets(unknown):
        with decoder.taken_back():
            decoder.make(slots)
            if is_at_the_end():
                return replace(schedule, slots=(*schedule.slots, *slots))
    return schedule


@dataclass
class _Decoder:
    """Moves the generators and `seeds` on by the slots that it finds, and takes back each wrong try."""

    recording: Recording
    streams: Mapping[int, Tensor]
    styles: Sequence[Style]
    seeds: Seeds

    @cached_property
    def _models(self) -> list[StreamModel]:
        return models_of(self.styles)

    def next_slots(self, waiting: Sequence[int], skipped: Sequence[int]) -> list[Slot]:
        """The next of the `waiting` draws, after as few of the `skipped` as will do."""
        for index in waiting[:16]:
            for model, stream in self._tries(index):
                if same_stream(stream, self.streams[index]):
                    return [(index, model)]
        ends = []
        for model, _ in self._tries(skipped[0]) if skipped else ():
            end = state_bytes(self.recording.kernels[skipped[0]].kernel.generator), replace(self.seeds)
            if end not in ends:
                ends.append(end)
                if rest := self.next_slots(waiting, skipped[1:]):
                    return [(skipped[0], model), *rest]
        return []

    def next_slots_after_any(self, waiting: Sequence[int], unknown: Sequence[int]) -> list[Slot]:
        """The same where the unused draws that came first are not the first in the program."""
        for skipped in self.subsets(unknown):
            with self.taken_back():
                self.make(skipped)
                found = self.next_slots(waiting, ())
            if found:
                self.make([*skipped, *found])
                return [*skipped, *found]
        return []

    def subsets(self, indices: Sequence[int]) -> list[tuple[Slot, ...]]:
        """The likeliest of these draws to have been made, in each style: all, and then the fewest first.

        Their order has no bearing on where they leave a generator.
        """
        with self.taken_back():
            styled = dict.fromkeys(
                tuple((index, style.model_of(self.recording.kernels[index])) for index in indices)
                for style in self.styles
            )
        sizes = (len(indices), *range(1, len(indices))) if indices else ()
        every = (subset for n in sizes for slots in styled for subset in itertools.combinations(slots, n))
        elements = sum(math.prod(each.draw.shape) for each in self.recording.kernels.values())
        affordable = min(_MOST_SUBSETS, _MOST_ELEMENTS_DRAWN // max(1, elements))
        return list(dict.fromkeys(itertools.islice(every, affordable)))

    def make(self, slots: Sequence[Slot]) -> None:
        for index, model in slots:
            model.sample(self.recording.kernels[index], self.seeds)

    @contextmanager
    def taken_back(self) -> Iterator[None]:
        generators = {self.recording.kernels[index].kernel.generator for index in schedulable(self.recording)}
        states, seeds = [(each, each.get_state()) for each in generators], replace(self.seeds)
        yield
        for generator, state in states:
            generator.set_state(state)
        self.seeds = seeds

    def _tries(self, index: int) -> Iterator[tuple[StreamModel, Tensor]]:
        recorded = self.recording.kernels[index]
        state, seeds = recorded.kernel.generator.get_state(), replace(self.seeds)
        for model in self._models:
            if (stream := model.sample(recorded, self.seeds)) is not None:
                yield model, stream
            recorded.kernel.generator.set_state(state)
            self.seeds = replace(seeds)
