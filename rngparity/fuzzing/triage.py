"""From symptoms to distinct faults: group, shrink, and write a script that is seen to fail."""

import json
import platform
from collections.abc import Callable
from itertools import chain
from pathlib import Path

from rngparity.core.errors import UsageError
from rngparity.core.verdicts import Cause
from rngparity.fuzzing import shrinking
from rngparity.fuzzing.examining import VAGUE_CAUSES, Examination
from rngparity.fuzzing.jobs import Examine, RunScript, ScriptFailure
from rngparity.fuzzing.pool import JobFailure, Task, is_simulated
from rngparity.fuzzing.results import Fault, Results, versions
from rngparity.fuzzing.scripts import scripts, through_check, with_heading
from rngparity.fuzzing.symptoms import Culprit, FaultKey, FuzzCase, Symptom, Wrong, crash, signature
from rngparity.fuzzing.targets import Target
from rngparity.simulator import DEVICE_NAME

MOST_TRIALS = 80
MOST_DEATHS = 12
"""Of workers, while one fault is shrunk. Each costs a new process, and a hang the whole timeout too."""


def examined(job: Examine) -> Task[Examination]:
    result: Examination | JobFailure = yield job
    if isinstance(result, Examination):
        return result
    culprit = Culprit.EXECUTOR if result.is_fatal else Culprit.FUZZER
    variant = result.variant or job.variants[0]
    return Examination([crash(variant, result.message, culprit, is_fatal=result.is_fatal)])


class Triage:
    """Keeps a campaign's faults, and its directory. Files are replaced whole, so an interrupt spoils none.

    Attributes:
        has_time: Once it says no, a fault is written up as far as it has been shrunk.
    """

    def __init__(self, results: Results, directory: Path, has_time: Callable[[], bool]) -> None:
        self._results, self._directory, self.has_time = results, directory, has_time

    def write_summary(self) -> None:
        self._replace("summary.json", json.dumps(self._results.to_dict(), indent=2) + "\n")

    def note(self, target: Target, symptom: Symptom, number: int, seed: int) -> Task[None] | None:
        """Count a duplicate, or write a new fault down at once. Returns the work that is left, if any."""
        alike = self._alike(target, symptom.kind)
        if symptom.kind.cause in VAGUE_CAUSES:
            present = shrinking.features(symptom.case)
            alike = [fault for fault in alike if shrinking.features(fault.symptom.case) <= present]
        fault = Fault(target, symptom, number, seed)
        if not alike:
            self._open(fault)
            return self._work_up(fault)
        alike[0].programs += 1
        return self._look_behind(fault, alike) if symptom.kind.cause in VAGUE_CAUSES else None

    def _alike(self, target: Target, kind: FaultKey) -> list[Fault]:
        return [f for f in self._results.faults if f.target == target and f.symptom.kind == kind]

    def _open(self, fault: Fault) -> None:
        self._results.faults.append(fault)
        self._write(fault)

    def _write(self, fault: Fault, script: str | None = None) -> None:
        script = script or _scripts(fault)[0]
        self._replace(f"{fault.name}.py", with_heading(script, "\n".join(_heading(fault))))
        self.write_summary()

    def _replace(self, name: str, text: str) -> None:
        draft = self._directory / f".{name}.part"
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            draft.write_text(text, encoding="utf-8")
            draft.replace(self._directory / name)
        except OSError as error:
            raise UsageError(f"cannot write to {self._directory}: {error.strerror}") from error

    def _look_behind(self, fault: Fault, suspects: list[Fault]) -> Task[None]:
        """Look for another fault: one that remains when what the earlier faults need is taken out."""
        case: FuzzCase | None = fault.symptom.case
        for suspect in suspects:
            needed = shrinking.features(suspect.symptom.case)
            if case and needed <= shrinking.features(case):
                case = shrinking.without(case, needed)
        if case and self.has_time() and (symptom := (yield from self._symptom_of(fault, case))):
            fault.symptom = symptom
            self._open(fault)
            yield from self._work_up(fault)

    def _work_up(self, fault: Fault) -> Task[None]:
        if fault.symptom.culprit is Culprit.EXECUTOR:
            yield from self._shrink(fault)
        kind, shape = fault.symptom.kind, shrinking.features(fault.symptom.case)
        for other in self._alike(fault.target, kind):
            is_written_up = other is not fault and other.script_fails is not None
            if is_written_up and shrinking.features(other.symptom.case) == shape:
                other.programs += fault.programs
                self._results.faults.remove(fault)
                (self._directory / f"{fault.name}.py").unlink(missing_ok=True)
                return
        for script in _scripts(fault):
            fault.script_fails = _is_expected((yield RunScript(fault.target, script)), kind)
            if fault.script_fails:
                break
        self._write(fault, script)

    def _shrink(self, fault: Fault) -> Task[None]:
        tried: set[FuzzCase] = set()
        start, most = 0, MOST_DEATHS if fault.symptom.is_fatal else MOST_TRIALS
        while True:
            precedents = [(0, case) for case in self._precedents(fault)]
            for number, case in chain(precedents, shrinking.simpler(fault.symptom, start)):
                if case in tried:
                    continue
                if len(tried) >= most or not self.has_time():
                    return
                tried.add(case)
                if symptom := (yield from self._symptom_of(fault, case)):
                    fault.symptom, start = symptom, number
                    self._write(fault)
                    break
            else:
                fault.is_shrunk = True
                return

    def _precedents(self, fault: Fault) -> list[FuzzCase]:
        """The shrunk cases of other executors' like faults, which are worth a first try."""
        kind, case = fault.symptom.kind, fault.symptom.case
        shrunk = (f.symptom for f in self._results.faults if f.is_shrunk and f.target != fault.target)
        return [
            symptom.case
            for symptom in shrunk
            if symptom.kind == kind
            and shrinking.size(symptom.case) < shrinking.size(case)
            and shrinking.features(symptom.case) <= shrinking.features(case)
        ]

    def _symptom_of(self, fault: Fault, case: FuzzCase) -> Task[Symptom | None]:
        kind = fault.symptom.kind
        in_full = kind.detail is Wrong.UNSCREENED
        job = Examine(fault.target, case.programs, len(case.programs), fault.seed, in_full=in_full)
        symptoms = (yield from examined(job)).symptoms
        alike = [symptom for symptom in symptoms if symptom.kind == kind]
        return min(alike, key=lambda symptom: shrinking.size(symptom.case), default=None)


def _scripts(fault: Fault) -> list[str]:
    arguments = fault.target, fault.symptom, fault.seed
    plain = list(scripts(*arguments))
    # `values` also tries other inputs than the plain scripts have, and compares more finely.
    return plain if plain and fault.values is None else [*plain, through_check(*arguments)]


def _is_expected(raised: ScriptFailure | JobFailure | None, kind: FaultKey) -> bool:
    """Whether a script failed because of its fault. One that fails for another reason shows nothing."""
    if raised is not None and kind.cause is Cause.CRASHED:
        return signature(raised.message) == kind.detail
    return isinstance(raised, ScriptFailure) and raised.is_own_check


def _heading(fault: Fault) -> list[str]:
    installed = [f"{name} {version}" for name, version in versions().items()]
    installed.append(f"Python {platform.python_version()}")
    lines = [fault.title, "", fault.symptom.message, "", ", ".join(installed)]
    if is_simulated(fault.target):
        lines.append(f"Seen on a {DEVICE_NAME}, not on a GPU. Without one: rngparity simulate THIS_FILE")
    if known := fault.known_as:
        lines.append(f"Known as {known.name}: {known.report}" if known.report else f"Known as {known.name}")
    if fault.script_fails is None:
        lines.append("This script has not been run.")
    elif not fault.script_fails:
        lines.append("This script did NOT fail when it was run, although the fuzzer's own run of it did.")
    return lines
