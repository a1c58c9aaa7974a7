"""What the program's backward pass does in eager, which decides what a gradient can be held against."""

import random
import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from rngparity.compare.finite_differences import SlopeTest
from rngparity.compare.streams import Verdict, stream_comparator
from rngparity.core.blame import Raised, under_test
from rngparity.core.draws import Draw
from rngparity.core.evidence import Evidence
from rngparity.core.shelf import Shelf
from rngparity.core.trees import tensors_of
from rngparity.generators import fingerprints
from rngparity.generators.cuda import default_generators
from rngparity.judging.gradients import PLAIN, after_other_draws, after_python_draws
from rngparity.running.reference import Context, Reference
from rngparity.running.subject import Conditions, Invoke, Run, Start
from rngparity.running.variants import Grad
from rngparity.tracing.recording import Recording
from rngparity.tracing.replay import Replay, StreamSource
from rngparity.tracing.reruns import Imitation, RerunWatcher, SeenDraw


@contextmanager
def reseeded(seed: int) -> Iterator[None]:
    """A block that starts from the same states, wherever forward has left the generators."""
    seed = (2**31 + seed) % 2**32  # far from the seeds of forward, whose numbers it must not repeat
    for generator in (torch.default_generator, *default_generators()):
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    yield


@dataclass(frozen=True)
class NoGradient:
    """Why eager has no gradient to compare with.

    Attributes:
        is_certain: An executor must have none either.
        is_ours: The program does have one. It is our way of running it that fails.
    """

    reason: str
    is_certain: bool = False
    is_ours: bool = False


def no_gradient(reference: Reference) -> NoGradient | None:
    return reference.memo(no_gradient, lambda: _look_for_gradient(reference))


def _look_for_gradient(reference: Reference) -> NoGradient | None:
    try:
        gradients = reference.run_under(reference.seed, PLAIN).gradients
    except Raised as error:
        if _runs_backward_unaided(reference):
            return NoGradient(f"the backward pass fails as rngparity runs it: {error}", is_ours=True)
        return NoGradient(f"eager cannot run the backward pass: {error}")
    return None if gradients else NoGradient("no output requires grad", is_certain=True)


def has_sparse_gradients(reference: Reference) -> bool:
    leaves: list[torch.Tensor] = []

    def around(invoke: Invoke, differentiable: dict[str, torch.Tensor]) -> Invoke:
        leaves.extend(differentiable.values())
        return invoke

    reference.run_under(reference.seed, replace(PLAIN, around=around))
    return any(leaf.grad is not None and leaf.grad.layout != torch.strided for leaf in leaves)


def _runs_backward_unaided(reference: Reference) -> bool:
    """Whether a user gets a gradient, with neither our cotangents nor eager forced on the program's parts."""

    def step(*args: Any, **kwargs: Any) -> None:
        outputs = [out for out in tensors_of(reference.subject.fn(*args, **kwargs)) if out.requires_grad]
        torch.autograd.backward([(out.values() if out.is_nested else out).sum().real for out in outputs])

    def invoke(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Evidence]:
        under_test(step, *args, **kwargs)
        return {}, Evidence()

    with suppress(Raised), reference.subject.starting(reference.seed):
        reference.subject.observe(invoke, Conditions(Grad.ON))
        return True
    return False


@dataclass(frozen=True)
class EagerBackward:
    """The numbers that eager's backward pass draws anew.

    Attributes:
        redrawn: The draws of forward that it reruns with other numbers, which is the program's fault.
        adds_noise: It has draws of its own, which is no fault.
        imitation: How to mend reruns that have other lines or ops than the draws that they repeat.
        doubt: Why it cannot be told whether the program is at fault.
    """

    redrawn: tuple[Draw, ...] = ()
    adds_noise: bool = False
    imitation: Imitation | None = None
    doubt: str | None = None

    @property
    def draws(self) -> bool:
        return bool(self.redrawn) or self.adds_noise

    def mender(self) -> RerunWatcher:
        return RerunWatcher(mends=True, imitation=self.imitation)


def eager_backward(reference: Reference) -> EagerBackward:
    return reference.memo(eager_backward, lambda: _study(reference))


def replayed(
    reference: Reference,
    start: Start,
    conditions: Conditions,
    replay: Replay | None = None,
    watcher: RerunWatcher | None = None,
) -> Run:
    """An eager call under a replay and a watcher. Unlike `Reference.replay`, it keeps backward's context."""

    @contextmanager
    def within(first: Context, replaying: Context) -> Iterator[None]:
        # In this order the replay sees a mended rerun as a faithful one, and gives it forward's stream.
        with first(), replaying(), watcher.watching() if watcher else nullcontext():
            yield

    forward, backward = (replay.forward, replay.backward) if replay else (nullcontext, nullcontext)
    if conditions.backward is not None:
        conditions = replace(conditions, backward=partial(within, conditions.backward, backward))
    return reference.run_under(start, conditions, partial(within, nullcontext, forward))


def replay_of(
    reference: Reference, seed: int, sources: Mapping[int, StreamSource], fill: float = 1.0
) -> Replay | None:
    return Replay(reference.recording(Grad.ON, 0, seed), sources, fill) if sources else None


def _study(reference: Reference) -> EagerBackward:
    is_step = no_gradient(reference) is not None  # any backward pass is the program's own
    conditions = Conditions(Grad.ON) if is_step else PLAIN
    for call in range(1, len(reference.subject.inputs)):
        if elsewhere := _watch(reference, replace(conditions, call=call))[1]:
            doubt = f"with the inputs of call {call}, backward draws new numbers for {elsewhere[0].place}"
            return replace(_study_call_zero(reference, conditions, is_step), doubt=f"{doubt}, in eager too")
    return _study_call_zero(reference, conditions, is_step)


def _watch(reference: Reference, conditions: Conditions) -> tuple[RerunWatcher, tuple[Draw, ...]]:
    """A watcher that has seen a backward pass draw, if any does, and the reruns that change the gradient."""
    is_steered = reference.recording(Grad.ON, conditions.call).steered  # another seed, another path
    watchers = {seed: RerunWatcher() for seed in (reference.seeds if is_steered else [reference.seed])}
    for seed, watcher in watchers.items():
        with suppress(Raised):
            replayed(reference, seed, conditions, watcher=watcher)
    watcher = max(
        watchers.values(), key=lambda w: (bool(w.repeated), bool(w.repeated_in_python), bool(w.noise))
    )
    return watcher, _reruns_that_matter(reference, conditions)[1] if watcher.repeated else ()


def _study_call_zero(reference: Reference, conditions: Conditions, is_step: bool) -> EagerBackward:
    watcher, redrawn = _watch(reference, conditions)
    if in_python := _as_recorded(reference.recording(Grad.ON), watcher, watcher.repeated_in_python):
        if not is_step and _responds(reference, after_python_draws):
            redrawn += in_python
        elif not redrawn and (is_step or any(draw.generator == "private" for draw in in_python)):
            return EagerBackward(
                doubt=f"backward draws other numbers at {in_python[0].place} than forward did"
            )
    if is_step and not redrawn and watcher.lookalikes:  # a step has no derivative to hold them against
        return _undecided(watcher.lookalikes[0][0])
    if redrawn or is_step:
        return EagerBackward(redrawn, bool(watcher.noise))
    if watcher.lookalikes and (remaking := _study_lookalikes(reference, watcher)):
        return remaking
    if watcher.noise:
        return EagerBackward(adds_noise=True)
    if _responds(reference, after_other_draws) or (not watcher.repeated and _moves_own_generator(reference)):
        if all(draw.was_seen for draw in reference.recording(Grad.ON).draws):
            return EagerBackward(adds_noise=True)
        doubt = "both passes draw out of sight, so backward may add noise, or rerun a draw with other numbers"
        return EagerBackward(adds_noise=True, doubt=doubt)
    return EagerBackward()


def _moves_own_generator(reference: Reference) -> bool:
    """Whether backward takes from a generator of the program's, such as NumPy's, whose draws go unseen."""
    generators, states = reference.subject.captured.generators, []

    @contextmanager
    def noting() -> Iterator[None]:
        states.append(fingerprints(generators))
        yield
        states.append(fingerprints(generators))

    if generators:
        reference.run_under(reference.seed, Conditions(Grad.ON, backward=noting))
    return bool(states) and states[0] != states[1]


def _differ(reference: Reference, a: Run, b: Run, seed: int, call: int = 0) -> bool:
    comparator = stream_comparator(reference, Grad.ON, call, gradients=bool(a.gradients))
    first, second = a.gradients or a.values, b.gradients or b.values
    return comparator.compare(first, second, seed, first, quick=True).verdict is not Verdict.SAME


def _responds(reference: Reference, disturbance: Context) -> bool:
    """Whether the gradient depends on what the disturbance moves."""
    disturbed = Conditions(Grad.ON, backward=disturbance)
    return any(
        _differ(reference, reference.run_under(seed, PLAIN), reference.run_under(seed, disturbed), seed)
        for seed in seeds_for_gradients(reference)
    )


def seeds_for_gradients(reference: Reference) -> list[int]:
    return reference.seeds[: max(1, len(reference.seeds) // 3)]


def _reruns_that_matter(
    reference: Reference, conditions: Conditions, imitation: Imitation | None = None
) -> tuple[RerunWatcher, tuple[Draw, ...]]:
    """The draws whose reruns change the gradient when they get forward's numbers, and who saw that."""
    for seed in reference.seeds:
        mender = RerunWatcher(mends=True, imitation=imitation)
        mended = replayed(reference, seed, conditions, watcher=mender)
        if _differ(reference, reference.run_under(seed, conditions), mended, seed, conditions.call):
            return mender, _as_recorded(
                reference.recording(Grad.ON, conditions.call, seed), mender, mender.repeated
            )
    return mender, ()


def _study_lookalikes(reference: Reference, watcher: RerunWatcher) -> EagerBackward | None:
    """Whether draws of backward that look like noise in fact remake draws of forward. None if not.

    They do if the gradient is forward's derivative with forward's numbers, and neither as it is nor with
    the noise switched off.
    """
    limit, misses = (
        slope_limit(reference),
        SlopeTest(reference.subject, reference.run_under).misses(reference),
    )
    if min(miss_when_mended(reference, each) for each in (Imitation.HIGHEST, Imitation.LOWEST)) <= limit:
        return None
    for imitation in (Imitation.ALIKE, Imitation.OPPOSITE):
        floor = miss_when_mended(reference, imitation)
        if floor <= limit and 8 * floor < statistics.median(misses):
            mender, redrawn = _reruns_that_matter(reference, PLAIN, imitation)
            if redrawn:
                return EagerBackward(redrawn, bool(mender.noise), imitation)
    for noise, drawn in watcher.lookalikes:
        is_unmendable = noise.size > 1 and (noise.stream is None or drawn.stream is None)
        if is_unmendable or _is_linear(reference):
            return _undecided(noise)
    return None


def _undecided(noise: SeenDraw) -> EagerBackward:
    place = f"{Path(noise.line.file).name}:{noise.line.number}"
    doubt = f"backward draws at {place}, and may add noise, or remake a draw of forward with other numbers"
    return EagerBackward(adds_noise=True, doubt=doubt)


def _is_linear(reference: Reference) -> bool:
    """Whether the gradient is linear in the cotangent, as a derivative is, and rounding is not."""

    def tripling(invoke: Invoke, _: object) -> Invoke:
        def tripled(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Evidence]:
            outputs, evidence = invoke(args, kwargs)
            return tree_map_only(torch.Tensor, lambda t: 3 * t if t.requires_grad else t, outputs), evidence

        return tripled

    def measure() -> bool:
        plain, scaled = (
            reference.run_under(reference.seed, c) for c in (PLAIN, replace(PLAIN, around=tripling))
        )
        thirds = Shelf.of((name, gradient / 3) for name, gradient in scaled.gradients.items())
        return not _differ(reference, plain, replace(scaled, gradients=thirds), reference.seed)

    return reference.memo(_is_linear, measure)


def miss_when_mended(reference: Reference, imitation: Imitation | None) -> float:
    """How far from finite differences eager's gradient lies, once the reruns get forward's numbers."""

    def mended(seed: int, conditions: Conditions) -> Run:
        return replayed(reference, seed, conditions, watcher=RerunWatcher(mends=True, imitation=imitation))

    return max(SlopeTest(reference.subject, mended).misses(reference))


def slope_limit(reference: Reference) -> float:
    """A share of the miss that new numbers for all draws would cause, below that of any one draw."""
    return 1 / (4 * max(1, len(reference.recording(Grad.ON).live())))


def _as_recorded(recording: Recording, watcher: RerunWatcher, repeated: list[SeenDraw]) -> tuple[Draw, ...]:
    """The recorded draws that were repeated. Each is known by its line, and by its turn on that line."""
    draws = recording.draws
    found = set()
    for seen in repeated:
        turn = [each for each in watcher.forward if each.line == seen.line].index(seen)
        on_line = [draw for draw in draws if (draw.file, draw.line) == seen.line]
        found.update(on_line[turn : turn + 1] or on_line or draws)
    return tuple(sorted(found, key=lambda draw: draw.index))
