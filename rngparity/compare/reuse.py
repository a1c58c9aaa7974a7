"""Tests for numbers that are used twice: within a draw, between draws, or between calls.

Three tests, each for what the others cannot see:
- Runs: one stretch of numbers occurs twice, anywhere, or transposed. One long enough run is proof.
- Overlap: wide floats recur more than chance allows, in any order.
- Correlation: at some shift the coins agree too often. That also sees through unknown elements, partial
  copies, and two distributions that are made from the same bits.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rngparity.compare.chance import (
    FALSE_ALARM_RATE,
    SIGMAS_OF_POWER,
    martingale_evidence,
    needed_evidence,
    poisson_evidence,
)
from rngparity.compare.laws import FINE_CELLS, UNKNOWN, Flaw, Numbers, by_draw
from rngparity.core.draws import Draw
from rngparity.core.verdicts import Cause
from rngparity.core.wording import count

_MOST_SORTED = 2**22
"""Beyond so many, runs are sampled by their content, so that both uses of one are still kept together."""
_MOST_CORRELATED = 2**21
_CELLS_OF_A_WIDE_FLOAT = 2**14
_HASH_BASE = 0x9E3779B97F4A7C15
_CELL_DISCOUNT = 0.85
"""Of a cell's surprisal. Rounding makes the cells of a 16-bit draw somewhat unequal."""
_COLLISION_SLACK = 1.01
_PAIRS_OF_ONE_COINCIDENCE = 7
"""Four equal values are one piece of luck, and six pairs."""


def reuse(pool: Sequence[Numbers], rate: float = FALSE_ALARM_RATE) -> list[Flaw]:
    """A draw with a flaw is left out of the later tests, which take its numbers to be independent."""
    flaws: list[Flaw] = []
    for test in (_coarseness, _runs, _overlap, _correlations):
        found = list(test(pool, rate)) if pool else []
        # A draw that repeats itself has few distinct stretches, so others have them too by chance.
        repeating = {flaw.draws[0] for flaw in found if flaw.is_within_one_stream}
        flaws += [flaw for flaw in found if flaw.is_within_one_stream or repeating.isdisjoint(flaw.draws)]
        flawed = {draw for flaw in flaws for draw in flaw.draws}
        pool = [each for each in pool if each.draw not in flawed]
    return flaws


def detectable_run(pool: Sequence[Numbers], own: Sequence[Numbers]) -> int | None:
    """How many numbers in a row of one draw, whose calls are `own`, must be used twice for that to show."""
    if any(np.size(each.chance) > 1 or each.is_relative for each in own):
        return None
    chances = np.array([own[0].chance, 1 - own[0].chance], float).ravel().clip(1e-15, 1)
    surprisals = _cell_surprisal(own[0]) + 0 * chances if own[0].cell_count else -np.log(chances)
    mean = chances @ surprisals
    luck, needed = SIGMAS_OF_POWER * math.sqrt(chances @ (surprisals - mean) ** 2), _needed_in_runs(pool)
    root = (luck + math.sqrt(luck**2 + 4 * mean * (needed + surprisals.max()))) / (2 * max(mean, 1e-12))
    # Where runs are sampled, enough distinct ones must repeat for one to be kept.
    length = math.ceil(root**2 + 8 * (_sampling(pool) - 1) / min(1, 2 * chances.min()))
    # An unknown number breaks a run. Where they are rare, one of the run's halves is whole.
    unknown = np.mean([1 - each.known.mean() for each in own])
    length += (length + 1) * bool(unknown)
    return length if length <= own[0].heads.size and length * unknown < 0.03 else None


def _twice(a: Numbers, b: Numbers, text: str) -> Flaw:
    apart = abs(a.call - b.call)
    draws = tuple(dict.fromkeys((a.draw, b.draw)))
    return Flaw(Cause.FROZEN if apart else Cause.MERGED, draws, text, apart)


def _named(numbers: Numbers) -> str:
    return f"draw {numbers.draw.index} of call {numbers.call}"


# Runs


def _cell_surprisal(numbers: Numbers) -> float:
    return _CELL_DISCOUNT * math.log(numbers.cell_count)


def _needed_in_runs(pool: Sequence[Numbers], rate: float = FALSE_ALARM_RATE) -> float:
    return needed_evidence((3 * sum(each.heads.size for each in pool)) ** 2, rate)


def _sampling(pool: Sequence[Numbers]) -> int:
    return 1 + 3 * sum(each.heads.size for each in pool) // _MOST_SORTED


def _orders(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Row-major first, then with the last two dimensions swapped, and column-major."""
    dims = tuple(range(len(shape)))
    orders = [dims, (*dims[:-2], *dims[-2:][::-1]), dims[::-1]]
    return list({tuple(d for d in order if shape[d] > 1): order for order in orders[::-1]}.values())[::-1]


def _windows(numbers: Numbers, order: tuple[int, ...], needed: float) -> tuple[Any, Any]:
    """By its start, the end and the hash of each shortest stretch that is too unlikely to recur by chance."""
    ends = _window_ends(numbers, order, needed)
    sums = np.zeros(numbers.heads.size + 1, np.uint64)
    terms = sums[1:]
    np.add(numbers.symbols.transpose(order).ravel(), 2, out=terms, dtype=np.int64, casting="unsafe")
    terms *= _powers(_HASH_BASE, len(terms))
    terms.cumsum(out=terms)
    hashes = sums[ends]
    hashes -= sums[: len(ends)]
    hashes *= _powers(pow(_HASH_BASE, -1, 2**64), len(ends))
    hashes += np.uint64(numbers.cell_count)
    return ends, hashes


def _window_ends(numbers: Numbers, order: tuple[int, ...], needed: float) -> Any:
    """They rise with the starts, so those that would lie beyond the last number are the last ones."""
    totals = np.zeros(numbers.heads.size + 1)
    _surprisals(numbers).transpose(order).cumsum(out=totals[1:])
    # Rounding in the sums must not give two equal stretches different ends.
    ends = np.searchsorted(totals, totals[:-1] + needed * (1 + 1e-7))
    return ends[ends < len(totals)].astype(np.min_scalar_type(len(totals)))


def _surprisals(numbers: Numbers) -> Any:
    if numbers.cells is not None:
        return _cell_surprisal(numbers) * numbers.known
    chances = (np.clip(chance + numbers.slack, 1e-15, 1) for chance in (numbers.chance, 1 - numbers.chance))
    surprisals = np.where(numbers.heads == 1, *(-np.log(chance) for chance in chances))
    return np.multiply(surprisals, numbers.known, out=surprisals)


def _powers(base: int, length: int) -> Any:
    powers = np.full(length, base, np.uint64)
    return powers.cumprod(out=powers)


def _runs(pool: Sequence[Numbers], rate: float) -> Iterator[Flaw]:
    needed, sampling = _needed_in_runs(pool, rate), np.uint64(_sampling(pool))
    views = [
        (at, nth, order) for at, e in enumerate(pool) for nth, order in enumerate(_orders(e.heads.shape))
    ]

    def sampled(view: int) -> tuple[Any, Any, Any, Any]:
        ends, hashes = _windows(pool[views[view][0]], views[view][2], needed)
        starts = np.flatnonzero((hashes >> np.uint64(32)) % sampling == 0).astype(ends.dtype)
        return hashes[starts], starts, ends[starts], np.full(len(starts), view, np.int32)

    hashes, starts, ends, owners = map(np.concatenate, zip(*map(sampled, range(len(views))), strict=True))
    by_hash = np.argsort(hashes, kind="stable")
    hashes = hashes[by_hash]
    equal = np.flatnonzero(hashes[1:] == hashes[:-1])
    equal = equal[by_hash[equal + 1].argsort()]  # so that each pair's earliest repeat is the one named
    firsts, seconds = by_hash[equal], by_hash[equal + 1]
    _, distinct = np.unique(owners[firsts].astype(np.int64) * len(views) + owners[seconds], return_index=True)
    for first, second in zip(firsts[distinct], seconds[distinct], strict=True):
        (a, a_order, a_dims), (b, b_order, b_dims) = views[owners[first]], views[owners[second]]
        earlier = pool[a].symbols.transpose(a_dims).flat[starts[first] : ends[first]]
        later = pool[b].symbols.transpose(b_dims).flat[starts[second] : ends[second]]
        # A tensor shares elements with its own transpose, so that match would prove nothing.
        if (a == b and a_order != b_order) or not np.array_equal(earlier, later):
            continue
        how = ", transposed," if a_order != b_order else ""
        text = f"{_named(pool[b])}, from position {starts[second]:,}, repeats{how} {_named(pool[a])}"
        yield _twice(pool[a], pool[b], f"{text} from position {starts[first]:,}")


# Overlap


class _Excess(NamedTuple):
    """More pairs of equal values than chance gives, in two draws a certain number of calls apart."""

    first: Numbers
    second: Numbers
    text: str


def _overlap(pool: Sequence[Numbers], rate: float) -> Iterator[Flaw]:
    for a, b, text in _excesses(pool, rate):
        calls = f"{count(b.call - a.call, 'call')} apart" if a.call != b.call else "in one call"
        yield _twice(a, b, f"draws {a.draw.index} and {b.draw.index}, {calls}, have {text}")


def _coarseness(pool: Sequence[Numbers], rate: float) -> Iterator[Flaw]:
    """Values that recur within a call, and at most distances between calls too, are merely too few."""
    draws = by_draw(pool)
    for draw, calls in draws.items():
        excess = {b.call - a.call: text for a, b, text in _excesses(calls, rate / len(draws))}
        if 0 in excess and 2 * len(excess) > len(calls):
            yield Flaw(Cause.RESOLUTION, (draw,), f"within calls alone it has {excess[0]}")


def _excesses(pool: Sequence[Numbers], rate: float) -> Iterator[_Excess]:
    for cells in sorted({each.cell_count for each in pool if each.cell_count >= _CELLS_OF_A_WIDE_FLOAT}):
        alike = [each for each in pool if each.cell_count == cells and not each.is_permutation]
        yield from _excesses_among(alike, cells, needed_evidence(len(pool) ** 2, rate)) if alike else ()


def _excesses_among(pool: Sequence[Numbers], cells: int, needed: float) -> Iterator[_Excess]:
    sizes = np.array([each.known.sum() for each in pool], float)
    expected = (np.triu(np.outer(sizes, sizes), 1) + np.diag(sizes * (sizes - 1) / 2)) / cells
    pairs = _equal_pairs([each.symbols[each.known] for each in pool])
    places: dict[tuple[Draw, Draw, int], list[tuple[int, int]]] = defaultdict(list)
    for (i, a), (j, b) in itertools.combinations_with_replacement(enumerate(pool), 2):
        places[a.draw, b.draw, b.call - a.call].append((i, j))
    for group in places.values():
        found, chance = (sum(table[place] for place in group) for table in (pairs, expected))
        surplus = found - _PAIRS_OF_ONE_COINCIDENCE
        if surplus > chance and poisson_evidence(surplus, _COLLISION_SLACK * chance) > needed:
            text = f"{found:,.0f} pairs of equal values, where chance gives {chance:,.1f}"
            yield _Excess(pool[group[0][0]], pool[group[0][1]], text)


def _equal_pairs(cells: Sequence[Any]) -> Any:
    """For each two arrays, the first not after the second, how many pairs of their elements are equal."""
    pairs = np.zeros((len(cells), len(cells)))
    if sum(map(len, cells)) > FINE_CELLS:  # most cells are taken, so histograms are the shorter way
        for i, first in enumerate(cells):
            counts = np.bincount(first, minlength=FINE_CELLS)
            pairs[i, i:] = [counts[second].sum() for second in cells[i:]]
            pairs[i, i] = (pairs[i, i] - len(first)) / 2
        return pairs
    values, owners = np.concatenate(cells), np.repeat(np.arange(len(cells)), list(map(len, cells)))
    order = np.argsort(values, kind="stable")
    values, owners, starts = values[order], owners[order], np.arange(len(values))
    for step in range(1, 64):  # a value that recurs more often has shown enough
        starts = starts[starts + step < len(values)]
        starts = starts[values[starts] == values[starts + step]]
        np.add.at(pairs, (owners[starts], owners[starts + step]), 1)
    return pairs


# Correlation


def _correlations(pool: Sequence[Numbers], rate: float) -> Iterator[Flaw]:
    """Each draw's calls end to end, then all the draws: a fault that recurs adds up at one shift."""
    pool = [each for each in pool if not each.is_permutation]  # whose elements exclude one another
    groups = list(by_draw(pool).values())
    biases = {group[0].draw: _bias(group) for group in groups}
    for group in [*groups, pool] if len(groups) > 1 else groups:
        coins, variances = _centred(group, biases)
        if len(coins) < 2:
            continue
        evidence = martingale_evidence(_lagged_sums(coins, coins), _lagged_sums(coins**2, variances))
        # The variance is itself random, which costs a factor for each doubling that it might have.
        if evidence.max() > needed_evidence(64 * len(coins) * (len(groups) + 1), rate):
            lag = int(evidence.argmax()) + 1
            ends = np.cumsum([each.heads.size for each in group])
            owners = np.searchsorted(ends, np.arange(len(coins)), "right")
            a, b = (group[at] for at in _strongest_pair(coins, owners, lag))
            yield _twice(a, b, f"{_named(a)} is correlated with {_named(b)}, {lag:,} numbers on")


def _bias(calls: Sequence[Numbers]) -> Any:
    trials = max(1, sum(each.known.sum() for each in calls))
    return sum(((each.heads - each.chance) * each.known).sum() for each in calls) / trials


def _centred(group: Sequence[Numbers], biases: Mapping[Draw, Any]) -> Any:
    """The first coins end to end, less their means and at most 1 in size, and below them their variances."""
    rows = np.empty((2, min(sum(each.heads.size for each in group), _MOST_CORRELATED)), np.float32)
    room = rows
    for each in group:
        heads = each.heads.flat[: room.shape[1]]
        chance = each.chance
        if np.ndim(chance):
            chance = np.broadcast_to(chance, each.heads.shape).flat[: len(heads)]
        chance = np.clip(chance + np.clip(biases[each.draw], -each.slack, each.slack), 0, 1)
        scale = (heads != UNKNOWN) / np.maximum(chance, 1 - chance)
        room[0, : len(heads)] = (heads - chance) * scale
        room[1, : len(heads)] = chance * (1 - chance) * scale**2
        room = room[:, len(heads) :]
    return rows


def _lagged_sums(earlier: Any, later: Any) -> Any:
    """For each lag from 1, the sum of `earlier[i] * later[i + lag]`."""
    size = 1 << (2 * len(earlier)).bit_length() - (len(earlier) & len(earlier) - 1 == 0)
    product = np.fft.rfft(earlier.astype(np.float64), size)
    np.conjugate(product, out=product)
    product *= product.conj() if later is earlier else np.fft.rfft(later.astype(np.float64), size)
    return np.fft.irfft(product, size)[1 : len(earlier)].copy()  # a view would keep twice as much


def _strongest_pair(coins: Any, owners: Any, lag: int) -> tuple[int, int]:
    pieces = int(owners[-1]) + 1
    sums = np.bincount(owners[:-lag] * pieces + owners[lag:], coins[:-lag] * coins[lag:])
    return divmod(int(np.abs(sums).argmax()), pieces)
