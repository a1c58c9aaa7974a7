"""The screen: a cheap look at one generated program, in three calls.

It says only that all is plainly well, or which properties to suspect. Whatever it cannot explain is a
suspicion, and verdicts and causes are left to the properties of `check`.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from itertools import product

import torch
from torch import Tensor

from rngparity.backends.stream_models import Seeds, StreamModel
from rngparity.diagnosis.schedules import FITS, Schedule, nearest_schedule
from rngparity.diagnosis.stream_recovery import styles_of
from rngparity.fuzzing.clock import Clock
from rngparity.judging.gradients import after_other_draws
from rngparity.programs import Program
from rngparity.programs.evaluation import Streams, coarsest_eps, error, evaluate, laid_out
from rngparity.running.subject import Conditions, Run, cotangent
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad
from rngparity.tracing.kernels import default_generator, state_bytes, state_from

# Of a value's scale. The models of normal streams are no more exact than this, and another stream moves
# a tame value by 0.6% at least, and by 5 roundings.
_FLOOR = 1e-4
_ROUNDINGS = 2


def are_close(program: Program, expected: Iterable[Tensor], observed: Iterable[Tensor]) -> bool:
    """Whether the tensors plainly differ by no more than the program's rounding."""
    pairs = zip(expected, observed, strict=True)
    return all(a.shape == b.shape and error(a, b) <= tolerance_of(program) for a, b in pairs)


def tolerance_of(program: Program) -> float:
    return max(_FLOOR, _ROUNDINGS * coarsest_eps(program))


def has_declared_types(program: Program, run: Run) -> bool:
    declared = [program.types[value] for value in program.outputs]
    types = [(tuple(output.shape), output.dtype) for output in run.values.values()]
    return types == [(each.shape, getattr(torch, each.dtype)) for each in declared]


class StreamDecoder:
    """Holds schedules against the outputs of one call, by evaluating the program in float64."""

    def __init__(self, trial: Trial, program: Program, run: Run) -> None:
        self._trial, self._program, self._run = trial, program, run
        self._recording = trial.reference.recording(Grad.OFF)
        self._args = [arg.detach().double() for arg in program.args]
        self._samples: dict[tuple[int, StreamModel, bytes, object], tuple[Tensor, bytes, Seeds]] = {}
        with trial.reference.subject.starting(run.start):
            self._start = state_bytes(default_generator(torch.device(trial.executor.device)))

    def nearest(self) -> Schedule:
        live = frozenset(map(self._program.draws.index, self._program.live_draws))
        budget = 150 + 15 * len(self._program.draws) ** 2  # the swaps grow as the square
        styles = styles_of(self._trial, self._run)
        with self._trial.reference.subject.starting(self._run.start):
            return nearest_schedule(self._recording, live, styles, self._distance, budget)

    def streams(self, schedule: Schedule) -> Streams:
        """The streams of the live draws."""
        with self._trial.reference.subject.starting(self._run.start):
            return self._draw(schedule)

    def fits(self, schedule: Schedule) -> bool:
        with self._trial.reference.subject.starting(self._run.start):
            return self._distance(schedule) == FITS

    def gives_gradients(self, streams: Streams) -> bool:
        program, run = self._program, self._run
        args = [arg.double().detach().requires_grad_(arg.requires_grad) for arg in program.args]
        outputs = zip(run.values.items(), evaluate(program, args, streams, rounding=False), strict=True)
        loss = sum((cotangent(name, own) * wide).sum() for (name, own), wide in outputs)
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            return not any(gradient.any() for gradient in run.gradients.values())
        leaves = [arg for arg in args if arg.requires_grad]
        expected = torch.autograd.grad(loss, leaves, materialize_grads=True)
        return bool(run.gradients) and are_close(program, expected, run.gradients.values())

    def _distance(self, schedule: Schedule) -> float:
        expected = evaluate(self._program, self._args, self._draw(schedule), rounding=False)
        errors, tolerance = list(map(error, expected, self._run.values.values())), tolerance_of(self._program)
        return FITS if max(errors) <= tolerance else sum(math.log(each + tolerance) for each in errors)

    def _draw(self, schedule: Schedule) -> Streams:
        """`Schedule.draw` with a cache, since the guesses of a search share most of their samples."""
        program, state, streams = self._program, self._start, {}
        seeds = Seeds(self._run.evidence.graph_safe)
        for index, model in schedule.slots:
            key, recorded = (index, model, state, astuple(seeds)), self._recording.kernels[index]
            if key not in self._samples:
                generator, seeds = recorded.kernel.generator, replace(seeds)
                generator.set_state(state_from(state))
                numbers = model.sample(recorded, seeds)
                if numbers is None:  # the guess has more graph-safe generators than the call had
                    numbers = torch.zeros(recorded.draw.shape)
                self._samples[key] = (
                    laid_out(program, program.draws[index], numbers),
                    state_bytes(generator),
                    seeds,
                )
            streams[program.draws[index]], state, seeds = self._samples[key]
        for copy, original in schedule.merged:
            value = program.draws[copy]
            streams[value] = laid_out(program, value, streams[program.draws[original]])
        return {draw: streams[draw] for draw in program.live_draws}


@dataclass(frozen=True)
class Screened:
    """What the screen made of a program.

    Attributes:
        suspects: The names of the properties that may not hold.
        nearest: The schedule that comes nearest to giving the outputs. If `is_decoded`, it gives them.
    """

    suspects: frozenset[str]
    decoder: StreamDecoder
    nearest: Schedule | None = None
    is_decoded: bool = False


def screen(trial: Trial, program: Program, clock: Clock) -> Screened:
    """Look at the trial's baseline, which is `program`. Raises `Crash` if the executor does."""
    reference, variant = trial.reference, trial.baseline

    @contextmanager
    def backward() -> Iterator[None]:
        with after_other_draws(), clock.executor():
            yield

    trains = variant.grad is Grad.ON
    with clock.executor():
        first = trial.run(variant, reference.seed)
    calls = Conditions(variant.grad), Conditions(variant.grad, backward=backward if trains else None)
    again, following = trial.run_each(variant, reference.seed, *calls)
    decoder = StreamDecoder(trial, program, first)
    if not all(has_declared_types(program, run) for run in (first, again, following)):
        return Screened(frozenset({"values"}), decoder)

    suspects, computed = set(), {"backward", "values"} if trains else {"values"}
    if first.evidence.graph_safe or not _is_repeat(program, first, again):
        suspects.add("replay")
    if trial.held_to_eager and not _is_repeat(program, reference.run(Grad.OFF, reference.seed), first):
        suspects.add("eager")
    schedule, next_decoder = decoder.nearest(), StreamDecoder(trial, program, following)
    if not decoder.fits(schedule):
        suspects |= {"fresh", "eager", "independence", *computed}
        return Screened(frozenset(suspects), decoder, schedule)
    if not next_decoder.fits(schedule):
        # Two models can agree on one call, as coins from two dtypes often do.
        if decoder.fits(other := next_decoder.nearest()) and next_decoder.fits(other):
            schedule = other
        else:
            suspects |= {"fresh", *computed}
    if schedule.merged:
        suspects.add("independence")
    streams, next_streams = decoder.streams(schedule), next_decoder.streams(schedule)
    if trains and not next_decoder.gives_gradients(next_streams):
        suspects |= computed
    if any(a.equal(b) for a, b in product(streams.values(), next_streams.values())):
        suspects.add("fresh")
    return Screened(frozenset(suspects), decoder, schedule, is_decoded=True)


def _is_repeat(program: Program, expected: Run, run: Run) -> bool:
    return are_close(program, expected.values.values(), run.values.values()) and not run.ends_unlike(expected)
