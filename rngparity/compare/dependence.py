"""A test for dependence between streams that assumes nothing about their distribution.

Take each element's change between two seeds. If two streams are independent, the signs of their changes
agree like fair coins, so Hoeffding's inequality bounds the chance of a false alarm.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from rngparity.compare.chance import needed_evidence
from rngparity.running.reference import Reference
from rngparity.running.subject import Conditions
from rngparity.running.variants import Grad

K = TypeVar("K", bound=Hashable)

_CHANGES_WANTED, _ELEMENTS_TRIED, _ELEMENTS_USED, _MOST_SEED_PAIRS = 128, 1024, 2**14, 128


@dataclass(frozen=True)
class Agreement(Generic[K]):
    """For each pair of streams, the sum of the products of signs, and how many were not zero."""

    keys: list[K]
    sums: Tensor
    counts: Tensor

    @property
    def threshold(self) -> float:
        return math.sqrt(2 * needed_evidence(len(self.keys) ** 2))

    def _at(self, table: Tensor, a: K, b: K) -> float:
        known = a in self.keys and b in self.keys
        return table[self.keys.index(a), self.keys.index(b)].item() if known else 0.0

    def score(self, a: K, b: K) -> float:
        return abs(self._at(self.sums, a, b)) / math.sqrt(max(1.0, self._at(self.counts, a, b)))

    def share(self, a: K, b: K) -> float:
        """1 if the streams always move together, 0 if they are unrelated."""
        return self._at(self.sums, a, b) / max(1.0, self._at(self.counts, a, b))

    def changes(self, key: K) -> int:
        return int(self._at(self.counts, key, key))

    def is_telling(self, key: K) -> bool:
        """Whether there are enough samples for a copy of this stream to be noticed."""
        return self.changes(key) > self.threshold**2

    def dependent_pairs(self) -> list[tuple[K, K]]:
        scores = self.sums.abs() / self.counts.clamp(min=1).sqrt()
        return [(self.keys[i], self.keys[j]) for i, j in (scores.triu(1) > self.threshold).nonzero().tolist()]


def agreement(
    reference: Reference, streams_at: Callable[[int], Mapping[K, Tensor] | None]
) -> Agreement[K] | None:
    """Sample until every stream is telling, or the seeds run out. None if a seed's streams are unknown."""
    changes: list[dict[K, Tensor]] = []
    totals: dict[K, int] = {}
    while len(changes) < _MOST_SEED_PAIRS:
        a, b = (streams_at(reference.nth_seed(2 * len(changes) + i)) for i in (0, 1))
        if a is None or b is None:
            return None
        shared = [key for key in a if key in b and a[key].shape == b[key].shape]
        changes.append({key: _signs(a[key], b[key]) for key in shared})
        for key, signs in changes[-1].items():
            totals[key] = totals.get(key, 0) + int(signs.abs().sum())
        seen = {key: len(changes) * len(signs) for key, signs in changes[-1].items()}
        # A stream that has not changed in so many samples never will.
        if all(
            totals[k] >= _CHANGES_WANTED or (n >= _ELEMENTS_TRIED and not totals[k]) or not n
            for k, n in seen.items()
        ):
            break
    return _tabulate(list(totals), changes)


def _signs(a: Tensor, b: Tensor) -> Tensor:
    first, second = (stream.flatten()[:_ELEMENTS_USED] for stream in (a, b))
    first, second = (t.real.double() if t.is_complex() else t.double() for t in (first, second))
    return (first - second).nan_to_num(0.0).sign().float()


def _tabulate(keys: list[K], changes: Sequence[Mapping[K, Tensor]]) -> Agreement[K]:
    sums, counts = torch.zeros(2, len(keys), len(keys), dtype=torch.float64, device="cpu")
    nothing = torch.zeros(1, dtype=torch.float32, device="cpu")
    for signs in changes if keys else ():
        rows = torch.nn.utils.rnn.pad_sequence([signs.get(key, nothing) for key in keys], True).double()
        sums, counts = sums + rows @ rows.T, counts + rows.abs() @ rows.abs().T
    return Agreement(keys, sums, counts)


def eager_streams(reference: Reference, grad: Grad, seed: int, nth: int = 0) -> dict[int, Tensor]:
    start = reference.in_a_row(grad, seed, nth + 1)[nth].start
    return reference.replay(start, Conditions(grad), reference.recording(grad, 0, seed), {})[1].streams


def is_the_programs_own(own: Agreement[K], eagers: Agreement[K] | None, a: K, b: K) -> bool:
    """Draws may be related by design: one is a parameter of the other, or the program rewinds."""
    return (
        eagers is not None and eagers.score(a, b) > 3 and abs(own.share(a, b)) < 2 * abs(eagers.share(a, b))
    )
