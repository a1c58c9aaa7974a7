"""Two-sample tests that assume nothing about the distribution, and overlook rounding."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rngparity.compare.chance import binomial_evidence, needed_evidence
from rngparity.compare.laws import QUANTILES

_TESTS = 80
"""Of one family, at most: 16 kinds of draw, each whole and in four parts."""
_FEW_VALUES = 256
_SIGMAS = 8.0

Array = NDArray[np.float64]


class Sample:
    """Numbers in the order in which they were drawn; `eps` is the spacing of their dtype."""

    def __init__(self, values: Array, eps: float) -> None:
        self.values, self.eps = values[np.isfinite(values)], eps

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def ordered(self) -> Array:
        return np.sort(self.values)

    @cached_property
    def distinct(self) -> tuple[Array, NDArray[np.intp]]:
        starts = np.flatnonzero(np.diff(self.ordered, prepend=-np.inf))
        return self.ordered[starts], np.diff(starts, append=len(self))

    def share_up_to(self, points: Array) -> Array:
        return np.searchsorted(self.ordered, points, "right") / len(self)

    def slack(self, points: Array) -> Array:
        return 4 * self.eps * np.abs(points)

    @cached_property
    def strongest_echo(self) -> tuple[int, float]:
        """The lag at which the sequence most resembles itself, and how strongly, in standard deviations."""
        head = self.values[: 2**16]
        median = np.median(head)
        signs = (head > median if (head > median).any() else head < median).astype(float)
        if not 0.02 < signs.mean() < 0.98:
            return 0, 0.0  # too few events for the normal approximation
        power = np.abs(np.fft.rfft((signs - signs.mean()) / signs.std())) ** 2
        scores = np.abs(np.fft.irfft(power, len(head))[1 : len(head) // 2]) / math.sqrt(len(head))
        return (int(scores.argmax()) + 1, float(scores.max())) if len(scores) else (0, 0.0)


def shape_gap(own: Sample, reference: Sample) -> str | None:
    """The share of values up to each of many points, the far tails included, against both samples' share."""
    pooled = np.sort(np.concatenate([own.ordered, reference.ordered]))
    points = pooled[(np.concatenate([QUANTILES, np.linspace(0, 1, 256)]) * (len(pooled) - 1)).astype(int)]
    points = np.concatenate([points, np.nextafter(points, -np.inf)])
    expected, slack = reference.share_up_to(points), own.slack(points)
    shares = np.clip(expected, own.share_up_to(points - slack), own.share_up_to(points + slack))
    both = (shares * len(own) + expected * len(reference)) / len(pooled)
    # Given the pooled values, the counts are hypergeometric, and so obey the binomial's bound.
    evidence = binomial_evidence(shares * len(own), len(own), both, own.eps)
    at = evidence.argmax()
    if evidence[at] > needed_evidence(2 * len(points) * _TESTS):
        return (
            f"{shares[at]:.3%} of its values are at most {points[at]:.4g}, and {expected[at]:.3%} of eager's"
        )
    return None


def _beyond_chance(count: int, own: Sample, reference: Sample) -> bool:
    """Of exchangeable values, the most extreme `count` are all on one side with about this chance."""
    return count * math.log(1 + len(reference) / len(own)) > needed_evidence(_TESTS)


def strays(own: Sample, reference: Sample) -> str | None:
    """Values where eager has none: beyond its extremes or, if it has few values, between them."""
    values, _ = reference.distinct
    if len(values) <= _FEW_VALUES and own.eps < 1e-4:
        nearest = np.clip(np.searchsorted(values, own.ordered - own.slack(own.ordered)), 0, len(values) - 1)
        groups = [own.ordered[np.abs(values[nearest] - own.ordered) > own.slack(own.ordered)]]
    else:
        low, high = values[:1] - own.slack(values[:1]), values[-1:] + own.slack(values[-1:])
        groups = [own.ordered[own.ordered < low], own.ordered[own.ordered > high]]
    for group in groups:
        if _beyond_chance(len(group), own, reference):
            return f"{len(group):,} of {len(own):,} values lie where eager has none, such as {group[0]:.6g}"
    return None


def coarseness(own: Sample, reference: Sample) -> str | None:
    """Too many equal values. `reference` has the same dtype and size."""
    values, expected = own.distinct[0], reference.distinct[0]
    repeats, expected_repeats = len(own) - len(values), len(reference) - len(expected)
    if repeats > 4 * expected_repeats + 20 or (
        len(expected) > _FEW_VALUES / 2 and 4 * len(values) < len(expected)
    ):
        return f"{len(own):,} values hold only {len(values):,} different ones, and eager's {len(expected):,}"
    return None


def spike(own: Sample, reference: Sample) -> str | None:
    """One value that is far too common. `reference` has the same dtype and size."""
    values, counts = own.distinct
    if counts.max() > 4 * reference.distinct[1].max() + 20:
        return f"{values[counts.argmax()]:.6g} occurs {counts.max():,} times in {len(own):,} values"
    return None


def echo(own: Sample, reference: Sample) -> str | None:
    lag, score = own.strongest_echo
    if score > _SIGMAS and score > 2 * reference.strongest_echo[1]:
        return f"values {lag:,} places apart are correlated"
    return None
