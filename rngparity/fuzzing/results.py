"""What a campaign covered and found."""

import re
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from rngparity.checking.known_faults import KnownFault, faults_known_here
from rngparity.compat.versions import installed_versions
from rngparity.core.verdicts import Cause, Status, Word
from rngparity.core.wording import count
from rngparity.fuzzing.clock import PARTS
from rngparity.fuzzing.examining import VAGUE_CAUSES, Examination
from rngparity.fuzzing.shrinking import features
from rngparity.fuzzing.symptoms import Culprit, Symptom
from rngparity.fuzzing.targets import Target
from rngparity.report.matching import ANY_PROPERTY, Problem


class Standing(Word):
    """Whether a fault of the executor's is a known one, or else whose it is."""

    NEW = "new"
    KNOWN = "known"
    SIMULATOR = "simulator"
    FUZZER = "fuzzer"


@dataclass
class Fault:
    """A distinct fault of one executor.

    Attributes:
        symptom: The smallest case so far.
        number, seed: Of the program that showed it first, and of that program's draws.
        programs: How many have shown it.
        is_shrunk: No edit of the program keeps the symptom.
        script_fails: Whether its script was seen to fail; None until it has run.
    """

    target: Target
    symptom: Symptom
    number: int
    seed: int
    programs: int = 1
    is_shrunk: bool = False
    script_fails: bool | None = None

    @property
    def values(self) -> Status | None:
        """What the `values` property said of a fault in the arithmetic."""
        kind = self.symptom.kind
        if kind.property != "values":
            return None
        return Status.INCONCLUSIVE if kind.cause is Cause.UNDECIDED else Status.FAIL

    @property
    def name(self) -> str:
        """The name of its script, without the suffix."""
        kind = self.symptom.kind
        words = re.sub(r"\W+", "_", f"{self.target.name} {kind.property.removeprefix('any')} {kind.cause}")
        return f"{words}_{zlib.crc32(repr((self.target.name, kind, self.number)).encode()):08x}"

    @property
    def title(self) -> str:
        kind = self.symptom.kind
        what = kind.cause if kind.property == ANY_PROPERTY else f"{kind.property}, {kind.cause}"
        held = sorted(features(self.symptom.case)) if kind.cause in VAGUE_CAUSES else []
        details = ", ".join(filter(None, [kind.detail, *held]))
        return f"{self.target.name}: {what} ({details})" if details else f"{self.target.name}: {what}"

    @property
    def known_as(self) -> KnownFault | None:
        kind, program, name = self.symptom.kind, self.symptom.case.first, self.target.parts
        if name.numbers_its_draws and kind.cause is not Cause.CRASHED:
            return None
        sources = (program.numbered_steps[draw].definition.source for draw in self.symptom.draws)
        ops = frozenset(source.partition("(")[0].rpartition(".")[2] for source in sources)
        problem = Problem(kind.property, kind.cause, self.symptom.message, ops)
        for known in faults_known_here():
            is_specific = known.cause not in VAGUE_CAUSES or known.message  # lest it excuse any miscompile
            has_its_needs = features(self.symptom.case).issuperset(known.needs)
            if is_specific and has_its_needs and known.matches(name.compiler, None, problem):
                return known
        return None

    @property
    def standing(self) -> Standing:
        if self.symptom.culprit is not Culprit.EXECUTOR:
            return Standing.FUZZER if self.symptom.culprit is Culprit.FUZZER else Standing.SIMULATOR
        return Standing.KNOWN if self.known_as else Standing.NEW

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


@dataclass
class TargetCoverage:
    """What one executor was given. All but `variants`, `streams` and `seconds` count programs.

    Attributes:
        lost: Too few of its variants ran for a verdict, or a suspicion stayed undecided.
        refused, unsimulated: Some variant crashed the executor, or needed what the simulator lacks.
        recut: Two variants were cut differently. `recut_by` and `contrasted_by` part that by the change.
        changed: Some stream differed between two variants.
        checked_in_full: The `values` property reached a verdict too.
    """

    device: str
    has_segments: bool
    programs: int = 0
    variants: int = 0
    streams: int = 0
    lost: int = 0
    refused: int = 0
    unsimulated: int = 0
    recut: int = 0
    changed: int = 0
    checked_in_full: int = 0
    contrasted_by: Counter[str] = field(default_factory=Counter)
    recut_by: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))

    def add(self, found: Examination, variants_wanted: int) -> None:
        culprits = {each.culprit for each in found.symptoms if each.kind.cause is Cause.CRASHED}
        self.programs += 1
        self.variants += found.judged
        self.streams += found.decoded
        if not found.has_verdict(variants_wanted):
            self.lost += 1
        if Culprit.EXECUTOR in culprits:
            self.refused += 1
        if Culprit.SIMULATOR in culprits:
            self.unsimulated += 1
        if found.recut:
            self.recut += 1
        if any(each.kind.property in ("outputs", "segmentation", "requires_grad") for each in found.symptoms):
            self.changed += 1
        self.contrasted_by.update(set(found.contrasts))
        self.recut_by.update(set(found.recut))
        for part, seconds in found.seconds.items():
            self.seconds[part] += seconds

    @property
    def why_it_showed_nothing(self) -> str | None:
        if self.lost == self.programs:
            return "no program was compiled and compared"
        return "no variant changed a cut" if self.has_segments and not self.recut else None

    def lines(self) -> list[str]:
        total = sum(self.seconds.values())
        lines = [
            f"{count(self.programs, 'program')} on the {self.device}, {count(self.variants, 'variant')}, "
            f"{count(self.streams, 'stream')} decoded; streams changed between variants in {self.changed:,}",
            f"{self.lost:,} lost; a variant was refused in {self.refused:,}",
        ]
        if self.unsimulated:
            lines[-1] += f", and beyond the simulator in {self.unsimulated:,}"
        if self.has_segments:
            contrasted = sorted(self.contrasted_by.items())
            parts = (f"{what} {self.recut_by[what]:,} of {n:,}" for what, n in contrasted)
            lines.append(f"{self.recut:,} cut differently: {', '.join(parts)}".removesuffix(": "))
        if total:
            shares = (f"{part} {self.seconds[part] / total:.0%}" for part in PARTS if self.seconds[part])
            lines.append(f"{60 * self.programs / total:,.0f} programs per CPU minute: {', '.join(shares)}")
        if reason := self.why_it_showed_nothing:
            lines.append(f"THIS SHOWED NOTHING: {reason}")
        return lines


@dataclass
class Results:
    """What a whole campaign covered and found.

    Attributes:
        programs: How many were given to some executor.
        peak_bytes: The most memory that any worker held.
    """

    seed: int
    coverage: dict[str, TargetCoverage]
    faults: list[Fault] = field(default_factory=list)
    programs: int = 0
    seconds: float = 0.0
    workers_started: int = 0
    peak_bytes: int = 0
    interrupted: bool = False

    @property
    def ok(self) -> bool:
        """Whether every executor showed something, and no fault is new."""
        showed_nothing = any(each.why_it_showed_nothing for each in self.coverage.values())
        standings = {fault.standing for fault in self.faults}
        return not showed_nothing and standings.isdisjoint((Standing.NEW, Standing.FUZZER))

    def to_dict(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name not in ("coverage", "faults")}
        return {
            "ok": self.ok,
            **plain,
            "versions": versions(),
            "executors": {name: dict(vars(each)) for name, each in self.coverage.items()},
            "faults": [fault.to_dict() for fault in self.faults],
        }

    def __str__(self) -> str:
        ending = ", interrupted" if self.interrupted else ""
        lines = [f"{count(self.programs, 'program')} from seed {self.seed} in {self.seconds:,.0f} s{ending}"]
        for name, coverage in self.coverage.items():
            lines += ["", name, *(f"  {line}" for line in coverage.lines())]
        new, known = map([fault.standing for fault in self.faults].count, (Standing.NEW, Standing.KNOWN))
        lines += ["", f"{count(new, 'fault')} not listed as known, and {known} listed"]
        for fault in sorted(self.faults, key=lambda fault: fault.standing is not Standing.NEW):
            size = f"{count(len(fault.symptom.case.first.steps), 'op')}{'' if fault.is_shrunk else ' so far'}"
            lines.append(f"  {fault.standing}: {fault.title}")
            lines.append(f"    in {count(fault.programs, 'program')}; {size} in {fault.name}.py")
        return "\n".join(lines)


def versions() -> dict[str, str]:
    return {package: str(version) for package, version in installed_versions().items()}
