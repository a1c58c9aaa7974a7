"""Telling one crash from another by its message."""

import re
import traceback
from typing import Literal

from rngparity.fuzzing.cases import Case, Kind, Symptom
from rngparity.programs import Program

CRASHED = "crashed"

Culprit = Literal["executor", "simulator", "fuzzer"]

# Boilerplate, brackets, paths, keys, and numbers other than the line of an assertion in C++.
_PARTICULARS = re.compile(
    r"please report a bug.*?/issues\.|\[[^\[\]]*\]|\{.*\}|<[^<>]*>|(?:/[\w.+-]+)+/|(?<!cpp:)\b\w*\d\w*"
    r"|(?<=KeyError: ).*"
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


def signature(message: str) -> str:
    """Without the numbers, shapes and names that belong to one program."""
    text, separator, place = message.rpartition(" (in ") if " (in " in message else (message, "", "")
    text = re.sub(r"^.*? raised: |^InductorError: ", "", text)  # torch.compile wraps a backend's errors
    general = re.sub(r"(?:#[\s,]*)+", "# ", _PARTICULARS.sub("#", text))
    return " ".join(general.split())[:130] + separator + place


def crash(program: Program, message: str) -> Symptom:
    return Symptom(Kind("any", CRASHED, signature(message)), Case((program,)), message)


def culprit(symptom: Symptom) -> Culprit:
    """What the simulated device does not model, and an error in the fuzzer, are not the executor's fault."""
    if symptom.kind.cause == CRASHED and re.search("simulated device|SIMULATOR_ERROR", symptom.message):
        return "simulator"
    return (
        "fuzzer"
        if symptom.message.startswith(("the worker process could not run it", "a bug in rngparity"))
        else "executor"
    )
