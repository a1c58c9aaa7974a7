"""Tests of one draw's numbers over many calls: impossible values, a wrong rate or scale, stuck positions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rngparity.compare.chance import FALSE_ALARM_RATE, SIGMAS_OF_POWER, binomial_evidence, needed_evidence
from rngparity.compare.laws import QUANTILES, UNKNOWN, Flaw, Numbers
from rngparity.core.verdicts import Cause


class _Deviation(NamedTuple):
    evidence: float
    cause: Cause
    text: str
    by_call: Sequence[float]


class Marginals:
    """The counts of one draw over all its calls. So many `draws` share the false-alarm `rate`."""

    def __init__(self, calls: Sequence[Numbers], draws: int, rate: float = FALSE_ALARM_RATE) -> None:
        self._calls, self._slack = calls, max(each.slack for each in calls)
        _, self._trials, self._expected = _counted(calls).reshape(3, -1).sum(1)
        self._agreements = [_agreement(a, b) for a, b in zip(calls[::2], calls[1::2], strict=False)]
        if calls[0].is_permutation:
            self._agreements.clear()
        size = calls[0].heads.size
        self._needed = needed_evidence(2 * draws, rate)
        self._needed_in_shape = needed_evidence(2 * draws * len(QUANTILES), rate)
        self._needed_in_places = needed_evidence(8 * draws * size * (1 + math.log2(size)), rate)

    def flaw(self) -> Flaw | None:
        """The strongest. A gross fault shows in several tests, and most in the one that fits it."""
        draws = (self._calls[0].draw,)
        for each in self._calls:
            if impossible := each.impossible:
                return Flaw(Cause.RANGE, draws, f"call {each.call} {impossible}", is_systematic=True)
        what = "are ones" if self._calls[0].is_mask else "are in the lower half"
        deviations = [*self._rates(what), *self._shape(), *self._places(self._calls, what)]
        # A fixed pattern has the right rate. It shows only from one call to the next.
        deviations = deviations or list(self._places(self._agreements, "are like the call before"))
        found = max(deviations, key=lambda deviation: deviation.evidence, default=None)
        if found is None:
            return None
        is_systematic = abs(np.sign(found.by_call).mean()) > 0.7 and not self._calls_are_copies()
        return Flaw(found.cause, draws, found.text, is_systematic=bool(is_systematic))

    def _calls_are_copies(self) -> bool:
        """Whether most have the middle half of their numbers from an earlier one."""
        texts = [each.symbols.tobytes() for each in self._calls]
        middles = [text[len(text) // 4 : len(text) - len(text) // 4] for text in texts]
        return 2 * sum(any(middle in text for text in texts[:n]) for n, middle in enumerate(middles)) > len(
            texts
        )

    @property
    def detectable_rate(self) -> float | None:
        """The least error that shows in a mask's rate, or in the share of values below any of `QUANTILES`."""
        if self._calls[0].is_relative:
            return None
        trials = max(1, self._trials)
        chance, errors = self._expected / trials, np.geomspace(1e-5, 1, 400)
        rates = np.stack([chance - errors, chance + errors])
        is_possible, rates = (rates >= 0) & (rates <= 1), rates.clip(0, 1)
        luck = SIGMAS_OF_POWER * np.sqrt((rates * (1 - rates) + 1 / trials) / trials)
        seen = np.clip(chance, rates - luck, rates + luck)
        needed = self._needed if self._calls[0].below is None else self._needed_in_shape
        shows = binomial_evidence(seen * trials, trials, chance, self._slack) > needed
        (limits,) = np.nonzero((shows | ~is_possible).all(0) & is_possible.any(0))
        return float(errors[limits[0]]) if len(limits) else None

    @property
    def detectable_stuck(self) -> int | None:
        """How many neighbouring positions must each keep its value from call to call for that to show."""
        if not self._agreements or self._calls[0].is_relative:
            return None
        likeliest = max(float(np.max(each.chance)) for each in self._agreements) + 2 * self._slack
        known = np.concatenate([[0], np.sum([each.known for each in self._agreements], 0).ravel().cumsum()])
        for width in 2 ** np.arange((len(known) - 2).bit_length()):
            if -math.log(likeliest) * (known[width:] - known[:-width]).min() > self._needed_in_places:
                return int(width)
        return None

    def _rates(self, what: str) -> Iterator[_Deviation]:
        """Of all calls together, and of each."""
        by_call = np.array(
            [[(e.heads == 1).sum(), e.known.sum(), (e.known * e.chance).sum()] for e in self._calls]
        )
        in_one = self._needed + math.log(len(self._calls))
        totals = [("", by_call.sum(0), self._needed)]
        totals += [(f"in call {e.call}, ", row, in_one) for e, row in zip(self._calls, by_call, strict=True)]
        for where, (heads, trials, expected), needed in totals:
            evidence = binomial_evidence(heads, trials, expected / max(1, trials), self._slack)
            if evidence > needed:
                text = where + _shares(heads, trials, expected, what)
                yield _Deviation(evidence, Cause.ALGORITHM, text, by_call[:, 0] - by_call[:, 2])

    def _shape(self) -> Iterator[_Deviation]:
        if any(each.below is None for each in self._calls):
            return
        below = np.array([each.below for each in self._calls])
        evidence = binomial_evidence(below.sum(0), self._trials, QUANTILES, self._slack)
        at = evidence.argmax()
        if evidence[at] > self._needed_in_shape:
            share = f"{below[:, at].sum() / self._trials:.3%} of {self._trials:,.0f} values"
            text = f"{share} lie in what should be the lowest {QUANTILES[at]:.3%}"
            expected = [QUANTILES[at] * each.known.sum() for each in self._calls]
            yield _Deviation(evidence[at], Cause.ALGORITHM, text, below[:, at] - expected)

    def _places(self, calls: Sequence[Numbers], what: str) -> Iterator[_Deviation]:
        """Windows of widths 1, 2, 4... over the flat positions, and over the indices of each dimension."""
        if not calls:
            return
        rank, counts = calls[0].heads.ndim, _counted(calls)
        for dim in [None, *range(rank)] if rank > 1 else [None]:
            line = np.stack([_along(each, dim) for each in counts])
            evidence, window = self._worst_window(line, max(each.slack for each in calls))
            if window is None:
                continue
            heads, trials, expected = line[:, window].sum(1)
            place = f"{window.start:,} to {window.stop - 1:,}"
            place = f"at flat positions {place}" if dim is None else f"at indices {place} of dimension {dim}"
            by_call = [_along((e.heads - e.chance) * e.known, dim)[window].sum() for e in calls]
            cause = Cause.FROZEN if heads in (0, trials) else Cause.ALGORITHM
            yield _Deviation(evidence, cause, f"{place}, {_shares(heads, trials, expected, what)}", by_call)

    def _worst_window(self, line: Any, slack: float) -> tuple[float, slice | None]:
        sums, worst, window = np.pad(line.cumsum(1), ((0, 0), (1, 0))), self._needed_in_places, None
        for width in 2 ** np.arange((line.shape[1] - 1).bit_length()):
            heads, trials, expected = sums[:, width:] - sums[:, :-width]
            # The logarithms are costly, and the evidence is at most the chi-square statistic.
            variance = np.maximum(expected * (1 - expected / np.maximum(trials, 1)), 1e-12)
            (starts,) = np.nonzero((heads - expected) ** 2 > worst * variance)
            heads, trials, expected = heads[starts], trials[starts], expected[starts]
            evidence = binomial_evidence(heads, trials, expected / trials, slack)
            if len(starts) and evidence.max() > worst:
                start, worst = int(starts[evidence.argmax()]), float(evidence.max())
                window = slice(start, start + int(width))
        return worst, window


def _shares(heads: float, trials: float, expected: float, what: str) -> str:
    return f"{heads / trials:.2%} of {trials:,.0f} numbers {what}, where {expected / trials:.2%} should be"


def _counted(calls: Sequence[Numbers]) -> Any:
    """For each position: its heads, its known coins, and the heads to be expected of those."""
    return sum(np.stack([each.heads == 1, each.known, each.known * each.chance]) for each in calls)


def _agreement(a: Numbers, b: Numbers) -> Numbers:
    """Coins that show heads where two calls' coins agree."""
    heads = np.where(a.known & b.known, a.heads == b.heads, UNKNOWN).astype(np.int8)
    chance = a.chance * b.chance + (1 - a.chance) * (1 - b.chance)
    return Numbers(b.call, b.draw, heads, chance, a.slack + b.slack)


def _along(array: Any, dim: int | None) -> Any:
    """The sum at each index of a dimension. None stands for the flat positions."""
    return array.ravel() if dim is None else array.sum(tuple(d for d in range(array.ndim) if d != dim))
