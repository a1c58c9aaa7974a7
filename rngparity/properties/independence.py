"""Distinct draws get distinct, uncorrelated streams, in every grad mode."""

from functools import partial

from rngparity.explaining.accounts import Account, account_for
from rngparity.explaining.schedules import schedulable
from rngparity.properties.dependence import agreement, eager_streams, is_the_programs_own
from rngparity.properties.tally import Tally
from rngparity.reporting.findings import Explanation, Got
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant

UNESTABLISHED = "the streams that the draws got could not be established"


def check(trial: Trial, tally: Tally) -> None:
    recording = trial.reference.recording(trial.baseline.grad)
    if len(recording.live().intersection(schedulable(recording))) < 2:
        tally.skips("fewer than two of torch's draws reach an output")
        return
    for grad in trial.modes:
        with tally.attempt():
            account = _account(trial, grad)
            if account is None:
                tally.doubts(f"{grad.value}: {UNESTABLISHED}")
            elif account.exposed is not None:
                _test_statistically(trial, tally, account)
            elif account.schedule is None or not account.schedule.merged:
                tally.holds()  # each draw has a stretch of the generator to itself
            else:
                for copy, original in account.schedule.merged:
                    _report(tally, account, "merged", original, copy, "got the same numbers")


def _account(trial: Trial, grad: Grad) -> Account | None:
    if grad is Grad.NO_GRAD and grad is not trial.baseline.grad:
        # Usually the same program as the baseline's, whose exposure is compiled already.
        base = account_for(trial, trial.baseline)
        if base and base.exposed:
            borrowed = Account(trial, Variant(grad), exposed=base.exposed)
            if borrowed.holds():
                return borrowed
    return account_for(trial, Variant(grad))


def _test_statistically(trial: Trial, tally: Tally, account: Account) -> None:
    reference, grad = trial.reference, account.variant.grad
    own = agreement(reference, account.streams)
    if own is None:
        tally.doubts(f"{grad.value}: {UNESTABLISHED}")
        return
    pairs, unsure = own.dependent_pairs(), [draw for draw in own.keys if not own.is_telling(draw)]
    eagers = agreement(reference, partial(eager_streams, reference, grad)) if pairs or unsure else None
    for a, b in pairs:
        if not is_the_programs_own(own, eagers, a, b):
            merged = own.share(a, b) > 0.99
            what = "got the same numbers" if merged else f"are correlated (agreement {own.share(a, b):+.2f})"
            _report(tally, account, "merged" if merged else "unknown", a, b, what)
    for draw in unsure:
        if eagers is not None and eagers.changes(draw) and not account.recording(reference.seed).reseeded:
            tally.doubts(f"draw {draw} changed too seldom between seeds for a test")
    tally.holds()


def _report(tally: Tally, account: Account, cause: str, a: int, b: int, what: str) -> None:
    draws = account.recording(account.trial.reference.seed).draws
    headline = f"two draws are not independent ({account.variant})"
    streams = (a, a) if cause == "merged" else (a, f"{b}, related to {a}")
    fates = tuple((Got(str(account.variant), f"stream {stream}"),) for stream in streams)
    tally.fails(headline, Explanation(cause, (draws[a], draws[b]), fates), [f"draws {a} and {b} {what}"])
