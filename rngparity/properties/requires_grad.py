"""Streams are the same with and without `requires_grad`, and under `no_grad`."""

from rngparity.explaining.causes import Side
from rngparity.properties.contrast import contrast, judge
from rngparity.properties.tally import Tally
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant


def pairs(trial: Trial) -> list[tuple[Side, Side]]:
    if not trial.reference.subject.differentiable(0):
        return []
    base = Side(trial.baseline.grad.value, trial.baseline)
    return [(base, Side(grad.value, Variant(grad))) for grad in trial.modes[1:]]


def check(trial: Trial, tally: Tally) -> None:
    for grad, error in trial.reference.refusals.items():
        tally.skips(f"eager cannot run the function {grad.value}: {error}")
    if not trial.executor.traits.has_autograd:
        tally.skips("the executor has no autograd")
    elif not trial.reference.subject.differentiable(0):
        tally.skips("there is no float input or parameter")
    for base, other in pairs(trial):
        for call in range(len(trial.reference.subject.inputs)):
            with tally.attempt():
                found = contrast(trial, base, other, call)
                if not found.names and trial.reference.recording(base.variant.grad, call).random_values:
                    tally.skips(f"eager's own outputs are different {other.label}")
                    continue
                culprit = "requires_grad" if other.variant.grad is Grad.ON else "no_grad"
                judge(trial, tally, found, f"{culprit} changes the random numbers")
