"""Streams are the same across variants that nvFuser really cut differently."""

from rngparity.backends.nvfuser_segments import is_recut
from rngparity.properties import outputs, requires_grad
from rngparity.properties.contrast import Contrast, contrast, judge
from rngparity.properties.tally import Tally
from rngparity.running.trial import Trial


def check(trial: Trial, tally: Tally) -> None:
    if not trial.executor.traits.segments:
        tally.skips("the executor does not use nvFuser")
        return
    contrasts = list(outputs.contrasts(trial, tally))
    for pair in requires_grad.pairs(trial):
        with tally.attempt():
            contrasts.append(contrast(trial, *pair))
    recut = [found for found in contrasts if _is_recut(trial, found)]
    if not recut:
        tally.skips(f"nvFuser cut all {len(contrasts) + 1} variants alike")
    for found in recut:
        with tally.attempt():
            judge(trial, tally, found, "another cut into segments changes the random numbers")


def _is_recut(trial: Trial, found: Contrast) -> bool:
    return is_recut(
        *(side.run(trial, found.seed).evidence.cuts or () for side in (found.first, found.second))
    )
