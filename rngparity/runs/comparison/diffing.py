"""`diff`."""

from collections.abc import Iterator
from dataclasses import replace
from os import PathLike

import numpy as np
import torch

from rngparity.core.errors import UsageError
from rngparity.core.wording import count
from rngparity.runs.comparison import explaining
from rngparity.runs.comparison.alignment import align
from rngparity.runs.comparison.difference import Difference
from rngparity.runs.comparison.parting import RankComparison, RunCause
from rngparity.runs.format.reading import RunRecord, read_record


def diff(
    a: str | PathLike[str], b: str | PathLike[str], *, precision: torch.dtype | None = None
) -> Difference:
    """The first step at which two recorded runs differ by more than rounding, and the cause.

    Args:
        a: A directory that `record` made.
        b: Another. Either run may have been resumed from a checkpoint of the other.
        precision: The dtype that the runs compute in, if both hide it inside compiled code.
    """
    if precision is not None and not (isinstance(precision, torch.dtype) and precision.is_floating_point):
        raise UsageError(
            f"precision must be a float dtype such as torch.bfloat16, or None, not {precision!r}"
        )
    runs = read_record(a), read_record(b)
    with np.errstate(all="ignore"):  # the sketches of a run that has overflowed are not finite
        difference = _compare(runs, 0.0 if precision is None else torch.finfo(precision).eps)
    difference = replace(difference, notes=(*difference.notes, *runs[0].notes(), *runs[1].notes()))
    return _with_spawned(difference, runs, precision) if difference.ok else difference


def _with_spawned(
    own: Difference, runs: tuple[RunRecord, RunRecord], precision: torch.dtype | None
) -> Difference:
    """A script's own steps may be a mere warm-up for those of the processes that it spawns."""
    a, b = (run.spawned for run in runs)
    if len(a) != len(b):
        names = ", ".join(map(str, a + b))
        return _undecided(runs, f"their own steps agree, but they spawned other numbers of runs: {names}")
    for paths in zip(a, b, strict=True):
        inner = diff(*paths, precision=precision)
        if not inner.ok:  # it has no command, as that would stop at the script's own step of that number
            note = f"These are the steps of spawned processes, in {paths[0]} and {paths[1]}."
            return replace(inner, command=None, notes=(note, *inner.notes))
        note = f"In the spawned processes of {paths[0]}, {inner.headline}."
        if own.cause is RunCause.IDENTICAL and inner.cause is RunCause.ROUNDING:
            own = replace(own, cause=inner.cause, explanation=inner.explanation)
        own = replace(own, notes=(*own.notes, note, *inner.notes))
    return own


def _undecided(runs: tuple[RunRecord, RunRecord], reason: str) -> Difference:
    return Difference(_paths(runs), RunCause.INCONCLUSIVE, "the runs cannot be compared", reason)


def _paths(runs: tuple[RunRecord, RunRecord]) -> tuple[str, str]:
    return str(runs[0].path), str(runs[1].path)


def _compare(runs: tuple[RunRecord, RunRecord], epsilon: float) -> Difference:
    a, b = runs
    if a.world_size != b.world_size:
        return _undecided(runs, f"one has {count(a.world_size, 'rank')}, and the other {b.world_size}")
    aligned = {rank: align(a.ranks[rank], b.ranks[rank]) for rank in a.ranks if rank in b.ranks}
    comparisons = {
        rank: RankComparison(each, epsilon, a.world_size > 1) for rank, each in aligned.items() if len(each.a)
    }
    partings = [
        (int(each.aligned.steps[each.parting.update]), list(RunCause).index(each.parting.cause), rank)
        for rank, each in comparisons.items()
        if each.parting is not None
    ]
    if partings:
        step, _, rank = min(partings)
        return _described(runs, comparisons, rank, step)
    if missing := a.missing_ranks or b.missing_ranks:
        return _undecided(runs, missing)
    if len(comparisons) < a.world_size:
        empty = [run.path for run in runs if not all(len(each.rows) for each in run.ranks.values())]
        return _undecided(runs, f"{empty[0]} holds no step" if empty else "they have no step in common")
    inexact = (rank for rank, each in comparisons.items() if not explaining.is_identical(each))
    agreed = _described(runs, comparisons, next(inexact, 0), None)
    return min(_cut_short(runs, comparisons), key=lambda each: each.step or 0, default=agreed)


def _cut_short(
    runs: tuple[RunRecord, RunRecord], comparisons: dict[int, RankComparison]
) -> Iterator[Difference]:
    """A run that stalled, or broke off and was not resumed, has not done what the other did."""
    for rank, comparison in comparisons.items():
        aligned = comparison.aligned
        for own, other in (0, 1), (1, 0):
            shorter, longer = runs[own].ranks[rank], runs[other].ranks[rank]
            end = aligned.skipped[other] + len(aligned.steps)
            if not len(rest := longer.rows[end:]):
                continue
            has_stalled = (
                shorter.unfinished_calls - longer.unfinished_calls > rest["calls"][0]
                or shorter.overflows[-1] > longer.overflows[end]
            )
            if has_stalled or (shorter.early_end and not aligned.skipped[own]):
                how = (
                    "made more passes but no update, as when it skips overflows"
                    if has_stalled
                    else "broke off"
                )
                last = (aligned.a, aligned.b)[other][-1]
                step = int(aligned.steps[-1] + rest["step"][0] - last["step"])
                agreed = _described(runs, comparisons, rank, None)
                yield replace(
                    agreed,
                    cause=RunCause.INCONCLUSIVE,
                    headline=f"{agreed.headline}; nothing is decided from step {step} on",
                    explanation=f"{runs[own].path} {how}, and {runs[other].path} went on",
                    step=step,
                    rank=rank,
                )


def _described(
    runs: tuple[RunRecord, RunRecord], comparisons: dict[int, RankComparison], rank: int, step: int | None
) -> Difference:
    comparison = comparisons[rank]
    steps, parting = comparison.aligned.steps, comparison.parting
    exact = all(
        explaining.is_identical(
            each, None if step is None else int(np.searchsorted(each.aligned.steps, step))
        )
        for each in comparisons.values()
    )
    where = f" on rank {rank}" if runs[0].world_size > 1 else ""
    agreed = Difference(
        _paths(runs),
        RunCause.IDENTICAL if exact else RunCause.ROUNDING,
        explaining.headline(comparison, exact, where),
        "every fingerprint of the results is equal" if exact else explaining.rounding_summary(comparison),
        compared=(int(steps[0]), int(steps[-1])),
        notes=(*explaining.notes(comparison), *_uncompared(runs, comparison, rank)),
        comparison=comparison,
    )
    if parting is None:
        return agreed
    explanation, mend = explaining.explanation_and_mend(comparison, parting)
    is_in_step = parting.cause in (RunCause.STREAMS, RunCause.VALUES, RunCause.INCONCLUSIVE)
    return replace(
        agreed,
        cause=parting.cause,
        explanation=explanation,
        step=step,
        rank=rank,
        evidence=explaining.evidence(comparison, parting),
        mend=mend,
        command=explaining.step_command(comparison, parting, runs) if is_in_step else None,
    )


def _uncompared(runs: tuple[RunRecord, RunRecord], comparison: RankComparison, rank: int) -> Iterator[str]:
    aligned = comparison.aligned
    for run, other, skipped in zip(runs, runs[::-1], aligned.skipped, strict=True):
        if skipped and comparison.parting is None:
            yield f"{other.path} was resumed at step {aligned.steps[0]}."
        if (rest := len(run.ranks[rank].rows) - skipped - len(aligned.steps)) and comparison.parting is None:
            yield f"{run.path} goes on for {count(rest, 'update')} more, which {other.path} lacks."
