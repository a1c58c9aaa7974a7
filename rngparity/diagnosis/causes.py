"""Why two runs got different numbers. `check` and the fuzzer both have their causes named here."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from rngparity.backends.stream_models import StreamModel
from rngparity.compare.streams import Verdict, stream_comparator
from rngparity.core.errors import ProgramError
from rngparity.core.verdicts import Cause
from rngparity.diagnosis.probes import draw_kind, probing
from rngparity.diagnosis.schedules import Schedule, are_twins, in_eager_order, same_stream, schedulable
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
from rngparity.tracing.recording import RecordedKernel, Recording

UNKNOWN = Explanation(Cause.UNKNOWN)


@dataclass(frozen=True)
class LabelledVariant:
    """One of two runs that are compared: a variant under the executor or, if `eager`, in plain PyTorch."""

    label: str
    variant: Variant
    eager: bool = False

    def run(self, trial: Trial, seed: int, call: int = 0) -> Run:
        if self.eager:
            return trial.reference.run(self.variant.grad, seed, call)
        return trial.run(self.variant, seed, call)


@dataclass(frozen=True)
class _Known:
    """A run's confirmed streams at one seed."""

    run: LabelledVariant
    streams: Mapping[int, Tensor]
    schedule: Schedule | None


def _known(trial: Trial, run: LabelledVariant, seed: int, call: int) -> _Known | None:
    reference, grad = trial.reference, run.variant.grad
    if run.eager:
        recording = reference.recording(grad, call, seed)
        streams = reference.replay(seed, Conditions(grad, call), recording, {})[1].streams
        return _Known(run, streams, in_eager_order(schedulable(recording)))
    hypothesis = recover_streams(trial, run.variant, call)
    if hypothesis is None or (confirmed := hypothesis.streams(seed)) is None:
        return None
    return _Known(run, confirmed, schedule_of(hypothesis, seed))


def explain(
    trial: Trial, first: LabelledVariant, second: LabelledVariant, seed: int, call: int = 0
) -> list[Explanation]:
    """Why the outputs of two runs differ at this seed.

    That is the cause of the first change, with every draw that changed. A trial that wants `every_cause`
    gets them all, each with only the draws that show it.
    """
    recording = trial.reference.recording(second.variant.grad, call, seed)
    try:
        a, b = _known(trial, first, seed, call), _known(trial, second, seed, call)
        if a is None or b is None:
            return [_without_streams(trial, first, second, seed, call)]
        changed = [
            i for i in sorted(a.streams) if i in b.streams and not same_stream(a.streams[i], b.streams[i])
        ]
        if not changed:
            return [UNKNOWN]
        causes = _causes(trial, a, b, changed, seed, call)
        if trial.every_cause:
            named = [(cause, sorted(draws)) for cause, draws in causes]
        else:
            cause, draws = next(causes)
            named = [(cause, sorted({*changed, *(() if cause is Cause.REORDERED else draws)}))]
    except Crash:
        return [UNKNOWN]
    return [
        Explanation(
            cause,
            tuple(recording.draws[i] for i in listed),
            tuple((_received(a, a, b, i), _received(b, a, b, i)) for i in listed),
        )
        for cause, listed in named
    ]


def _causes(
    trial: Trial, a: _Known, b: _Known, changed: Sequence[int], seed: int, call: int
) -> Iterator[tuple[Cause, Sequence[int]]]:
    """Each cause with the draws that show it: merges first, and then draw by draw."""
    recording = trial.reference.recording(b.run.variant.grad, call, seed)
    merges = [*sorted(_twins(b) - _twins(a)), *sorted(_twins(a) - _twins(b))]
    # Twins that one run has no use for are merely dropped there.
    merges = [pair for pair in merges if all(i in a.streams and i in b.streams for i in pair)]
    yield from ((Cause.MERGED, pair) for pair in merges)
    merged, named = {draw for pair in merges for draw in pair}, {Cause.MERGED for _ in merges}
    for draw in (draw for draw in changed if draw not in merged):
        if a.schedule is not None and b.schedule is not None:
            one, other = a.schedule.models[draw], b.schedule.models[draw]
            if one.is_graph_safe != other.is_graph_safe:
                named.add(Cause.UNSEEDED)
                yield Cause.UNSEEDED, (draw,)
            elif _models_differ(trial, recording.kernels[draw], one, other, seed):
                cause = Cause.LAYOUT if one.algorithm == other.algorithm else Cause.ALGORITHM
                named.add(cause)
                yield cause, (draw,)
            moved = _change_of_order(a.schedule, b.schedule, draw, merged)
            if moved is not None and moved[0] not in named:
                named.add(moved[0])
                yield moved
        if not named:  # once a cause is named, a later change may merely follow from it
            found = _by_experiment(trial, a, b, draw, seed, call)
            named.add(found[0])
            yield found


def _models_differ(
    trial: Trial, recorded: RecordedKernel, first: StreamModel, second: StreamModel, seed: int
) -> bool:
    """Whether the draw would differ in any order. Two models can agree, as on coins from two dtypes."""
    if first == second:
        return False
    streams = []
    for model in first, second:
        with trial.reference.subject.starting(seed):
            streams.append(model.sample(recorded))
    return streams[0] is None or streams[1] is None or not same_stream(streams[0], streams[1])


def _change_of_order(a: Schedule, b: Schedule, draw: int, merged: set[int]) -> tuple[Cause, list[int]] | None:
    """The draws that come before this one in only one of two schedules were reordered, or else dropped."""
    before_a, before_b = ({i for i, place in s.places.items() if place < s.places[draw]} for s in (a, b))
    moved = sorted((before_a ^ before_b) - merged)
    if swapped := [i for i in moved if i in a.places and i in b.places]:
        return Cause.REORDERED, [draw, swapped[0]]
    return (Cause.DROPPED, [*moved, draw]) if moved else None


def _by_experiment(
    trial: Trial, a: _Known, b: _Known, draw: int, seed: int, call: int
) -> tuple[Cause, list[int]]:
    """The cause of a change that neither the draw's model nor its place explains."""
    recording = trial.reference.recording(b.run.variant.grad, call, seed)
    if a.schedule is not None and b.schedule is not None:
        earlier_a, earlier_b = (each.slots[: each.places[draw]] for each in (a.schedule, b.schedule))
        if earlier_a != earlier_b:
            return Cause.REORDERED, [draw]
    unused = [i for i in schedulable(recording) if i < draw and not (i in a.streams and i in b.streams)]
    if unused and _agree_when_all_are_used(trial, a, b, draw, seed, call):
        return Cause.DROPPED, [*unused, draw]
    for one, other in ((b, a), (a, b)):
        later = (i for i in one.streams if i > draw and i in other.streams and one.streams[i].numel() > 16)
        if swapped := [i for i in later if same_stream(one.streams[i], other.streams[draw])]:
            return Cause.REORDERED, [draw, swapped[0]]
    return Cause.ALGORITHM if _differs_alone(trial, recording, a.run, b.run, draw) else Cause.UNKNOWN, [draw]


def _twins(known: _Known) -> set[tuple[int, int]]:
    if known.schedule is not None:
        return {(original, copy) for copy, original in known.schedule.merged}
    pairs = itertools.combinations(known.streams.items(), 2)
    return {(i, j) for (i, a), (j, b) in pairs if are_twins(a, b)}


def _agree_when_all_are_used(trial: Trial, a: _Known, b: _Known, draw: int, seed: int, call: int) -> bool:
    """Whether the change goes away when the unused draws are returned, and so cannot be dropped."""
    recording = trial.reference.recording(b.run.variant.grad, call, seed)
    streams = []
    for known in (a, b):
        variant = known.run.variant
        has_unused = not recording.live_returning(variant.outputs).issuperset(schedulable(recording))
        if has_unused and not known.run.eager:
            kept = exposing(variant, unused_too=True)
            streams.append((StreamHypothesis(trial, kept, call, exposed=kept).streams(seed) or {}).get(draw))
        else:
            streams.append(known.streams[draw])
    return streams[0] is not None and streams[1] is not None and same_stream(streams[0], streams[1])


def _differs_alone(
    trial: Trial, recording: Recording, first: LabelledVariant, second: LabelledVariant, draw: int
) -> bool:
    """Whether the draw differs in a program of its own, where only the way of drawing can."""
    kind = draw_kind(recording.kernels[draw])
    runs = [replace(each, label="", variant=Variant(each.variant.grad)) for each in (first, second)]
    if kind is None or runs[0] == runs[1] or not trial.executor.front_end.takes_any_function:
        return False

    def experiment() -> bool:
        try:
            with probing(trial, [kind], recording.kernels[draw].kernel.device) as probe:
                reference = probe.reference
                seed, comparator = reference.seed, stream_comparator(reference, reference.base)
                a, b = (each.run(probe, seed).values for each in runs)
                return comparator.compare(a, b, seed, a).verdict is Verdict.DIFFERENT
        except ProgramError:
            return False

    return trial.memo((_differs_alone, kind, *runs), experiment)


def _without_streams(
    trial: Trial, first: LabelledVariant, second: LabelledVariant, seed: int, call: int
) -> Explanation:
    """The cause where no replay gives the outputs: another generator's draws, or the arithmetic."""
    recording = trial.reference.recording(second.variant.grad, call, seed)
    if len(schedulable(recording)) < len(recording.draws):
        return explain_generators(trial, first, second, seed, call)
    exposed = exposed_streams(trial, second.variant, call)
    eagers = _known(trial, first, seed, call) if first.eager else None
    if exposed and eagers and exposed.is_faithful(seed):
        streams = exposed.replayed(seed)[1]
        if all(same_stream(streams[i], eagers.streams[i]) for i in streams if i in eagers.streams):
            return Explanation(Cause.MISCOMPILED)
    return UNKNOWN


def unseeded_draws(trial: Trial, variant: Variant, call: int) -> Explanation:
    """The draws of a variant that take from AOTAutograd's own generators."""
    recording, hypothesis = (
        trial.reference.recording(variant.grad, call),
        recover_streams(trial, variant, call),
    )
    if hypothesis is not None and hypothesis.schedule is not None:
        indices = sorted(index for index, model in hypothesis.schedule.models.items() if model.is_graph_safe)
        fate = "takes from a graph-safe generator, which only the first call seeds"
    else:
        indices = [index for index, recorded in recording.kernels.items() if recorded.is_checkpointed]
        fate = "checkpointed: it may take from a graph-safe generator, which only the first call seeds"
    return Explanation(Cause.UNSEEDED, tuple(recording.draws[i] for i in indices), ((fate,),) * len(indices))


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
        fates = (("took the same numbers as in eager",),)
        return Explanation(Cause.MISCOMPILED, tuple(recording.draws), fates)

    every, live = schedulable(recording), recording.live_returning(second.variant.outputs)
    last_live = max(live, default=-1)
    for kept in ([i for i in every if i <= last_live], [i for i in every if i in live]):
        if kept != every and not recording.reseeded:
            with trial.reference.subject.starting(observed.start):
                in_eager_order(kept).draw(recording)
                ends = fingerprints()
            if all(observed.after[name] == ends[name] for name in ends.keys() - {"python", "numpy"}):
                dropped = tuple(recording.draws[i] for i in every if i not in kept)
                return Explanation(Cause.DROPPED, dropped, (("unused, and not made",),) * len(dropped))
    return Explanation(Cause.UNKNOWN, tuple(draw for draw in recording.draws if not draw.is_torchs))


def _ends_whatever_the_seed(
    trial: Trial, eager: LabelledVariant, own: LabelledVariant, generator: str, seed: int, call: int
) -> bool:
    def ends(labelled: LabelledVariant, seed: int) -> list[bytes]:
        after = labelled.run(trial, seed, call).after
        return [end for name, end in after.items() if name.startswith(generator)]

    other = next(each for each in trial.reference.seeds if each != seed)
    return ends(own, seed) == ends(own, other) and ends(eager, seed) != ends(eager, other)


def _received(known: _Known, a: _Known, b: _Known, draw: int) -> ReceivedStream:
    """A draw's stream, numbered by its turn at the generator or, if that is unknown, as in the first run."""
    label = known.run.label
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
