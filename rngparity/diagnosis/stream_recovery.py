"""Finding the streams that a variant's draws really got.

Returning a draw changes the program, and can hide the fault. So an exposed stream, like a guessed
schedule, is only a candidate until an eager replay of it gives the outputs of the unaltered variant.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch import Tensor

from rngparity.backends.stream_models import GRAPH_SAFE_STREAMS, Style
from rngparity.compare.distance import distance, identical_in
from rngparity.compare.streams import Verdict, stream_comparator
from rngparity.core.draws import Exposure, is_torchs_default
from rngparity.core.shelf import Shelf
from rngparity.diagnosis.decoding import decode, with_late_draws
from rngparity.diagnosis.schedules import (
    EARLY_GUESSES,
    FITS,
    Schedule,
    guesses,
    in_eager_order,
    nearest_schedule,
    reorderings,
    schedulable,
)
from rngparity.generators.guarding import fingerprints
from rngparity.running.subject import Conditions, Run
from rngparity.running.trial import Crash, Trial
from rngparity.running.variants import Variant
from rngparity.tracing.recording import Recording
from rngparity.tracing.replay import OnReplayedDraw, StreamSource, align, source_from

CONFIRMING_SEEDS = 6
MAX_GUESSES, MAX_REPLAYED_OPS = 1500, 20_000
UNESTABLISHED = "the streams that the draws got could not be established"


def exposing(variant: Variant, *, unused_too: bool = False) -> Variant:
    former = variant.exposure or Exposure("none")
    draws = "all" if unused_too or former.draws == "all" else "live"
    return replace(variant, exposure=Exposure(draws, former.intermediates, decomposed=True))  # type: ignore[arg-type]


@dataclass(frozen=True)
class StreamHypothesis:
    """A way to get a variant's streams at any seed: eager's own, a schedule's, or an exposure's."""

    trial: Trial
    variant: Variant
    call: int = 0
    schedule: Schedule | None = None
    exposed: Variant | None = None

    @property
    def is_eagers(self) -> bool:
        return self.schedule is None and self.exposed is None

    def recording(self, seed: int) -> Recording:
        return self.trial.reference.recording(self.variant.grad, self.call, seed)

    def observed(self, seed: int, nth: int = 0) -> Run:
        """The `nth` successive call of the unaltered variant."""
        return self.trial.in_a_row(self.variant, seed, nth + 1, self.call)[nth]

    def sources(self, seed: int, nth: int = 0) -> Mapping[int, StreamSource] | None:
        recording = self.recording(seed)
        if self.exposed is not None:
            return self.sources_in(self.trial.in_a_row(self.exposed, seed, nth + 1, self.call)[nth], seed)
        if self.schedule is None:
            return {}
        if not self.schedule.places.keys() <= recording.kernels.keys():
            return None
        observed = self.observed(seed, nth)
        with self.trial.reference.subject.starting(observed.start):
            streams, _ = self.schedule.draw(recording, observed.evidence.graph_safe)
        return {index: _constant(stream) for index, stream in streams.items()}

    def sources_in(self, run: Run, seed: int) -> Mapping[int, StreamSource]:
        """The streams that a run of the exposed variant shows."""
        recording = self.recording(seed)
        seen = align(recording, run.evidence.observed_draws)
        sources = {index: source_from(seen[index]) for index in schedulable(recording) if index in seen}
        return {index: source for index, source in sources.items() if source}

    def replayed(
        self, seed: int, nth: int = 0, *, quick: bool = False, on_stream: OnReplayedDraw | None = None
    ) -> tuple[Verdict, dict[int, Tensor]]:
        """How an eager replay of the candidate streams compares with what was observed, and those streams."""
        reference, grad, observed = self.trial.reference, self.variant.grad, self.observed(seed, nth)
        sources = self.sources(seed, nth)
        if sources is None:
            return Verdict.DIFFERENT, {}
        recording = self.recording(seed)
        run, replay = reference.replay(
            observed.start, Conditions(grad, self.call), recording, sources, on_stream=on_stream
        )
        names = [name for name in recording.random_values if name in observed.values]
        comparator = stream_comparator(reference, grad, self.call)
        verdict = comparator.compare(run.values, observed.values, seed, names, quick=quick).verdict
        return Verdict.DIFFERENT if replay.diverged and sources else verdict, replay.streams

    def confirmed(
        self, seed: int, nth: int = 0, *, quick: bool = False, on_stream: OnReplayedDraw | None = None
    ) -> dict[int, Tensor] | None:
        """The streams of the live draws, if a replay confirms them."""
        verdict, streams = self.replayed(seed, nth, quick=quick, on_stream=on_stream)
        # In 16 bits a replay may be unable to decide. An exposure that changed nothing is proof too.
        if verdict is Verdict.SAME or (verdict is Verdict.UNDECIDED and self.is_faithful(seed, nth)):
            live = self.recording(seed).live_returning(self.variant.outputs)
            return {index: stream for index, stream in streams.items() if index in live}
        return None

    def streams(self, seed: int, nth: int = 0) -> Mapping[int, Tensor] | None:
        """The same, kept for whoever asks again."""

        def shelved() -> Shelf[int] | None:
            streams = self.confirmed(seed, nth)
            return None if streams is None else Shelf.of(streams.items())

        return self.trial.memo((self, seed, nth), shelved)

    def is_faithful(self, seed: int, nth: int = 0) -> bool:
        """Whether every live draw was exposed, and doing so left the outputs as they were."""
        if self.exposed is None:
            return False
        recording, observed = self.recording(seed), self.observed(seed, nth).values
        wanted = recording.live_returning(self.variant.outputs).intersection(schedulable(recording))
        values = self.trial.in_a_row(self.exposed, seed, nth + 1, self.call)[nth].values
        comparator = stream_comparator(self.trial.reference, self.variant.grad, self.call)
        unchanged = all(identical_in(values, observed, name) for name in observed)
        unchanged = unchanged or comparator.compare(values, observed, seed, observed).verdict is Verdict.SAME
        return unchanged and wanted <= (self.sources(seed, nth) or {}).keys()

    def holds(self, *, quick: bool = False) -> bool:
        seeds = self.trial.reference.seeds[:CONFIRMING_SEEDS]
        return all((self.confirmed(s, quick=True) if quick else self.streams(s)) is not None for s in seeds)

    def log_distance(self, seed: int) -> float:
        """How far a replay of the candidate streams lies from the observed outputs."""
        recording, observed = self.recording(seed), self.observed(seed)
        conditions = Conditions(self.variant.grad, self.call)
        run, _ = self.trial.reference.replay(observed.start, conditions, recording, self.sources(seed) or {})
        errors = (distance(value, run.values.get(name)).rms for name, value in observed.values.items())
        return sum(math.log(min(error, 1e30) + 1e-6) for error in errors)


def _constant(stream: Tensor) -> StreamSource:
    return lambda event, _: stream if tuple(stream.shape) == event.shape else None


def has_eagers_outputs(trial: Trial, variant: Variant, call: int = 0) -> bool:
    reference = trial.reference
    comparator, names = (
        stream_comparator(reference, variant.grad, call),
        reference.recording(variant.grad, call).random_values,
    )
    for seed in reference.seeds:
        eager, observed = (
            reference.run(variant.grad, seed, call).values,
            trial.run(variant, seed, call).values,
        )
        shared = [name for name in names if name in observed]
        if comparator.compare(eager, observed, seed, shared).verdict is not Verdict.SAME:
            return False
    return True


def exposed_streams(
    trial: Trial, variant: Variant, call: int = 0, *, unused_too: bool = False
) -> StreamHypothesis | None:
    """The candidate that exposing gives, as yet unconfirmed. None if the exposed variant does not run."""
    exposed = exposing(variant, unused_too=unused_too)
    try:
        trial.run(exposed, trial.reference.seed, call)
    except Crash:
        return None
    return StreamHypothesis(trial, variant, call, exposed=exposed)


def suggest(trial: Trial, variant: Variant, nearest: Schedule, *, fits: bool) -> None:
    """Hand over the result of the caller's own search. It is tried first, and a vain search is not redone."""
    trial.memo((suggest, variant), lambda: (nearest, not fits))


def recover_streams(trial: Trial, variant: Variant, call: int = 0) -> StreamHypothesis | None:
    """The confirmed streams of a variant, or None if nothing that was tried explains its outputs."""

    def search() -> StreamHypothesis | None:
        with not_judged(trial):
            found = _search(StreamHypothesis(trial, variant, call))
        return found and _with_late_draws(found)

    trial.run(variant, trial.reference.seed, call)
    return trial.memo((recover_streams, variant, call), search)


@contextmanager
def not_judged(trial: Trial) -> Iterator[None]:
    """Whether a helper variant was compiled has no bearing on a verdict."""
    before = dict(trial.uncompiled)
    yield
    trial.uncompiled = before


def _search(eagers: StreamHypothesis) -> StreamHypothesis | None:
    trial, variant, call = eagers.trial, eagers.variant, eagers.call
    if has_eagers_outputs(trial, variant, call):
        return eagers
    suggested, was_in_vain = trial.memo((suggest, variant), lambda: (None, False))
    if suggested is not None and (first := replace(eagers, schedule=suggested)).holds():
        return first
    seed = trial.reference.seed
    recording, subject = eagers.recording(seed), trial.reference.subject
    live, styles = recording.live_returning(variant.outputs), styles_of(trial, eagers.observed(seed))
    budget = min(MAX_GUESSES, MAX_REPLAYED_OPS // max(1, recording.ops))
    if recording.reseeded or was_in_vain:
        budget = 0
    schedules = itertools.islice(guesses(recording, live, styles), budget)

    def first_that_holds(among: Iterator[Schedule], count: int | None) -> StreamHypothesis | None:
        with subject.starting(seed):
            batch = list(itertools.islice(among, count))
        return next((found for s in batch if (found := replace(eagers, schedule=s)).holds(quick=True)), None)

    def nearest_that_holds(hint: Schedule | None) -> StreamHypothesis | None:
        least = math.inf

        def miss(schedule: Schedule) -> float:
            nonlocal least
            guess = replace(eagers, schedule=schedule)
            if (far := guess.log_distance(seed)) > least:  # not worth a comparison
                return far
            least = far
            return FITS if guess.holds(quick=True) else far

        if hint is None and (
            budget // 5 <= EARLY_GUESSES or math.factorial(len(live)) * len(styles) <= budget
        ):
            return None  # it could afford nothing new, or every order has been tried
        with subject.starting(seed):
            nearest = nearest_schedule(recording, live, styles, miss, budget // 5, hint)
        return first_that_holds(iter([nearest]), None)

    # The likeliest guesses cost less than the compile of an exposure.
    if found := first_that_holds(schedules, budget * EARLY_GUESSES // MAX_GUESSES):
        return found
    exposed = exposed_streams(trial, variant, call)
    decoded = None if exposed is None else _decoded(exposed, seed)
    if exposed is not None and exposed.holds():
        is_explained = decoded is not None and replace(eagers, schedule=decoded).holds()
        return replace(eagers, schedule=decoded) if is_explained else exposed
    if exposed is not None and exposed.is_faithful(seed):  # the streams are known: the arithmetic is at fault
        return first_that_holds(schedules, None)
    # Exposing has reordered the draws, but it still shows how each is made, and which are merged.
    if decoded is not None and budget:
        if found := nearest_that_holds(decoded) or first_that_holds(reorderings(decoded), budget // 2):
            return found
        return first_that_holds(schedules, None)
    return first_that_holds(schedules, None) or nearest_that_holds(None)


def _decoded(exposed: StreamHypothesis, seed: int) -> Schedule | None:
    """The schedule of the exposed variant, which may not be that of the unaltered one."""
    recording, shown = exposed.recording(seed), exposed.sources(seed) or {}
    if not recording.live_returning(exposed.variant.outputs).intersection(schedulable(recording)) <= set(
        shown
    ):
        return None
    streams = {
        index: stream for index, stream in exposed.replayed(seed, quick=True)[1].items() if index in shown
    }
    trial, run = exposed.trial, exposed.observed(seed)
    with trial.reference.subject.starting(run.start):
        return decode(recording, streams, styles_of(trial, run), run.evidence.graph_safe) if streams else None


def _with_late_draws(found: StreamHypothesis) -> StreamHypothesis:
    if found.schedule is None:
        return found
    trial, seed = found.trial, found.trial.reference.seed
    recording, run = found.recording(seed), found.observed(seed)

    def is_at_the_end() -> bool:
        now = fingerprints()
        return all(now.get(name) == end for name, end in run.after.items() if is_torchs_default(name))

    with trial.reference.subject.starting(run.start):
        styles, graph_safe = styles_of(trial, run), run.evidence.graph_safe
        whole = with_late_draws(found.schedule, recording, styles, graph_safe, is_at_the_end)
    return replace(found, schedule=whole)


def styles_of(trial: Trial, run: Run) -> tuple[Style, ...]:
    """The ways in which the executor may have made the draws of this run."""
    return (*(GRAPH_SAFE_STREAMS if run.evidence.graph_safe else ()), *trial.executor.streams)


def schedule_of(hypothesis: StreamHypothesis, seed: int) -> Schedule | None:
    if hypothesis.is_eagers:
        return in_eager_order(schedulable(hypothesis.recording(seed)))
    return hypothesis.schedule
