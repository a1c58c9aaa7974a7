"""Streams are the same across variants that nvFuser really cut differently."""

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
    """One kernel that has lost an unused draw is still one kernel: only a moved boundary counts."""
    cuts = [side.run(trial, found.seed).evidence.cuts or () for side in (found.first, found.second)]
    first, second = ([segment for fusion in cut for segment in fusion] for cut in cuts)
    if [segment.scheduler for segment in first] != [segment.scheduler for segment in second]:
        return max(len(first), len(second)) > 1
    shifts = {(a.draws > b.draws) - (a.draws < b.draws) for a, b in zip(first, second, strict=True)}
    return shifts >= {1, -1}
