"""Streams are the same whichever outputs are returned, and when draws or intermediates are returned too."""

from rngparity.judging.contrasts import exposed_variants, judge, output_contrasts, output_selections
from rngparity.judging.property import Property, needs_draws, needs_random_output
from rngparity.judging.result import PropertyResult, Topic
from rngparity.running.trial import Trial


def check(trial: Trial, result: PropertyResult) -> None:
    if not output_selections(trial) and not exposed_variants(trial):
        result.skips("there is one output, and none of torch's draws to return beside it")
    for found in output_contrasts(trial, result):
        with result.attempt():
            judge(trial, result, found, "the choice of outputs changes the random numbers")


PROPERTY = Property("outputs", check, Topic.STREAMS, needs=(needs_draws, needs_random_output))
