"""From symptoms to distinct faults: group, shrink, and write a script that is seen to fail."""

from collections.abc import Callable
from itertools import chain

from rngparity.fuzzing import crashes, shrinking
from rngparity.fuzzing.cases import Case, Kind, Symptom
from rngparity.fuzzing.faults import VAGUE_CAUSES, Fault
from rngparity.fuzzing.jobs import CheckValues, RunScript, Screen
from rngparity.fuzzing.journal import Journal
from rngparity.fuzzing.pool import Death, Task
from rngparity.fuzzing.results import Results
from rngparity.fuzzing.screening import Screening
from rngparity.fuzzing.scripts import scripts, through_check
from rngparity.fuzzing.targets import Target
from rngparity.programs import Program

MOST_TRIALS = 80
MOST_DEATHS = 12
"""Of workers, while one fault is shrunk. Each costs a new process, and a hang the whole timeout too."""

BY_CHECK = "by the values property"


def screened(job: Screen) -> Task[Screening]:
    result = yield job
    if isinstance(result, Death):
        return Screening([crashes.crash(result.variant or job.variants[0], result.message)])
    screening: Screening = result
    return screening


def checked(target: Target, program: Program, seed: int) -> Task[list[Symptom]]:
    outcome = yield CheckValues(target, program, seed)
    findings = () if isinstance(outcome, Death) else outcome.findings
    if program.is_differentiable and any(each.cause == "redrawn" for each in findings):
        # The screen would have named this fault, had the program required grad.
        trained = program.requiring_grad(range(len(program.inputs)))
        if symptoms := (yield from screened(Screen(target, [trained], 1, seed))).symptoms:
            return symptoms
    return [
        Symptom(Kind("values", each.cause, BY_CHECK), Case((program,)), each.message) for each in findings
    ]


class Triage:
    """Attributes:
    has_time: Once it says no, a fault is written up as far as it has been shrunk.
    """

    def __init__(self, results: Results, journal: Journal, has_time: Callable[[], bool]) -> None:
        self._results, self._journal, self.has_time = results, journal, has_time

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

    def _alike(self, target: Target, kind: Kind) -> list[Fault]:
        return [f for f in self._results.faults if f.target == target and f.symptom.kind == kind]

    def _open(self, fault: Fault) -> None:
        self._results.faults.append(fault)
        self._write(fault)

    def _write(self, fault: Fault, script: str | None = None) -> None:
        self._journal.write_script(fault, script or self._scripts(fault)[0])
        self._journal.write_summary(self._results)

    def _scripts(self, fault: Fault) -> list[str]:
        plain = (
            [] if fault.symptom.kind.detail == BY_CHECK else scripts(fault.target, fault.symptom, fault.seed)
        )
        return list(plain) or [through_check(fault.target, fault.symptom, fault.seed)]

    def _look_behind(self, fault: Fault, suspects: list[Fault]) -> Task[None]:
        """If the program still fails without what the earlier faults need, it holds another."""
        case: Case | None = fault.symptom.case
        for suspect in suspects:
            needed = shrinking.features(suspect.symptom.case)
            if case and needed <= shrinking.features(case):
                case = shrinking.without(case, needed)
        if case and self.has_time() and (symptom := (yield from self._symptom_of(fault, case))):
            fault.symptom = symptom
            self._open(fault)
            yield from self._work_up(fault)

    def _work_up(self, fault: Fault) -> Task[None]:
        if crashes.culprit(fault.symptom) == "executor":
            yield from self._shrink(fault)
        kind, shape = fault.symptom.kind, shrinking.features(fault.symptom.case)
        for other in self._alike(fault.target, kind):
            if (
                other is not fault
                and other.script_fails is not None
                and shrinking.features(other.symptom.case) == shape
            ):
                other.programs += fault.programs
                self._results.faults.remove(fault)
                self._journal.remove_script(fault)
                return
        if kind.property == "values" and kind.detail != BY_CHECK and self.has_time():
            outcome = yield CheckValues(fault.target, fault.symptom.case.first, fault.seed)
            fault.values = "error" if isinstance(outcome, Death) else outcome.status
        for script in self._scripts(fault):
            raised = yield RunScript(fault.target, script)
            fault.script_fails = _is_expected(raised.message if isinstance(raised, Death) else raised, kind)
            if fault.script_fails:
                break
        self._write(fault, script)

    def _shrink(self, fault: Fault) -> Task[None]:
        tried: set[Case] = set()
        is_fatal = fault.symptom.message.startswith(("timed out", "the worker process"))
        start = 0
        while True:
            precedents = [(0, case) for case in self._precedents(fault)]
            for number, case in chain(precedents, shrinking.simpler(fault.symptom, start)):
                if case in tried:
                    continue
                if len(tried) >= (MOST_DEATHS if is_fatal else MOST_TRIALS) or not self.has_time():
                    return
                tried.add(case)
                if symptom := (yield from self._symptom_of(fault, case)):
                    fault.symptom, start = symptom, number
                    self._write(fault)
                    break
            else:
                fault.is_shrunk = True
                return

    def _precedents(self, fault: Fault) -> list[Case]:
        """Executors share faults, so what another's was shrunk to is worth a first try."""
        kind, case = fault.symptom.kind, fault.symptom.case
        shrunk = (
            other.symptom
            for other in self._results.faults
            if other.is_shrunk and other.target != fault.target
        )
        return [
            symptom.case
            for symptom in shrunk
            if symptom.kind == kind
            and shrinking.size(symptom.case) < shrinking.size(case)
            and shrinking.features(symptom.case) <= shrinking.features(case)
        ]

    def _symptom_of(self, fault: Fault, case: Case) -> Task[Symptom | None]:
        kind = fault.symptom.kind
        if kind.detail == BY_CHECK:
            symptoms = yield from checked(fault.target, case.first, fault.seed)
        else:
            job = Screen(fault.target, case.programs, len(case.programs), fault.seed)
            symptoms = (yield from screened(job)).symptoms
        alike = [symptom for symptom in symptoms if symptom.kind == kind]
        return min(alike, key=lambda symptom: shrinking.size(symptom.case), default=None)


def _is_expected(raised: str | None, kind: Kind) -> bool:
    """A script that fails for another reason shows nothing."""
    if raised is None:
        return False
    if kind.cause == crashes.CRASHED:
        return crashes.signature(raised) == kind.detail
    is_its_own = " (in " not in raised or raised.endswith(("(in assert_close)", "(in assert_parity)"))
    return is_its_own and raised.startswith(("AssertionError", "ParityError"))
