"""A team's own list of accepted findings, as a TOML file."""

import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import tomlkit

from rngparity.core.errors import UsageError
from rngparity.core.verdicts import Cause
from rngparity.report.findings import CAUSES, Finding
from rngparity.report.matching import ANY_PROPERTY, Pattern

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Acceptance:
    """One entry. It names no line numbers, so that it outlives edits to the model.

    Attributes:
        property: "any" will do for a crash, which shows in all of them.
        program: The name of the function, or of the module's class. Without it, every program.
        op: The finding must involve a draw of this op.
        message: The finding or crash must hold this text.
    """

    executor: str
    property: str
    cause: str
    program: str | None = None
    op: str | None = None
    message: str = ""
    reason: str = ""

    @cached_property
    def pattern(self) -> Pattern:
        programs, message = None if self.program is None else [self.program], re.escape(self.message)
        return Pattern([self.executor], [self.property], self.cause, programs, self.op, message)


def read_accepted(path: str | PathLike[str], properties: Sequence[str]) -> list[Acceptance]:
    """`properties` are all those that an entry may name."""
    try:
        document = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}") from error
    entries = document.pop("accepted", [])
    if document or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f"{path} must hold only entries that each begin with [[accepted]]")
    for number, entry in enumerate(entries, 1):
        if mistake := _mistake_in(entry, properties):
            raise UsageError(f"{path}, entry {number}: {mistake}")
    return [Acceptance(**entry) for entry in entries]


def _mistake_in(entry: dict[str, Any], properties: Sequence[str]) -> str | None:
    required = {field.name: field.default is MISSING for field in fields(Acceptance)}
    for key in (*entry, *required):
        if key not in required:
            return f"there is no key {key!r}, only {', '.join(required)}"
        if not isinstance(entry.get(key, None if required[key] else ""), str):
            return f"{key} must be given, as a string"
    if entry["cause"] not in CAUSES:
        return f"there is no cause {entry['cause']!r}, only {', '.join(CAUSES)}"
    is_any_crash = (entry["property"], entry["cause"]) == (ANY_PROPERTY, Cause.CRASHED)
    if entry["property"] not in properties and not is_any_crash:
        return f"there is no property {entry['property']!r}, only {', '.join(properties)}"
    if entry["cause"] in (Cause.CRASHED, Cause.UNKNOWN) and not entry.get("message"):
        return f"the cause {entry['cause']!r} fits any new fault too, so it needs a message to match"
    return None


def add_accepted(path: Path, program: str, findings: Iterable[Finding]) -> None:
    """Add an entry for each finding that has a cause. What the file holds stays, its comments too."""
    kinds = dict.fromkeys((f.executor, f.property, f.cause) for f in findings if f.cause is not Cause.UNKNOWN)
    path = path.resolve()
    draft = path.with_name(f".{path.name}.new")  # a full disk must not cut the list short
    try:
        path.open("a").close()  # a file that is read-only stays as it is
        if not kinds:
            return
        document = tomlkit.parse((path.read_text(encoding="utf-8-sig").rstrip() + "\n").lstrip())
        newline = "\r\n" if b"\r\n" in path.read_bytes() else "\n"
        entries = document.setdefault("accepted", tomlkit.aot())
        for executor, name, cause in kinds:
            entry = {"executor": executor, "property": name, "cause": cause.value, "program": program}
            entries.append(entry | {"reason": ""})
        draft.write_text(document.as_string(), encoding="utf-8", newline=newline)
        shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
