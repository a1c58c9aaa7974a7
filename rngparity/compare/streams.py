"""Whether two runs had the same streams, judged by what rounding and what other streams do in eager.

No absolute tolerance is used. For each value, eager runs measure:
- the noise: how far honest rounding moves it (`Noise`);
- the effects: how far other numbers for all draws, or for one, move it.
A difference far above the noise is another stream, and one far below every effect is rounding. Where the
two overlap, as they can in 16-bit types, the verdict is `UNDECIDED`.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, partial

from torch import Tensor

from rngparity.compare.distance import (
    Distance,
    describe_difference,
    distance,
    identical,
    identical_in,
    last_place,
)
from rngparity.compare.rounding import HONEST, Jitter, Noise
from rngparity.core.draws import spread
from rngparity.running.reference import Reference
from rngparity.running.subject import Conditions, Run, Values
from rngparity.running.variants import Grad
from rngparity.tracing.kernels import KernelDraw

BEYOND_DOUBT = 64
"""Past this many times the noise only a tie that flipped could still be rounding."""
NEGLIGIBLE = 1e-3
"""A difference within the noise, and below this share of all draws' effect, needs no further look."""
WEAKER = 1 / 3
"""Below this share of the weakest draw's effect, no draw can have had other numbers."""
TIE_ULPS = 64
"""Jitter this large reliably changes a rejection sampler's path, as real rounding only sometimes does."""
NOISE_RUNS = 3
MAX_DRAWS_WEIGHED = 24


class Verdict(IntEnum):
    SAME = 0
    UNDECIDED = 1
    DIFFERENT = 2


@dataclass(frozen=True)
class StreamComparison:
    """The worst verdict among some values of two runs.

    Attributes:
        names: The values with this verdict, and a line about each in `details`.
        exact: Not even rounding differs.
    """

    verdict: Verdict = Verdict.SAME
    names: tuple[str, ...] = ()
    details: tuple[str, ...] = ()
    exact: bool = True


def redraw(salt: int, event: KernelDraw, _: object = None) -> Tensor | None:
    """Other honest numbers for a draw. Its generator is left where it was."""
    generator, call = event.call.generator, event.call.detached()
    state = generator.get_state()
    generator.manual_seed(2**31 + salt)
    try:
        return call.stream(call.run())
    finally:
        generator.set_state(state)


class StreamComparator:
    """Compares runs in one grad mode on one call's inputs. Nothing is measured until two runs differ."""

    def __init__(self, reference: Reference, grad: Grad, call: int = 0, *, gradients: bool = False) -> None:
        self._reference = reference
        self._conditions = Conditions(grad, call, nullcontext if gradients else None)
        self._recording = reference.recording(grad, call)
        self._noises: dict[int, Noise] = {}
        reference.when_closed(self._forget)

    def _forget(self) -> None:
        self._noises.clear()

    def compare(
        self, a: Values, b: Values, seed: int, names: Iterable[str], *, quick: bool = False
    ) -> StreamComparison:
        """Compare the values `names`. `quick` is for searches, and looks for no ties."""
        differing = [name for name in names if not identical_in(a, b, name)]
        verdicts = {name: self._judge(name, a.get(name), b.get(name), seed, quick) for name in differing}
        verdict = max(verdicts.values(), default=Verdict.SAME)
        if verdict is Verdict.SAME or quick:
            return StreamComparison(verdict, exact=not differing)
        worst = tuple(name for name in differing if verdicts[name] is verdict)
        noise = {name: HONEST * self._level(name).largest for name in worst[:3]}
        details = [describe_difference(name, a.get(name), b.get(name), noise[name]) for name in noise]
        if len(worst) > 3:
            details.append(f"and {len(worst) - 3} more")
        return StreamComparison(verdict, worst, tuple(details), exact=False)

    def responds(self, name: str) -> bool:
        """Whether other numbers for the draws were seen to change this value."""
        return bool(self._effect_of_all.get(name))

    @property
    def responds_anywhere(self) -> bool:
        return any(self._effect_of_all.values())

    @property
    def shows_every_draw(self) -> bool:
        """Whether other numbers for any one draw change some value."""
        return all(any(effects.values()) for effects in self._effects_of_each)

    def is_below_every_effect(self, name: str, error: Distance) -> bool:
        """Whether other numbers for any one draw would change the value far more than `error`."""
        return error.rms < WEAKER * self._weakest_effect(name)

    def rounding_moves_generators(self, seed: int) -> bool:
        """Rejection samplers take more or fewer numbers when their parameters round otherwise."""
        plain = self._reference.run(self._conditions.grad, seed, self._conditions.call)
        return any(self._jittered(seed, Jitter(salt, TIE_ULPS)).after != plain.after for salt in range(3))

    def _judge(self, name: str, a: Tensor | None, b: Tensor | None, seed: int, quick: bool) -> Verdict:
        if a is None or b is None:
            return Verdict.DIFFERENT
        error = distance(a, b)
        noise = self._level(name) | last_place(a) | last_place(b)
        if (
            error.within(HONEST, noise)
            and error.rms <= NEGLIGIBLE * self._effect_of_all.get(name, Distance()).rms
        ):
            return Verdict.SAME
        if error.within(BEYOND_DOUBT, noise):
            if not self.responds(name) or self.is_below_every_effect(name, error):
                return Verdict.SAME
            if error.within(HONEST, noise):
                return Verdict.UNDECIDED
        if not quick and self._noise(seed).could_be_a_tie(name, error):
            harmless = not self.responds(name) or self.is_below_every_effect(name, error)
            return Verdict.SAME if harmless else Verdict.UNDECIDED
        return Verdict.DIFFERENT

    def _level(self, name: str) -> Distance:
        return self._noise(self._reference.seed).level(name, NOISE_RUNS)

    def _noise(self, seed: int) -> Noise:
        if seed not in self._noises:
            plain = self._measured(self._reference.run_under(seed, self._conditions))
            self._noises[seed] = Noise(plain, lambda jitter: self._measured(self._jittered(seed, jitter)))
        return self._noises[seed]

    @cached_property
    def _effect_of_all(self) -> dict[str, Distance]:
        reference = self._reference
        others = (reference.run_under(seed, self._conditions) for seed in reference.seeds[1:16])
        effects = self._spread(reference.seed, others)
        if not self._recording.reseeded:
            return effects
        redrawn = self._spread(reference.seed, [self._redrawn(self._recording.kernels, 0)])
        return {name: effects[name] | redrawn[name] for name in effects}

    @cached_property
    def _effects_of_each(self) -> list[dict[str, Distance]]:
        draws = spread(sorted(self._recording.live()), MAX_DRAWS_WEIGHED)
        return [self._spread(self._reference.seed, (self._redrawn([d], s) for s in (1, 2))) for d in draws]

    def _weakest_effect(self, name: str) -> float:
        effects = [each[name].rms for each in self._effects_of_each if each.get(name)]
        return min(effects, default=self._effect_of_all.get(name, Distance()).rms)

    def _jittered(self, seed: int, jitter: Jitter) -> Run:
        conditions = replace(self._conditions, backward=self._conditions.backward and (lambda: jitter))
        return self._reference.run_under(seed, conditions, lambda: jitter)

    def _redrawn(self, draws: Iterable[int], salt: int) -> Run:
        sources = {index: partial(redraw, 2**16 * salt + index) for index in draws}
        return self._reference.replay(self._reference.seed, self._conditions, self._recording, sources)[0]

    def _spread(self, seed: int, runs: Iterable[Run]) -> dict[str, Distance]:
        """How far the runs lie from the plain one at most."""
        plain = self._measured(self._reference.run_under(seed, self._conditions))
        finite, changed = dict.fromkeys(plain, Distance()), set()
        for measured in map(self._measured, runs):
            for name, value in plain.items():
                other = measured.get(name)
                finite[name] |= distance(value, other, finite_only=True)
                if not finite[name] and not identical(value, other):
                    changed.add(name)
        # No rounding comes near a change that shows only in the shape, or in where the infinities are.
        return finite | {name: Distance(math.inf, math.inf) for name in changed if not finite[name]}

    def _measured(self, run: Run) -> Mapping[str, Tensor]:
        return run.gradients if self._conditions.backward else run.values


def stream_comparator(
    reference: Reference, grad: Grad, call: int = 0, *, gradients: bool = False
) -> StreamComparator:
    """The comparator for such runs. All executors share it, and so its measurements."""
    key = (StreamComparator, grad, call, gradients)
    return reference.memo(key, lambda: StreamComparator(reference, grad, call, gradients=gradients))
