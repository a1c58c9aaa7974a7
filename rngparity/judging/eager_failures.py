"""Programs that raise in eager."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rngparity.core.blame import Raised
from rngparity.core.verdicts import Cause
from rngparity.core.wording import describe
from rngparity.judging.result import PropertyResult
from rngparity.report.findings import Explanation
from rngparity.running.reference import Reference
from rngparity.running.subject import Conditions
from rngparity.running.trial import Crash, Trial


@dataclass(frozen=True)
class Refusal:
    """What eager raises, and on which call's inputs.

    Attributes:
        about_values: It is the data that eager objects to, and not shapes, dtypes or the program's text.
    """

    call: int
    error: str
    about_values: bool


class _DataWatcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.mattered = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = op(*args, **(kwargs or {}))
        except Exception:
            self.mattered = False
            with suppress(Exception):
                args, kwargs = tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs or {}))
                op(*args, **kwargs)
                self.mattered = True  # without the data, the op has no objection
            raise
        self.mattered |= isinstance(result, bool | int | float)  # Python has read a value
        return result


def refusal_of(reference: Reference) -> Refusal:
    """What a reference with a `failure` raises. It is found once for all executors."""
    return reference.memo(refusal_of, lambda: _watch_refusal(reference))


def _watch_refusal(reference: Reference) -> Refusal:
    assert reference.failure is not None
    for call in range(len(reference.subject.inputs)):
        watcher = _DataWatcher()
        try:
            reference.run_under(reference.seed, Conditions(reference.base, call), lambda: watcher)  # noqa: B023
        except Raised as error:
            return Refusal(call, str(error), watcher.mattered)
    return Refusal(0, describe(reference.failure), False)


def check_raises_too(trial: Trial, result: PropertyResult) -> None:
    """An executor that returns a result where eager raises is at fault."""
    refusal = refusal_of(trial.reference)
    try:
        run = trial.run(trial.baseline, trial.reference.seed, refusal.call)
    except Crash as crash:
        too = "so does the executor" if crash.error == refusal.error else f"the executor raises {crash.error}"
        result.doubts(f"there are no values to compare: eager raises {refusal.error}; {too}")
    else:
        details = [f"eager raises {refusal.error}", f"the executor returns {', '.join(run.values) or 'None'}"]
        if refusal.call:
            details.append(f"seen with the inputs of call {refusal.call}")
        result.fails("an exception that eager raises is not raised", Explanation(Cause.MISCOMPILED), details)
