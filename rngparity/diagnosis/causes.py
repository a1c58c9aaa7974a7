"""Why two runs got different numbers. The cause is that of the first draw whose stream changed."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from rngparity.compare.streams import Verdict, stream_comparator
from rngparity.core.errors import ProgramError
from rngparity.core.verdicts import Cause
from rngparity.diagnosis.probes import draw_kind, probing
from rngparity.diagnosis.schedules import Schedule, in_eager_order, same_stream, schedulable
from rngparity.diagnosis.stream_recovery import (
    StreamHypothesis,
    exposed_streams,
    exposing,
    recover_streams,
    schedule_of,
)
from rngparity.generators import fingerprints
from rngparity.report.findings import Explanation, ReceivedStream
from rngparity.running.subject import Conditions, Run
from rngparity.running.trial import Crash, Trial
from rngparity.running.variants import Variant
from rngparity.tracing.recording import Recording

UNKNOWN = Explanation(Cause.UNKNOWN)


@dataclass(frozen=True)
class LabelledVariant:
    """One side of a comparison: a variant under the executor or, if `eager`, in plain PyTorch."""

    label: str
    variant: Variant
    eager: bool = False

    def run(self, trial: Trial, seed: int, call: int = 0) -> Run:
        if self.eager:
            return trial.reference.run(self.variant.grad, seed, call)
        return trial.run(self.variant, seed, call)


@dataclass(frozen=True)
class _Known:
    """A side's confirmed streams at one seed."""

    side: LabelledVariant
    streams: Mapping[int, Tensor]
    schedule: Schedule | None


def _known(trial: Trial, side: LabelledVariant, seed: int, call: int) -> _Known | None:
    reference, grad = trial.reference, side.variant.grad
    if side.eager:
        recording = reference.recording(grad, call, seed)
        streams = reference.replay(seed, Conditions(grad, call), recording, {})[1].streams
        return _Known(side, streams, in_eager_order(schedulable(recording)))
    hypothesis = recover_streams(trial, side.variant, call)
    confirmed = hypothesis.streams(seed) if hypothesis else None
    return (
        None
        if hypothesis is None or confirmed is None
        else _Known(side, confirmed, schedule_of(hypothesis, seed))
    )


def explain(
    trial: Trial, first: LabelledVariant, second: LabelledVariant, seed: int, call: int = 0
) -> Explanation:
    """Why the outputs of two sides differ at this seed."""
    recording = trial.reference.recording(second.variant.grad, call, seed)
    try:
        a, b = _known(trial, first, seed, call), _known(trial, second, seed, call)
        if a is None or b is None:
            return _without_streams(trial, first, second, seed, call)
        changed = [
            i for i in sorted(a.streams) if i in b.streams and not same_stream(a.streams[i], b.streams[i])
        ]
        if not changed:
            return UNKNOWN
        cause, culprits = _cause(trial, recording, a, b, changed[0], seed, call)
    except Crash:
        return UNKNOWN
    listed = sorted({*changed, *culprits})
    rows = [(_received(a, a, b, i), _received(b, a, b, i)) for i in listed]
    return Explanation(cause, tuple(recording.draws[i] for i in listed), tuple(rows))


def _cause(
    trial: Trial, recording: Recording, a: _Known, b: _Known, first: int, seed: int, call: int
) -> tuple[Cause, Sequence[int]]:
    for one, other in ((b, a), (a, b)):
        if twins := _twins(one) - _twins(other):
            return Cause.MERGED, min(twins)
    unused = [i for i in schedulable(recording) if i < first and not (i in a.streams and i in b.streams)]

    if a.schedule is not None and b.schedule is not None:
        (places_a, places_b), models = (
            (a.schedule.places, b.schedule.places),
            (a.schedule.models, b.schedule.models),
        )
        if models[0][first] != models[1][first]:  # it would differ in any order
            causes = {models[0][first].cause, models[1][first].cause}
            return (Cause.LAYOUT if Cause.LAYOUT in causes else Cause.ALGORITHM), ()
        earlier_a = {i for i, place in places_a.items() if place < places_a[first]}
        earlier_b = {i for i, place in places_b.items() if place < places_b[first]}
        moved = earlier_a ^ earlier_b
        if any(i in places_a and i in places_b for i in moved):
            return Cause.REORDERED, ()
        if moved:
            return Cause.DROPPED, sorted(moved)
        if a.schedule.slots[: places_a[first]] != b.schedule.slots[: places_b[first]]:
            return Cause.REORDERED, ()

    if unused and _agree_when_all_are_used(trial, a, b, first, seed, call):
        return Cause.DROPPED, unused
    for one, other in ((b, a), (a, b)):
        later = (i for i in one.streams if i > first and i in other.streams and one.streams[i].numel() > 16)
        if any(same_stream(one.streams[i], other.streams[first]) for i in later):
            return Cause.REORDERED, ()
    if _differs_alone(trial, recording, a.side, b.side, first):
        return Cause.ALGORITHM, ()
    return Cause.UNKNOWN, ()


def _twins(known: _Known) -> set[tuple[int, int]]:
    if known.schedule is not None:
        return {(original, copy) for copy, original in known.schedule.merged}
    telling = [
        i for i, stream in known.streams.items() if stream.numel() > 16 and stream.unique().numel() > 1
    ]
    return {
        (i, j)
        for i, j in itertools.combinations(telling, 2)
        if same_stream(known.streams[i], known.streams[j])
    }


def _agree_when_all_are_used(trial: Trial, a: _Known, b: _Known, draw: int, seed: int, call: int) -> bool:
    """Returning the unused draws keeps them from being dropped. Does that undo the change?"""
    recording = trial.reference.recording(b.side.variant.grad, call, seed)
    streams = []
    for known in (a, b):
        variant = known.side.variant
        if not known.side.eager and not recording.live_returning(variant.outputs) >= set(
            schedulable(recording)
        ):
            kept = exposing(variant, unused_too=True)
            streams.append((StreamHypothesis(trial, kept, call, exposed=kept).streams(seed) or {}).get(draw))
        else:
            streams.append(known.streams[draw])
    return streams[0] is not None and streams[1] is not None and same_stream(streams[0], streams[1])


def _differs_alone(
    trial: Trial, recording: Recording, first: LabelledVariant, second: LabelledVariant, draw: int
) -> bool:
    """With no other draw to be confused with, only the way of drawing is left to differ."""
    kind = draw_kind(recording.kernels[draw])
    sides = [replace(side, label="", variant=Variant(side.variant.grad)) for side in (first, second)]
    if kind is None or sides[0] == sides[1] or not trial.executor.front_end.takes_any_function:
        return False

    def experiment() -> bool:
        try:
            with probing(trial, [kind], recording.kernels[draw].kernel.device) as probe:
                seed, comparator = (
                    probe.reference.seed,
                    stream_comparator(probe.reference, probe.reference.base),
                )
                a, b = (side.run(probe, seed).values for side in sides)
                return comparator.compare(a, b, seed, a).verdict is Verdict.DIFFERENT
        except ProgramError:
            return False

    return trial.memo((_differs_alone, kind, *sides), experiment)


def _without_streams(
    trial: Trial, first: LabelledVariant, second: LabelledVariant, seed: int, call: int
) -> Explanation:
    """No replay gives the outputs. The fault is then in another generator's draws, or in the arithmetic."""
    recording = trial.reference.recording(second.variant.grad, call, seed)
    if len(schedulable(recording)) < len(recording.draws):
        return explain_generators(trial, first, second, seed, call)
    exposed = exposed_streams(trial, second.variant, call)
    eagers = _known(trial, first, seed, call) if first.eager else None
    if exposed and eagers and exposed.is_faithful(seed):
        streams = exposed.replayed(seed)[1]
        if all(
            same_stream(stream, eagers.streams[i]) for i, stream in streams.items() if i in eagers.streams
        ):
            return Explanation(Cause.MISCOMPILED)
    return UNKNOWN


def explain_generators(
    trial: Trial, first: LabelledVariant, second: LabelledVariant, seed: int, call: int = 0
) -> Explanation:
    """Why a generator ends in another state than it does in eager, which is `first`."""
    recording = trial.reference.recording(second.variant.grad, call, seed)
    expected, observed = first.run(trial, seed, call), second.run(trial, seed, call)
    for name in ("python", "numpy", "private"):
        draws = tuple(draw for draw in recording.draws if draw.generator == name)
        if draws and expected.moved(name) and not observed.moved(name):
            # Dynamo, for one, traces NumPy's calls into torch's.
            if observed.moved("torch") and expected.after["torch"] != observed.after["torch"]:
                return Explanation(Cause.ALGORITHM, draws, (("taken from torch's generator",),) * len(draws))
            return Explanation(Cause.FROZEN, draws, (("its generator did not move",),) * len(draws))
        if draws and _ends_whatever_the_seed(trial, first, second, name, seed, call):
            fate = "its generator is set to where the compiling call left it"
            return Explanation(Cause.FROZEN, draws, ((fate,),) * len(draws))

    if len(recording.draws) == 1 and not recording.draws[0].is_torchs and expected.after == observed.after:
        return Explanation(
            Cause.MISCOMPILED, tuple(recording.draws), (("took the same numbers as in eager",),)
        )

    every, live = schedulable(recording), recording.live_returning(second.variant.outputs)
    last_live = max(live, default=-1)
    for kept in ([i for i in every if i <= last_live], [i for i in every if i in live]):
        if kept != every and not recording.reseeded:
            with trial.reference.subject.starting(observed.start):
                in_eager_order(kept).draw(recording)
                ends = fingerprints()
            if all(
                observed.after[name] == end for name, end in ends.items() if name not in ("python", "numpy")
            ):
                dropped = tuple(recording.draws[i] for i in every if i not in kept)
                return Explanation(Cause.DROPPED, dropped, (("unused, and not made",),) * len(dropped))
    return Explanation(Cause.UNKNOWN, tuple(draw for draw in recording.draws if not draw.is_torchs))


def _ends_whatever_the_seed(
    trial: Trial, eager: LabelledVariant, own: LabelledVariant, generator: str, seed: int, call: int
) -> bool:
    def ends(side: LabelledVariant, seed: int) -> list[bytes]:
        return [end for name, end in side.run(trial, seed, call).after.items() if name.startswith(generator)]

    other = next(each for each in trial.reference.seeds if each != seed)
    return ends(own, seed) == ends(own, other) and ends(eager, seed) != ends(eager, other)


def _received(known: _Known, a: _Known, b: _Known, draw: int) -> ReceivedStream:
    """Streams are numbered by their turn at the generator or, where that is unknown, as in the first run."""
    label = known.side.label
    if a.schedule is not None and b.schedule is not None and known.schedule is not None:
        if draw not in known.schedule.places:
            return ReceivedStream(label, "not made", is_absent=True)
        models = {schedule.models.get(draw) for schedule in (a.schedule, b.schedule)} - {None}
        how = f" {known.schedule.models[draw].words}" if len(models) > 1 else ""
        return ReceivedStream.numbered(label, known.schedule.places[draw], how)
    if draw not in known.streams:
        return ReceivedStream(label, "unused", is_absent=True)
    matches = (i for i in sorted(a.streams) if same_stream(a.streams[i], known.streams[draw]))
    match = draw if known is a else next(matches, None)
    return ReceivedStream(label, "other numbers") if match is None else ReceivedStream.numbered(label, match)
