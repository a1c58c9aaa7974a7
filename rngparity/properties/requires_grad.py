"""Streams are the same with and without `requires_grad`, and under `no_grad`."""

from rngparity.judging.contrasts import contrast, grad_mode_pairs, judge
from rngparity.judging.property import Property, needs_autograd, needs_draws
from rngparity.judging.result import PropertyResult, Topic
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad


def check(trial: Trial, result: PropertyResult) -> None:
    for grad, error in trial.reference.refusals.items():
        result.skips(f"eager cannot run the function {grad.value}: {error}")
    if not trial.reference.subject.differentiable(0):
        result.skips("there is no float input or parameter")
    for base, other in grad_mode_pairs(trial):
        for call in range(len(trial.reference.subject.inputs)):
            with result.attempt():
                found = contrast(trial, base, other, call)
                if not found.names and trial.reference.recording(base.variant.grad, call).random_values:
                    result.skips(f"eager's own outputs are different {other.label}")
                    continue
                culprit = "requires_grad" if other.variant.grad is Grad.ON else "no_grad"
                judge(trial, result, found, f"{culprit} changes the random numbers")


PROPERTY = Property("requires_grad", check, Topic.STREAMS, needs=(needs_draws, needs_autograd))
