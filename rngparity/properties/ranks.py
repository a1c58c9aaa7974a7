"""The shards of a sharded draw are independent, and the copies of a replicated one equal.

For draws on DTensors all ranks have one seed, as DTensor asks. For the others, as under DDP and FSDP2, they
are seeded apart, and must then be independent.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

from torch import Tensor, distributed

from rngparity.compare.chance import needed_evidence
from rngparity.compare.dependence import agreement, eager_streams, is_the_programs_own
from rngparity.core.draws import Draw
from rngparity.core.verdicts import Cause
from rngparity.diagnosis.stream_recovery import UNESTABLISHED, exposed_streams, recover_streams
from rngparity.judging.property import Property
from rngparity.judging.result import PropertyResult, Topic
from rngparity.report.findings import Explanation
from rngparity.running.ranks import gather, is_collective
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant
from rngparity.tracing.flow import Shard
from rngparity.tracing.recording import RecordedKernel, is_dtensor_factory

_ELEMENTS_SENT, _SEEDS_APART = 2**12, 2**16 + 1
Streams = Callable[[int], Mapping[int, Tensor] | None]
"""By seed, the streams of this rank's draws."""


class _Held(NamedTuple):
    """A draw, as one rank makes it. `unplaced` says why its place among the ranks is unknown, if it is."""

    draw: Draw
    shard: Shard | None
    unplaced: str | None


def needs_other_ranks(_: Trial) -> str | None:
    return None if is_collective() else "there is only one rank"


def check(trial: Trial, result: PropertyResult) -> None:
    for grad in Grad:
        with result.attempt():
            held = gather(partial(_held, trial, grad))
            if any(held):
                _Comparison(trial, result, grad, held).make()
            elif grad is Grad.OFF:
                result.skips("none of torch's draws reaches an output")


def _held(trial: Trial, grad: Grad) -> dict[int, _Held]:
    if grad not in trial.modes:
        return {}
    recording = trial.reference.recording(grad)
    live = [recording.kernels[index] for index in sorted(recording.live())]
    return {each.draw.index: _Held(each.draw, each.shard, _why_unplaced(each)) for each in live}


def _why_unplaced(kernel: RecordedKernel) -> str | None:
    if is_dtensor_factory(kernel.stack):
        return "is made shard by shard, and their layout cannot be seen"
    if kernel.is_on_a_shard and kernel.shard is None:
        return (
            "is made on a shard that is a plain tensor, so ranks with one seed share its numbers: "
            "keep it a DTensor, as use_local_output=False does"
        )
    return None


class _Comparison:
    """Every rank sees the same numbers, and so asks for the same seeds."""

    def __init__(
        self, trial: Trial, result: PropertyResult, grad: Grad, held: list[dict[int, _Held]]
    ) -> None:
        self._trial, self._result, self._grad, self._held = trial, result, grad, held
        self._gathered = cache(self._gather)
        self._indices = sorted({index for each in held for index in each})
        self._threshold = math.sqrt(2 * needed_evidence(len(self._indices) * len(held) ** 2))

    def _streams(self, is_eagers: bool, seed: int) -> Mapping[int, Tensor] | None:
        if self._grad not in self._trial.modes:
            return {}
        if is_eagers:
            return eager_streams(self._trial.reference, self._grad, seed)
        for recover in (recover_streams, exposed_streams):  # what holds for the usual seeds may not for this
            hypothesis = recover(self._trial, Variant(self._grad))
            if hypothesis is not None and (streams := hypothesis.streams(seed)) is not None:
                return streams
        return None

    def _gather(self, is_eagers: bool, is_apart: bool, seed: int) -> list[dict[int, Tensor] | None]:
        def own() -> dict[int, Tensor] | None:
            streams = self._streams(
                is_eagers, (seed + is_apart * _SEEDS_APART * distributed.get_rank()) % 2**64
            )
            if streams is None:
                return None
            return {n: stream.flatten()[:_ELEMENTS_SENT].clone() for n, stream in streams.items()}

        return gather(own)

    def _by_rank(self, index: int, is_eagers: bool, is_apart: bool, seed: int) -> dict[int, Tensor] | None:
        found = self._gathered(is_eagers, is_apart, seed)
        if any(each is None for each in found):
            return None
        return {rank: each[index] for rank, each in enumerate(found) if each and index in each}

    def make(self) -> None:
        for index in self._indices:
            held = {rank: each[index] for rank, each in enumerate(self._held) if index in each}
            first = next(iter(held.values()))
            if first.unplaced:
                self._result.doubts(f"{first.draw} {first.unplaced}")
                continue
            is_apart = first.shard is None
            streams = partial(self._by_rank, index, False, is_apart)
            if streams(self._trial.reference.seed) is None:
                self._result.doubts(f"{self._grad.value}: {UNESTABLISHED}")
                return
            self._require_equal(first.draw, list(_pairs(held, are_copies=True)), streams)
            eagers = partial(self._by_rank, index, True, is_apart)
            self._require_independent(first, list(_pairs(held, are_copies=False)), streams, eagers)

    def _require_equal(self, draw: Draw, pairs: list[tuple[int, int]], streams: Streams) -> None:
        for seed in map(self._trial.reference.nth_seed, range(_seeds_for(draw)) if pairs else ()):
            if (found := streams(seed)) is None:
                self._result.doubts(f"{self._grad.value}: {UNESTABLISHED}")
                return
            for a, b in (pair for pair in pairs if found.keys() >= set(pair)):
                if ((found[a] != found[b]) & ~found[a].isnan() & ~found[b].isnan()).any():
                    headline = f"the copies of a replicated draw differ ({self._grad.value})"
                    detail = f"ranks {a} and {b} had one seed, and got other numbers"
                    self._result.fails(headline, Explanation(Cause.REDRAWN, (draw,)), [detail], seed)
            self._result.holds()

    def _require_independent(
        self, held: _Held, pairs: list[tuple[int, int]], streams: Streams, eagers_streams: Streams
    ) -> None:
        reference, result = self._trial.reference, self._result
        if not pairs:
            return
        if (own := agreement(reference, streams)) is None:
            result.doubts(f"{self._grad.value}: {UNESTABLISHED}")
            return
        related = [(a, b) for a, b in pairs if own.score(a, b) > self._threshold]
        untested = [rank for rank in own.keys if own.changes(rank) <= self._threshold**2]
        # Ranks that are seeded apart may still share a draw on purpose, as they do LayerDrop's.
        eagers = (
            agreement(reference, eagers_streams) if held.shard is None and (related or untested) else None
        )
        for a, b in related:
            if not is_the_programs_own(own, eagers, a, b):
                whose, seeded = ("shards", "had one seed") if held.shard else ("ranks", "were seeded apart")
                what = "the same" if own.share(a, b) > 0.99 else "correlated"
                headline = f"the {whose} of a draw are not independent ({self._grad.value})"
                detail = f"ranks {a} and {b} {seeded}, and got {what} numbers"
                result.fails(headline, Explanation(Cause.MERGED, (held.draw,)), [detail])
        if any(eagers is None or eagers.changes(rank) for rank in untested):
            result.doubts(f"{held.draw} changed too seldom between seeds for a test")
        result.holds()


def _seeds_for(draw: Draw) -> int:
    """Two single coins agree half the time."""
    return min(max(2, 64 // max(1, math.prod(draw.shape))), 32)


def _pairs(held: Mapping[int, _Held], *, are_copies: bool) -> Iterator[tuple[int, int]]:
    """The ranks that hold the same elements of one draw, or those that hold different ones."""
    for (a, first), (b, second) in itertools.combinations(held.items(), 2):
        if not (math.prod(first.draw.shape) and math.prod(second.draw.shape)):
            continue
        if first.shard is None or second.shard is None:
            if not are_copies and first.shard is second.shard:
                yield a, b
        elif (
            first.shard.among == second.shard.among
            and (first.shard.which == second.shard.which) == are_copies
        ):
            yield a, b


PROPERTY = Property("ranks", check, Topic.STREAMS, needs=(needs_other_ranks,))
