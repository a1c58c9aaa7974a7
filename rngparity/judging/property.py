"""What a property is, and the needs that several have."""

from collections.abc import Callable
from dataclasses import dataclass

from rngparity.core.wording import describe
from rngparity.judging.result import PropertyResult, Topic
from rngparity.running.trial import Trial

Need = Callable[[Trial], str | None]
"""Says why a property does not apply, or gives None if it does. It must not run the executor."""

NO_RANDOM_OUTPUT = "no draw reaches an output"


@dataclass(frozen=True)
class Property:
    """One promise, which is checked for each executor.

    Attributes:
        check: Gets runs from the trial, and enters what they show in the result.
        needs: The first that is not met makes it `skipped`, with that reason.
        if_eager_fails: Takes the place of `check` for a program that raises in eager, which is else skipped.
    """

    name: str
    check: Callable[[Trial, PropertyResult], None]
    topic: Topic
    needs: tuple[Need, ...]
    if_eager_fails: Callable[[Trial, PropertyResult], None] | None = None

    def reason_to_skip(self, trial: Trial) -> str | None:
        failure = trial.reference.failure
        if failure is not None and self.if_eager_fails is None:
            return f"the function fails in eager PyTorch: {describe(failure)}"
        return next(filter(None, (need(trial) for need in self.needs)), None)

    def judge(self, trial: Trial, result: PropertyResult) -> None:
        with result.attempt():
            if reason := self.reason_to_skip(trial):
                result.skips(reason)
            elif trial.reference.failure is not None and self.if_eager_fails is not None:
                self.if_eager_fails(trial, result)
            else:
                self.check(trial, result)


def needs_draws(trial: Trial) -> str | None:
    reference = trial.reference
    calls = range(len(reference.subject.inputs))
    has_draws = any(reference.recording(grad, call).draws for grad in reference.modes for call in calls)
    return None if has_draws else "the function makes no random draws"


def needs_random_output(trial: Trial) -> str | None:
    return None if trial.reference.recording(trial.baseline.grad).random_values else NO_RANDOM_OUTPUT


def needs_compiler(trial: Trial) -> str | None:
    return "it is the reference" if trial.executor.is_reference else None


def needs_autograd(trial: Trial) -> str | None:
    return None if trial.executor.has_autograd else "the executor has no autograd"
