"""The numbers that a program's draws really got in many successive calls, and what is wrong with them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rngparity.compare.chance import FALSE_ALARM_RATE
from rngparity.compare.distance import identical_in
from rngparity.compare.laws import Flaw, Numbers, by_draw, has_independent_elements, numbers_of
from rngparity.compare.marginals import Marginals
from rngparity.compare.reuse import detectable_run, reuse
from rngparity.compare.streams import redraw
from rngparity.core.draws import Draw
from rngparity.diagnosis.stream_recovery import StreamHypothesis, exposed_streams, not_judged, recover_streams
from rngparity.report.limits import DetectionLimits
from rngparity.running.subject import Conditions, Run
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant
from rngparity.tracing.catalogue import SELU_SATURATION, Given, canonical
from rngparity.tracing.decompositions import DECOMPOSITIONS
from rngparity.tracing.kernels import KernelDraw
from rngparity.tracing.replay import OnReplayedDraw

FEWEST_CALLS, MOST_CALLS = 8, 32
_NUMBERS_WANTED = 2**18
_CONTROL_RATE = 1e-3
"""Eager's own numbers are tested more keenly, so that a flaw which both have is not missed in eager alone."""

Call = tuple[int, int]
"""A seed, and how many calls came before since it was set."""


@dataclass(frozen=True)
class StreamPool:
    """What the numbers of many calls show.

    Attributes:
        is_eagers: Every call gave what eager's gave, so there was nothing to test.
        limits: What the tests could have detected in each draw.
    """

    calls: int
    is_eagers: bool = False
    flaws: Sequence[Flaw] = ()
    limits: Sequence[DetectionLimits] = ()


def live_draws(trial: Trial, grad: Grad, inputs: int = 0, seed: int | None = None) -> set[Draw]:
    """Torch's draws that have elements and can reach a value."""
    recording = trial.reference.recording(grad, inputs, seed)
    draws = (recording.draws[index] for index in recording.live())
    return {draw for draw in draws if draw.is_torchs and 0 not in draw.shape}


def pool_of(trial: Trial, grad: Grad, inputs: int = 0) -> StreamPool | None:
    """`inputs` chooses among the check's arguments. None if some call's streams could not be established."""

    def make() -> StreamPool | None:
        calls, base = _successive_calls(trial, inputs), trial.baseline.grad
        own = _runs(partial(trial.in_a_row, Variant(grad), call=inputs), calls)
        if _are_alike(own, _runs(partial(trial.reference.in_a_row, grad, call=inputs), calls)):
            return StreamPool(len(calls), is_eagers=True)
        if grad is not base and _are_alike(
            own, _runs(partial(trial.in_a_row, Variant(base), call=inputs), calls)
        ):
            return pool_of(trial, base, inputs)
        with not_judged(trial):
            return _pool(trial, Variant(grad), inputs, calls)

    return trial.memo((pool_of, grad, inputs), make)


def _successive_calls(trial: Trial, inputs: int) -> list[Call]:
    draws = trial.reference.recording(trial.baseline.grad, inputs).draws
    size = max(1, sum(torch.Size(draw.shape).numel() for draw in draws))
    count = min(max(_NUMBERS_WANTED // size, FEWEST_CALLS), MOST_CALLS)
    return [(trial.reference.seed, nth) for nth in range(count)]


def _runs(in_a_row: Callable[[int, int], list[Run]], calls: Sequence[Call]) -> list[Run]:
    """The last call is asked for first, so that those before it are made only once."""
    return [in_a_row(seed, nth + 1)[nth] for seed, nth in reversed(calls)][::-1]


def _are_alike(runs: Sequence[Run], others: Sequence[Run]) -> bool:
    return all(
        run.after == other.after and all(identical_in(run.values, other.values, name) for name in run.values)
        for run, other in zip(runs, others, strict=True)
    )


def _pool(trial: Trial, variant: Variant, inputs: int, calls: Sequence[Call]) -> StreamPool | None:
    reference = trial.reference
    choices = [calls]
    if reference.recording(
        variant.grad, inputs
    ).steered:  # a later call may take a path that was not recorded
        choices.append([(reference.nth_seed(n), 0) for n in range(len(calls))])
    for calls in choices:
        for find in (recover_streams, exposed_streams):
            hypothesis = find(trial, variant, inputs)
            if hypothesis and (numbers := _confirmed(hypothesis, calls)) is not None:
                return _judged(hypothesis, calls, numbers)
    return None


def _confirmed(hypothesis: StreamHypothesis, calls: Sequence[Call]) -> list[Numbers] | None:
    collector = _Collector(hypothesis)
    if hypothesis.exposed is not None:
        _runs(partial(hypothesis.trial.in_a_row, hypothesis.exposed, call=hypothesis.call), calls)
    for number, (seed, nth) in enumerate(calls):
        streams = hypothesis.confirmed(seed, nth, on_stream=collector.listener(number, seed))
        # Wrong arithmetic spoils a replay, but not the streams of an exposure that changed nothing.
        if streams is None and not hypothesis.is_faithful(seed, nth):
            return None
        collector.finish_call()
    return collector.numbers


def _judged(hypothesis: StreamHypothesis, calls: Sequence[Call], numbers: list[Numbers]) -> StreamPool:
    flaws = _flaws(numbers, FALSE_ALARM_RATE)
    if flaws:
        numbers = _without_the_programs_own(hypothesis, calls, numbers)
        flaws = _flaws(numbers, FALSE_ALARM_RATE)
    flawed = {draw for flaw in flaws for draw in flaw.draws}
    draws, limits = by_draw(each for each in numbers if each.draw not in flawed), []
    for draw, own in draws.items():
        counts = Marginals(own, len(draws))
        found = counts.detectable_rate, counts.detectable_stuck, detectable_run(numbers, own)
        limits.append(DetectionLimits(draw.index, len(own), *found))
    unjudged = live_draws(hypothesis.trial, hypothesis.variant.grad, hypothesis.call) - draws.keys()
    limits += [DetectionLimits(draw.index, 0, None, None, None) for draw in unjudged]
    return StreamPool(len(calls), flaws=flaws, limits=sorted(limits, key=lambda each: each.draw))


def _flaws(numbers: Sequence[Numbers], rate: float) -> list[Flaw]:
    """A biased draw also repeats itself too often, and reused numbers also stray too far from their mean."""
    draws = by_draw(numbers)
    marginal = [flaw for calls in draws.values() if (flaw := Marginals(calls, len(draws), rate).flaw())]
    biased = {flaw.draws[0] for flaw in marginal if flaw.is_systematic}
    reused = reuse([each for each in numbers if each.draw not in biased], rate)
    explained = {draw for flaw in reused for draw in flaw.draws}
    return [*reused, *(flaw for flaw in marginal if flaw.draws[0] not in explained)]


def _without_the_programs_own(
    hypothesis: StreamHypothesis, calls: Sequence[Call], numbers: list[Numbers]
) -> list[Numbers]:
    """Leave out what eager draws from a state that it has used before, and draws with a flaw in eager too."""
    reference, grad = hypothesis.trial.reference, hypothesis.variant.grad
    control = _Collector(replace(hypothesis, schedule=None, exposed=None))
    for number, run in enumerate(_runs(partial(reference.in_a_row, grad, call=hypothesis.call), calls)):
        seed = calls[number][0]
        hear = control.listener(number, seed)
        reference.replay(
            run.start, Conditions(grad, hypothesis.call), hypothesis.recording(seed), {}, on_stream=hear
        )
        control.finish_call()
    firsts = set(control.first_uses.values())
    eagers = [each for each in control.numbers if (each.call, each.draw) in firsts]
    repeats = {(each.call, each.draw) for each in control.numbers} - firsts
    odd: set[Draw] = set()
    while flaws := _flaws([each for each in eagers if each.draw not in odd], _CONTROL_RATE):
        odd.update(draw for flaw in flaws for draw in flaw.draws)
    return [each for each in numbers if (each.call, each.draw) not in repeats and each.draw not in odd]


@dataclass
class _Collector:
    """Turns the streams that a replay tells of into `Numbers`.

    Attributes:
        first_uses: For each state of a generator, the first call and draw that started from it.
    """

    hypothesis: StreamHypothesis
    numbers: list[Numbers] = field(default_factory=list)
    first_uses: dict[bytes, tuple[int, Draw]] = field(default_factory=dict)
    _attentions: list[tuple[int, Given]] = field(default_factory=list)

    def listener(self, call: int, seed: int) -> OnReplayedDraw:
        hypothesis = self.hypothesis
        live = live_draws(hypothesis.trial, hypothesis.variant.grad, hypothesis.call, seed)
        return partial(self._hear, call, live)

    def _hear(
        self, call: int, live: set[Draw], draw: Draw, event: KernelDraw, given: Given, stream: Tensor
    ) -> None:
        if draw not in live or not has_independent_elements(event.call):
            return
        self.first_uses.setdefault(event.before, (call, draw))
        honest = partial(redraw, 2**30 + len(self.numbers), event)
        self.numbers.append(numbers_of(call, draw, event.call, stream, honest))
        if self.hypothesis.exposed is None or event.call.kernel.family not in ("mask", "attention", "slopes"):
            return
        if not (given.args or given.kwargs):  # nothing is read off an exposure under vmap
            return
        if canonical(draw.op) in DECOMPOSITIONS:
            self._attentions.append((len(self.numbers) - 1, given))
        elif "dropout" in draw.op or "rrelu" in draw.op:
            self._forget_untold(-1, given(0, "input", "self"))

    def finish_call(self) -> None:
        """No function mode works inside a kernel, so attention's weights are looked at afterwards."""
        for position, given in self._attentions:
            with torch.no_grad(), suppress(_Found), _DropoutInput() as spy:
                DECOMPOSITIONS[canonical(self.numbers[position].draw.op)](*given.args, **given.kwargs)
            self._forget_untold(position, spy.operand)
        self._attentions.clear()

    def _forget_untold(self, position: int, operand: Tensor) -> None:
        """An exposed mask is read off its product with the operand, which the executor may round to zero."""
        numbers = self.numbers[position]
        eps = torch.finfo(operand.dtype).eps if operand.is_floating_point() else 0.0
        if "alpha" in numbers.draw.op:  # what it drops becomes what a saturated SELU gives
            sizes, least = (operand.detach().double() + SELU_SATURATION).abs(), 64 * eps
        else:
            sizes = operand.detach().abs().double().nan_to_num(0.0, 0.0)
            least = max(4 * eps, 1e-4) * float(sizes[sizes > 0].median().nan_to_num())
        is_tiny = sizes.reshape(numbers.heads.size, -1).amax(1) <= least
        self.numbers[position] = numbers.without(is_tiny.cpu().numpy().reshape(numbers.heads.shape))


class _Found(Exception):
    pass


class _DropoutInput(TorchFunctionMode):
    operand: Tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.dropout:
            self.operand = args[0]
            raise _Found
        return func(*args, **(kwargs or {}))
