"""Successive calls get new numbers exactly where eager's do."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from rngparity.explaining.accounts import Account, account_for
from rngparity.explaining.schedules import schedulable
from rngparity.numerics.distance import identical
from rngparity.numerics.yardstick import Verdict, yardstick
from rngparity.properties.contrast import NO_RANDOM_OUTPUT
from rngparity.properties.dependence import agreement, eager_streams, is_the_programs_own
from rngparity.properties.independence import UNESTABLISHED
from rngparity.properties.tally import Tally
from rngparity.reporting.findings import Explanation
from rngparity.running.subject import Run
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant
from rngparity.tracing.draw import Draw
from rngparity.tracing.kernels import state_bytes

FEW_CALLS, MANY_CALLS = 4, 96
"""A few show a freeze after warming up. It takes many to tell a frozen coin from a run of heads."""
_SIGMAS = 5.3  # a false alarm in about a million


def check(trial: Trial, tally: Tally) -> None:
    if not trial.reference.recording(trial.baseline.grad).random_values:
        tally.skips(NO_RANDOM_OUTPUT)
        return
    for grad in trial.modes:
        with tally.attempt():
            if _outputs_are_fresh(trial, tally, Variant(grad)) and grad is not Grad.NO_GRAD:
                _check_each_draw(trial, tally, Variant(grad))


def _repeats(runs: Sequence[Run], name: str) -> list[bool]:
    """For each call after the first, whether it gave what an earlier one gave."""
    values = [run.values.get(name) for run in runs]
    return [
        any(identical(value, old) for old in values[max(0, n - 2) : n]) for n, value in enumerate(values)
    ][1:]


def _outputs_are_fresh(trial: Trial, tally: Tally, variant: Variant) -> bool:
    reference, seed = trial.reference, trial.reference.seed
    recording, stick = reference.recording(variant.grad), yardstick(reference, variant.grad)

    def both(count: int) -> tuple[list[Run], list[Run]]:
        return reference.in_a_row(variant.grad, seed, count), trial.in_a_row(variant, seed, count)

    eager, own = both(FEW_CALLS)
    for name in recording.random_values:
        involved = tuple(d for d in recording.draws if d.index in recording.sources[name] or not d.is_torchs)
        if _repeats(eager, name) == _repeats(own, name):
            continue
        if all(_repeats(eager, name)) and recording.reseeded:
            comparison = stick.compare(own[0].values, own[-1].values, seed, [name])
            if comparison.verdict is Verdict.DIFFERENT:
                headline = f"successive calls get new numbers where eager's repeat ({variant})"
                tally.fails(headline, Explanation("redrawn", involved), comparison.details)
                return False
            continue
        expected, observed = (sum(_repeats(runs, name)) for runs in both(MANY_CALLS))
        if observed - expected > _SIGMAS * math.sqrt(max(1, min(observed + expected, MANY_CALLS / 2))):
            details = [
                f"{name} repeats in {observed} of {MANY_CALLS - 1} later calls, and in eager in {expected}"
            ]
            tally.fails(
                f"successive calls repeat their numbers ({variant})", Explanation("frozen", involved), details
            )
            return False
        if observed > expected + 2 and (expected == 0 or observed == MANY_CALLS - 1):
            tally.doubts(
                f"{name} repeats in {observed} of {MANY_CALLS - 1} calls, which chance could explain"
            )
    if eager[1].moved("python") and not own[1].moved("python") and "python" not in recording.reseeded:
        draws = tuple(draw for draw in recording.draws if draw.generator == "python")
        details = ["Python's generator does not move in the second call"]
        tally.fails(
            f"successive calls repeat their numbers ({variant})", Explanation("frozen", draws), details
        )
        return False
    tally.holds()
    return True


def _check_each_draw(trial: Trial, tally: Tally, variant: Variant) -> None:
    """New outputs do not show that every draw behind them is new."""
    reference, seed = trial.reference, trial.reference.seed
    recording = reference.recording(variant.grad)
    if not recording.live().intersection(schedulable(recording)):
        return
    account = account_for(trial, variant)
    if account is None and len(recording.draws) == 1:
        return  # the outputs have shown it
    if account is None or account.streams(seed, 1) is None:
        tally.doubts(f"{variant}: the outputs are new, but {UNESTABLISHED}")
    elif not _moves_on(account):
        _test_statistically(trial, tally, account)


def _moves_on(account: Account) -> bool:
    """Whether the second call is known to start beyond all that the first took from the generator."""
    reference, seed = account.trial.reference, account.trial.reference.seed
    first, recording = account.observed(seed), account.recording(seed)
    if account.is_eagers and first.after == reference.run(account.variant.grad, seed).after:
        return True
    if account.schedule is None:
        return False
    with reference.subject.starting(first.start):
        _, used = account.schedule.draw(recording)
    with reference.subject.starting(account.observed(seed, 1).start):
        generators = [recording.kernels[index].kernel.generator for index, _ in account.schedule.slots]
        return used.isdisjoint(map(state_bytes, generators))


def _of_two_calls(
    streams: Callable[[int, int], dict[int, Tensor] | None],
) -> Callable[[int], dict[tuple[int, int], Tensor] | None]:
    def at(seed: int) -> dict[tuple[int, int], Tensor] | None:
        calls = [streams(seed, nth) for nth in (0, 1)]
        if calls[0] is None or calls[1] is None:
            return None
        return {
            (nth, draw): stream for nth, each in enumerate(calls) for draw, stream in (each or {}).items()
        }

    return at


def _test_statistically(trial: Trial, tally: Tally, account: Account) -> None:
    reference, grad = trial.reference, account.variant.grad
    own = agreement(reference, _of_two_calls(account.streams))
    if own is None:
        tally.doubts(f"{grad.value}: the outputs are new, but {UNESTABLISHED}")
        return
    pairs = [(a, b) for a, b in own.dependent_pairs() if a[0] != b[0]]
    constant = [key for key in own.keys if not own.changes(key)]
    if not pairs and not constant:
        return
    eagers = agreement(reference, _of_two_calls(lambda seed, nth: eager_streams(reference, grad, seed, nth)))
    draws: list[Draw] = account.recording(reference.seed).draws
    stale = {
        b[1]: f"related to draw {a[1]} of the call before (agreement {own.share(a, b):+.2f})"
        for a, b in pairs
        if not is_the_programs_own(own, eagers, a, b)
    }
    stale |= {key[1]: "the same for every seed" for key in constant if eagers and eagers.is_telling(key)}
    if stale:
        fates = tuple((fate,) for fate in stale.values())
        explanation = Explanation("frozen", tuple(draws[index] for index in stale), fates)
        tally.fails(f"a draw reuses numbers in successive calls ({account.variant})", explanation)
