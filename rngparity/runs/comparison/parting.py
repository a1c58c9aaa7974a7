"""The first update at which one rank's two records differ by more than rounding, and the cause."""

from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from rngparity.core.verdicts import Word
from rngparity.runs.comparison.alignment import Aligned
from rngparity.runs.comparison.drift import Drift, drift_of
from rngparity.runs.comparison.entries import (
    BatchComparison,
    GeneratorComparison,
    compare_batches,
    compare_generators,
    lone_edits,
    weight_faults,
)
from rngparity.runs.format.rows import GENERATORS, PYTHON, Rows

BEYOND_FLOAT64 = "the losses differ by more than float64's rounding; the cause may lie in the step before"
LONE_OVERFLOW = "the runs' GradScalers skipped other steps"


class RunCause(Word):
    """What differed first. Where several ranks part in one step, the earliest member names the cause."""

    IDENTICAL = "identical"
    ROUNDING = "rounding"
    WEIGHTS = "weights"
    GENERATOR = "generator"
    DATA = "data"
    STREAMS = "streams"
    VALUES = "values"
    INCONCLUSIVE = "inconclusive"

    @property
    def is_ok(self) -> bool:
        return self in (RunCause.IDENTICAL, RunCause.ROUNDING)


@dataclass(frozen=True)
class Parting:
    """Where and why two runs part.

    Attributes:
        update: Its position among the aligned ones.
        reason: For `weights` what differs, and for `inconclusive` why nothing is decided.
        generator: The column of the one that is to blame.
    """

    update: int
    cause: RunCause
    reason: str = ""
    generator: int | None = None


def _begin_with_one_batch(a: Rows, b: Rows) -> bool:
    """The row of a run that skipped a step has that step's batch, and then the next one's."""
    shared = slice(min(a["batch_tensors"], b["batch_tensors"]))
    return bool((a["batch_digests"][shared] == b["batch_digests"][shared]).all())


class RankComparison:
    """One rank's aligned records. `parting` is None if they differ by rounding at most."""

    def __init__(self, aligned: Aligned, epsilon: float, has_peers: bool) -> None:
        a, b = aligned.a, aligned.b
        self.aligned = aligned
        self.drift: Drift = drift_of(a, b, epsilon, has_peers=has_peers, is_resume=any(aligned.skipped))
        self.weights = weight_faults(a, b, self.drift)
        self.generators: GeneratorComparison = compare_generators(a, b)
        self.batches: BatchComparison = compare_batches(a, b, self.drift)
        self.edits = lone_edits(aligned, self.drift)
        jumps = (each.differs for each in self.drift.results.values())
        self.results_differ: Rows = reduce(or_, jumps, self.edits > 0)
        self._doubts = self._find_doubts()
        self._stretches = self._find_stretches()
        self.parting = self._find_parting()

    def _find_doubts(self) -> dict[str, Rows]:
        a, b = self.aligned.a, self.aligned.b
        doubts = {}
        for name, series in self.drift.results.items():
            doubts[f"both runs have a NaN or an infinity in the {name}"] = np.isnan(series.distance)
            doubts[f"the distance of the {name} is too large for rounding, and too small to rule it out"] = (
                series.is_in_doubt
            )
        is_empty = ~a["weights_after"].any(axis=1) & (a["backwards"] == 0)
        has_no_outputs = (a["output_elements"] == 0) | (a["output_shapes"] != b["output_shapes"])
        return doubts | {
            BEYOND_FLOAT64: self.drift.float64_loss.is_in_doubt,
            "some parameters are of a kind of tensor that cannot be read": a["is_incomplete"]
            | b["is_incomplete"],
            "the step has no weights, loss or like outputs to compare": is_empty & has_no_outputs,
        }

    def _find_stretches(self) -> Rows:
        """By update and generator, where the stretch began in which its draws have been apart."""
        is_apart, is_used = self.generators.is_apart, self.generators.is_used
        positions = np.arange(len(is_apart))[:, None]
        return np.maximum.accumulate(np.where(is_used & ~is_apart, positions + 1, 0), axis=0)

    def _is_first(self, holds: Rows) -> Rows:
        """By update and generator, whether it is the first of its stretch for which this holds."""
        counts = np.cumsum(holds, axis=0)
        before = np.take_along_axis(np.vstack([np.zeros_like(counts[:1]), counts]), self._stretches, axis=0)
        return holds & (counts - before == 1)  # type: ignore[no-any-return]

    def _find_parting(self) -> Parting | None:
        """Other random numbers are harmless only if the results show it. Coarse or grown rounding cannot."""
        generators = self.generators
        begins = self._is_first(generators.is_apart) | self._is_first(generators.is_used & generators.differs)
        could_hide = begins.any(axis=1) & ~self.drift.agrees_closely
        signs = [*self.weights.values(), *self._doubts.values(), self.batches.differs, self.results_differ]
        found = np.flatnonzero(reduce(or_, signs, could_hide))
        if not len(found):
            return None
        return self._parting_at(int(found[0]))

    def _maker_of_the_first_batch(self) -> int | None:
        """A generator that differs at the start, and from which both runs draw between all their steps."""
        a, b = self.aligned.a, self.aligned.b
        between = a["used_before_entry"][1:4] & b["used_before_entry"][1:4]
        makes_batches = self.generators.differs[0] & between.all(axis=0) & (len(between) > 0)
        if not self.batches.differs[0]:  # then it may be noise for the targets, which loggers do not draw
            makes_batches[PYTHON:] = False
            makes_batches &= self.results_differ[0]
        is_like = a["batch_elements"][0] == b["batch_elements"][0]
        return int(makes_batches.argmax()) if is_like and makes_batches.any() else None

    def _parting_at(self, update: int) -> Parting:
        for reason, holds in self.weights.items():
            if holds[update]:
                return Parting(update, RunCause.WEIGHTS, reason)
        a, b = self.aligned.a[update], self.aligned.b[update]
        if a["frozen_checksum"] != b["frozen_checksum"] and a["frozen_checksum"] and b["frozen_checksum"]:
            return Parting(update, RunCause.WEIGHTS, "the frozen parameters differ")
        other_states = self.generators.is_used & self.generators.differs
        since = {
            column: self._stretches[update, column]
            + other_states[self._stretches[update, column] :, column].argmax()
            for column in range(len(GENERATORS))
            if other_states[update, column]
        }
        if self.batches.differs[update]:  # a state that has long differed with no harm is not to blame
            since = {column: first for column, first in since.items() if first == update}
        if not update and not since and (column := self._maker_of_the_first_batch()) is not None:
            since = {column: 0}
        if since:
            column = max(since, key=since.__getitem__)
            return Parting(int(since[column]), RunCause.GENERATOR, generator=column)
        if len({each[update] for each in self.aligned.overflows}) > 1 and _begin_with_one_batch(a, b):
            return Parting(update, RunCause.VALUES, LONE_OVERFLOW)
        if self.batches.differs[update]:
            return Parting(update, RunCause.DATA)
        if (otherwise := self.generators.is_apart[update]).any() and not self.drift.agrees_closely[update]:
            return Parting(update, RunCause.STREAMS, generator=int(otherwise.argmax()))
        if not self.results_differ[update]:
            reason = next(reason for reason, holds in self._doubts.items() if holds[update])
            return Parting(update, RunCause.INCONCLUSIVE, reason)
        is_split = self.batches.is_split_otherwise[update]
        if is_split and not update:
            return Parting(update, RunCause.DATA)
        if is_split or self.batches.is_unknown[update]:
            reason = "the results differ by more than rounding, but the batches cannot be compared"
            return Parting(update, RunCause.INCONCLUSIVE, reason)
        if not update and all(self.aligned.frozen) and len(set(self.aligned.frozen)) > 1:
            return Parting(update, RunCause.WEIGHTS, "the runs began with other frozen parameters")
        return Parting(update, RunCause.VALUES)
