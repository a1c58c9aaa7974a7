"""A distinct fault, and whether it is a known one."""

import re
import zlib
from dataclasses import dataclass
from typing import Any, Literal

from rngparity.checking.known_faults import KnownFault, faults_known_here
from rngparity.core.verdicts import Cause
from rngparity.fuzzing import crashes
from rngparity.fuzzing.cases import Symptom
from rngparity.fuzzing.shrinking import features
from rngparity.fuzzing.targets import Target
from rngparity.report.matching import Problem

VAGUE_CAUSES = ("miscompiled", "unknown")
"""Many faults share these, so they are told apart by what their shrunk programs still hold."""

Standing = Literal["new", "known", "rounding", "simulator", "fuzzer"]


@dataclass
class Fault:
    """Attributes:
    symptom: The smallest case so far.
    number, seed: Of the program that showed it first, and of that program's draws.
    programs: How many have shown it.
    is_shrunk: No edit of the program keeps the symptom.
    script_fails: Whether its script was seen to fail; None until it has run.
    values: What the `values` property said of a fault in the arithmetic.
    """

    target: Target
    symptom: Symptom
    number: int
    seed: int
    programs: int = 1
    is_shrunk: bool = False
    script_fails: bool | None = None
    values: str | None = None

    @property
    def name(self) -> str:
        """Fit for a file."""
        kind = self.symptom.kind
        words = re.sub(r"\W+", "_", f"{self.target.name} {kind.property.removeprefix('any')} {kind.cause}")
        return f"{words}_{zlib.crc32(repr((self.target.name, kind, self.number)).encode()):08x}"

    @property
    def title(self) -> str:
        kind = self.symptom.kind
        what = kind.cause if kind.property == "any" else f"{kind.property}, {kind.cause}"
        details = [kind.detail, *sorted(features(self.symptom.case) if kind.cause in VAGUE_CAUSES else ())]
        return f"{self.target.name}: {what}" + f" ({', '.join(filter(None, details))})" * any(details)

    @property
    def known_as(self) -> KnownFault | None:
        kind, program = self.symptom.kind, self.symptom.case.first
        if self.target.mode and kind.cause != crashes.CRASHED:
            return None  # its draws are numbered before any compiler sees them, so nothing excuses it
        sources = (program.numbered_steps[draw].definition.source for draw in self.symptom.draws)
        ops = frozenset(source.partition("(")[0].rpartition(".")[2] for source in sources)
        problem = Problem(kind.property, Cause(kind.cause), self.symptom.message, ops)
        fitting = (fault for fault in faults_known_here() if fault.matches(self.target.base, None, problem))
        present = features(self.symptom.case)
        return next((f for f in fitting if _covers_generated_programs(f) and {*f.needs} <= present), None)

    @property
    def standing(self) -> Standing:
        if (culprit := crashes.culprit(self.symptom)) != "executor":
            return culprit
        if self.values == "pass" and not self.script_fails:
            return "rounding"
        return "known" if self.known_as else "new"

    def to_dict(self) -> dict[str, Any]:
        known = self.known_as
        return {
            "executor": self.target.name,
            **self.symptom.kind._asdict(),
            "standing": self.standing,
            "known_as": known and known.name,
            "programs": self.programs,
            "first_program": self.number,
            "ops": len(self.symptom.case.first.steps),
            "shrunk": self.is_shrunk,
            "script": f"{self.name}.py",
            "script_fails": self.script_fails,
            "values": self.values,
            "message": self.symptom.message,
            "variants": list(map(repr, self.symptom.case.programs)),
        }


def _covers_generated_programs(fault: KnownFault) -> bool:
    """Not one so vague that it would excuse any miscompile."""
    return fault.cause not in VAGUE_CAUSES or bool(fault.message)
