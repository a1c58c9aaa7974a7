"""The one false-alarm rate of a check, and bounds on what chance can do.

Evidence is minus the logarithm of an upper bound on the chance of seeing so much in honest numbers.
"""

import math
from typing import Any

import numpy as np

FALSE_ALARM_RATE = 1e-6
"""The chance that the statistical tests of one executor, all together, report honest numbers."""
SIGMAS_OF_POWER = 3.3
"""A fault at a stated detection limit is missed less than once in a thousand times."""
_FAMILIES = 64
"""Of tests. Each gets an equal share of that rate, and counts once for each grad mode in which it runs."""


def needed_evidence(tests: float = 1, rate: float = FALSE_ALARM_RATE) -> float:
    """What one of so many tests of one family must show."""
    return math.log(_FAMILIES * max(1, tests) / rate)


def binomial_evidence(hits: Any, trials: Any, chance: Any, slack: float = 0.0) -> Any:
    """Chernoff's bound on so many hits, or so few. `chance` is the trials' mean, give or take `slack`."""
    trials = np.maximum(trials, 1e-9)
    share = np.clip(hits / trials, 0, 1)
    chance = np.clip(np.clip(share, chance - slack, chance + slack), 1e-15, 1 - 1e-15)
    return trials * (_x_log_ratio(share, chance) + _x_log_ratio(1 - share, 1 - chance))


def poisson_evidence(hits: Any, expected: Any) -> Any:
    """Chernoff's bound on so many rare events. Fewer than expected are no evidence."""
    hits = np.maximum(hits, expected)
    return _x_log_ratio(hits, np.maximum(expected, 1e-300)) - hits + expected


def martingale_evidence(total: Any, variance: Any) -> Any:
    """Freedman's bound on a sum of fair terms, none of which is larger than 1."""
    return total**2 / (2 * (np.maximum(variance, 1) + np.abs(total) / 3))


def _x_log_ratio(x: Any, y: Any) -> Any:
    return x * np.log(np.maximum(x, 1e-300) / y)
