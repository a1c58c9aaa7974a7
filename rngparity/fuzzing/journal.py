"""A campaign's directory. Each file is replaced whole, so an interrupt leaves none half written."""

import json
import platform
from pathlib import Path

from rngparity.core.errors import UsageError
from rngparity.fuzzing.faults import Fault
from rngparity.fuzzing.pool import is_simulated
from rngparity.fuzzing.results import Results, versions
from rngparity.fuzzing.scripts import with_heading
from rngparity.simulator import DEVICE_NAME

SUMMARY = "summary.json"


class Journal:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def write_summary(self, results: Results) -> None:
        self._write(SUMMARY, json.dumps(results.to_dict(), indent=2) + "\n")

    def write_script(self, fault: Fault, script: str) -> None:
        self._write(f"{fault.name}.py", with_heading(script, "\n".join(_heading(fault))))

    def remove_script(self, fault: Fault) -> None:
        (self.directory / f"{fault.name}.py").unlink(missing_ok=True)

    def _write(self, name: str, text: str) -> None:
        draft = self.directory / f".{name}.part"
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            draft.write_text(text, encoding="utf-8")
            draft.replace(self.directory / name)
        except OSError as error:
            raise UsageError(f"cannot write to {self.directory}: {error.strerror}") from error


def _heading(fault: Fault) -> list[str]:
    installed = [f"{name} {version}" for name, version in versions().items()]
    lines = [
        fault.title,
        "",
        fault.symptom.message,
        "",
        ", ".join([*installed, f"Python {platform.python_version()}"]),
    ]
    if is_simulated(fault.target.device):
        lines.append(f"Seen on a {DEVICE_NAME}, not on a GPU. Without one: rngparity simulate THIS_FILE")
    if known := fault.known_as:
        lines.append(f"Known as {known.name}" + f": {known.report}" * bool(known.report))
    if fault.script_fails is None:
        lines.append("This script has not been run.")
    elif not fault.script_fails:
        lines.append("This script did NOT fail when it was run, although the fuzzer's own run of it did.")
    return lines
