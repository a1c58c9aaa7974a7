"""The `eager` property of an executor that is pinned to Philox streams: it equals pinned eager."""

from rngparity.backends import pytorch
from rngparity.numerics.yardstick import Verdict, yardstick
from rngparity.pinning.executors import pinned
from rngparity.properties.contrast import NO_RANDOM_OUTPUT
from rngparity.properties.tally import Tally
from rngparity.reporting.findings import Explanation
from rngparity.running.trial import Trial
from rngparity.running.variants import Variant


def check(trial: Trial, tally: Tally) -> None:
    standard = Trial(trial.reference, pinned(pytorch.eager("pinned eager"), "philox"))
    for grad in trial.modes:
        for call in range(len(trial.reference.subject.inputs)):
            with tally.attempt():
                _compare(trial, standard, tally, Variant(grad), call)


def _compare(trial: Trial, standard: Trial, tally: Tally, variant: Variant, call: int) -> None:
    reference = trial.reference
    recording, stick = reference.recording(variant.grad, call), yardstick(reference, variant.grad, call)
    headline = f"the random numbers are not those of pinned eager ({variant})"
    explanation = Explanation("unknown", tuple(recording.draws))
    for seed in reference.seeds:
        expected, observed = standard.run(variant, seed, call), trial.run(variant, seed, call)
        comparison = stick.compare(expected.values, observed.values, seed, recording.random_values)
        strayed = observed.ends_unlike(expected)
        if comparison.verdict is Verdict.DIFFERENT or strayed:
            ends = [f"the {name} generator does not end where pinned eager leaves it" for name in strayed]
            tally.fails(headline, explanation, [*comparison.details, *ends], seed)
            return
        if comparison.verdict is Verdict.UNDECIDED:
            tally.doubts(f"{comparison.details[0]}; rounding could do that, and so could another stream")
            return
    if not recording.random_values:
        tally.skips(NO_RANDOM_OUTPUT)
    else:
        tally.holds("held to eager pinned to the same Philox streams")
