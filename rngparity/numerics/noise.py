"""What honest rounding can do to each value of one run: the notion of rounding that all properties share."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import or_

from torch import Tensor

from rngparity.numerics.distance import Distance, distance, last_place, size
from rngparity.numerics.jitter import Jitter

HONEST = 8
"""Rounding stays within this many times the noise, unless it flips a tie."""
HONEST_IN_16_BITS = 2
"""The same for a value that 16-bit ops dominate. Fusing such ops rounds less often, never more."""
TIE_RUNS = 12
"""A tie falls either way in each run, so that all of them overlook it once in 4,096 times."""

Measured = Mapping[str, Tensor]


class Noise:
    """Runs are made as they are needed, and only their distances are kept.

    `run` repeats the run that gave `plain` under a jitter. Noises with different salts jitter differently.
    """

    def __init__(self, plain: Measured, run: Callable[[Jitter], Measured], salt: int = 0) -> None:
        self._plain, self._run, self._salt = plain, run, salt
        self._distances: dict[tuple[int, float], dict[str, Distance]] = {}
        self._floors: dict[str, Distance] = {}
        self._met_16_bits = False

    def level(self, name: str, runs: int = 1) -> Distance:
        """How far jitter of one ulp moves the value, and no less than one ulp of the value itself."""
        if name not in self._floors:
            self._floors[name] = last_place(self._plain[name]) if name in self._plain else Distance()
        return reduce(or_, (self._distance(name, run, 1) for run in range(runs)), self._floors[name])

    def honest(self, name: str) -> float:
        level = self.level(name)
        is_coarse = self._met_16_bits and level.rms > 1e-4 * size(self._plain[name]).rms
        return HONEST_IN_16_BITS if is_coarse else HONEST

    def could_be_a_tie(self, name: str, error: Distance) -> bool:
        """Whether the coarsest rounding that is still honest, with the ties that it flips, does as much."""
        reach = Distance()
        for run in range(TIE_RUNS):
            reach |= self._distance(name, run, HONEST)
            if error.within(2, reach):
                return True
        return False

    def others(self, runs: int, ulps: float) -> Iterator[Measured]:
        """Further honest results, for a caller who needs more than their distances."""
        return (self._jittered(TIE_RUNS + run, ulps) for run in range(runs))

    def _distance(self, name: str, run: int, ulps: float) -> Distance:
        if (run, ulps) not in self._distances:
            moved = self._jittered(run, ulps)
            self._distances[run, ulps] = {
                key: distance(value, moved.get(key), finite_only=True) for key, value in self._plain.items()
            }
        return self._distances[run, ulps].get(name, Distance())

    def _jittered(self, run: int, ulps: float) -> Measured:
        jitter = Jitter(self._salt * 1000 + run, ulps)
        try:
            return self._run(jitter)
        except Exception:  # a probability of 1 has become more than 1, say: this run tells nothing
            return {}
        finally:
            self._met_16_bits |= jitter.met_16_bits
