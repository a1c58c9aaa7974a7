"""Telling one crash from another by its message."""

import re
from typing import Literal

from rngparity.fuzzing.cases import Case, Kind, Symptom
from rngparity.programs import Program

CRASHED = "crashed"

Culprit = Literal["executor", "simulator", "fuzzer"]

# Boilerplate, brackets, paths, and numbers other than the line of an assertion in C++.
_PARTICULARS = re.compile(
    r"please report a bug.*?/issues\.|\[[^\[\]]*\]|\{.*\}|<[^<>]*>|(?:/[\w.+-]+)+/|(?<!cpp:)\b\w*\d\w*"
)


def message_of(error: BaseException) -> str:
    """The first lines, without nvFuser's stack or Dynamo's advice."""
    text = re.split(
        r"Exception raised from|\n\s*(?:Set TORCH|from user code|While exec|Explanation)", str(error)
    )
    lines = [line.strip() for line in text[0].splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:3])}"[:600].rstrip(": ")


def signature(message: str) -> str:
    """Without the numbers, shapes and names that belong to one program."""
    return " ".join(re.sub(r"(?:#[\s,]*)+", "# ", _PARTICULARS.sub("#", message)).split())[:130]


def crash(program: Program, message: str) -> Symptom:
    return Symptom(Kind("any", CRASHED, signature(message)), Case((program,)), message)


def culprit(symptom: Symptom) -> Culprit:
    """What the simulated device does not model, and an error in the fuzzer, are not the executor's fault."""
    if symptom.kind.cause == CRASHED and re.search("simulated device|SIMULATOR_ERROR", symptom.message):
        return "simulator"
    return "fuzzer" if symptom.message.startswith("the worker process could not run it") else "executor"
