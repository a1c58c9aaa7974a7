"""A program, or two variants of one, and what can be wrong with it."""

import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rngparity.core.verdicts import Cause, Word
from rngparity.programs import Program
from rngparity.report.matching import ANY_PROPERTY
from rngparity.simulator.errors import SimulatorError

Change = Literal["requires_grad", "output order", "marked outputs", "forced boundary"]


@dataclass(frozen=True)
class FuzzCase:
    """One program, or two that have the same steps."""

    programs: tuple[Program, ...]

    @property
    def first(self) -> Program:
        return self.programs[0]

    def edited(self, edit: Callable[[Program], Program]) -> "FuzzCase":
        return FuzzCase(tuple(map(edit, self.programs)))


class Wrong(Word):
    """What is wrong in a fault of the arithmetic. `UNSCREENED` is whatever the screen had not seen."""

    TYPES = "types"
    OUTPUTS = "outputs"
    GRADIENTS = "gradients"
    UNSCREENED = "by the values property"


class Culprit(Word):
    EXECUTOR = "executor"
    SIMULATOR = "simulator"
    FUZZER = "fuzzer"


class FaultKey(NamedTuple):
    """What duplicates have in common. `detail` parts the faults that share a property and a cause."""

    property: str
    cause: Cause
    detail: Wrong | str = ""


@dataclass(frozen=True)
class Symptom:
    """One finding or crash, in one case.

    Attributes:
        draws: The values of those involved.
        streams: Where a script needs them, the numbers of each live draw, as nested lists.
        is_fatal: The worker died or hung.
    """

    kind: FaultKey
    case: FuzzCase
    message: str
    draws: tuple[int, ...] = ()
    streams: Mapping[int, Any] = field(default_factory=dict)
    culprit: Culprit = Culprit.EXECUTOR
    is_fatal: bool = False


def change(first: Program, second: Program) -> Change:
    if first.inputs != second.inputs:
        return "requires_grad"
    if first.outputs == second.outputs:
        return "forced boundary"
    return "output order" if set(first.outputs) == set(second.outputs) else "marked outputs"


def shared_outputs(first: Program, second: Program) -> list[int]:
    return [value for value in first.outputs if value in second.outputs]


def are_comparable(first: Program, second: Program) -> bool:
    """Whether they have an output in common, and a difference between them has one thing to blame."""
    changes = first.inputs != second.inputs, first.outputs != second.outputs, first.cuts != second.cuts
    return sum(changes) == 1 and bool(shared_outputs(first, second))


def crash(program: Program, message: str, culprit: Culprit, *, is_fatal: bool = False) -> Symptom:
    kind = FaultKey(ANY_PROPERTY, Cause.CRASHED, signature(message))
    return Symptom(kind, FuzzCase((program,)), message, culprit=culprit, is_fatal=is_fatal)


def is_the_simulators(error: BaseException) -> bool:
    """Whether the simulated device lacked something. Its C library can say so only in CUDA's error string."""
    return isinstance(error, SimulatorError) or bool(
        re.search("simulated device|SIMULATOR_ERROR", str(error))
    )


def message_of(error: BaseException) -> str:
    """The first lines, without nvFuser's stack or Dynamo's advice, and the function that raised it."""
    text = re.split(
        r"Exception raised from|\n\s*(?:Set TORCH|from user code|While exec|Explanation)", str(error)
    )
    lines = [line.strip() for line in text[0].splitlines() if line.strip()]
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    installed = [code.co_name for code in frames if "-packages" in code.co_filename]
    place = f" (in {installed[-1]})" if installed else ""
    return f"{type(error).__name__}: {' '.join(lines[:3])}"[:600].rstrip(": ") + place


# Boilerplate, brackets, paths, keys, and numbers other than the line of an assertion in C++.
_PARTICULARS = re.compile(
    r"please report a bug.*?/issues\.|\[[^\[\]]*\]|\{.*\}|<[^<>]*>|(?:/[\w.+-]+)+/|(?<!cpp:)\b\w*\d\w*"
    r"|(?<=KeyError: ).*"
)


def signature(message: str) -> str:
    """A crash's message without the numbers, shapes and names that belong to one program."""
    text, separator, place = message.rpartition(" (in ") if " (in " in message else (message, "", "")
    text = re.sub(r"^.*? raised: |^InductorError: ", "", text)  # torch.compile wraps a backend's errors
    general = re.sub(r"(?:#[\s,]*)+", "# ", _PARTICULARS.sub("#", text))
    return " ".join(general.split())[:130] + separator + place
