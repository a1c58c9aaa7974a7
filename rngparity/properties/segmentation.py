"""Streams are the same across variants that nvFuser really cut differently."""

from rngparity.core.evidence import is_recut
from rngparity.judging.contrasts import Contrast, contrast, grad_mode_pairs, judge, output_contrasts
from rngparity.judging.property import Property, needs_draws
from rngparity.judging.result import PropertyResult, Topic
from rngparity.running.trial import Trial


def needs_segments(trial: Trial) -> str | None:
    return None if trial.executor.record_segments else "the executor does not use nvFuser"


def check(trial: Trial, result: PropertyResult) -> None:
    contrasts = list(output_contrasts(trial, result))
    for pair in grad_mode_pairs(trial):
        with result.attempt():
            contrasts.append(contrast(trial, *pair))
    recut = [found for found in contrasts if _is_recut(trial, found)]
    if not recut:
        result.skips(f"nvFuser cut all {len(contrasts) + 1} variants alike")
    for found in recut:
        with result.attempt():
            judge(trial, result, found, "another cut into segments changes the random numbers")


def _is_recut(trial: Trial, found: Contrast) -> bool:
    first, second = (each.run(trial, found.seed).evidence.cuts for each in (found.first, found.second))
    return is_recut(first or (), second or ())


PROPERTY = Property("segmentation", check, Topic.STREAMS, needs=(needs_draws, needs_segments))
