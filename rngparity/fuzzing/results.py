"""What a campaign covered and found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from rngparity.compat.versions import installed_versions
from rngparity.core.wording import count
from rngparity.fuzzing import crashes
from rngparity.fuzzing.clock import PARTS
from rngparity.fuzzing.faults import Fault
from rngparity.fuzzing.screening import Screening

_STREAM_PROPERTIES = ("outputs", "segmentation", "requires_grad")


@dataclass
class Coverage:
    """For one executor. All but `variants`, `streams` and `seconds` count programs.

    Attributes:
        lost: Too few of its variants ran for a verdict.
        refused, unsimulated: Some variant crashed the executor, or needed what the simulator lacks.
        recut: Two variants were cut differently. `recut_by` and `contrasted_by` part that by the change.
        changed: Some stream differed between two variants.
        checked_in_full: The `values` property ran too.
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

    def add(self, screening: Screening, variants_wanted: int) -> None:
        culprits = {
            crashes.culprit(each) for each in screening.symptoms if each.kind.cause == crashes.CRASHED
        }
        self.programs += 1
        self.variants += screening.judged
        self.streams += screening.decoded
        self.lost += not screening.has_verdict(variants_wanted)
        self.refused += "executor" in culprits
        self.unsimulated += "simulator" in culprits
        self.recut += bool(screening.recut)
        self.changed += any(symptom.kind.property in _STREAM_PROPERTIES for symptom in screening.symptoms)
        self.contrasted_by.update(set(screening.contrasts))
        self.recut_by.update(set(screening.recut))
        for part, seconds in screening.seconds.items():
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
            f"{self.lost:,} lost; a variant was refused in {self.refused:,}"
            + f", and beyond the simulator in {self.unsimulated:,}" * bool(self.unsimulated),
        ]
        if self.has_segments:
            parts = (
                f"{what} {self.recut_by[what]:,} of {n:,}" for what, n in sorted(self.contrasted_by.items())
            )
            lines.append(f"{self.recut:,} cut differently: {', '.join(parts)}".removesuffix(": "))
        if total:
            shares = (f"{part} {self.seconds[part] / total:.0%}" for part in PARTS if self.seconds[part])
            lines.append(f"{60 * self.programs / total:,.0f} programs per CPU minute: {', '.join(shares)}")
        if reason := self.why_it_showed_nothing:
            lines.append(f"THIS SHOWED NOTHING: {reason}")
        return lines


@dataclass
class Results:
    """Attributes:
    programs: How many were given to some executor.
    peak_bytes: The most memory that any worker held.
    """

    seed: int
    coverage: dict[str, Coverage]
    faults: list[Fault] = field(default_factory=list)
    programs: int = 0
    seconds: float = 0.0
    workers_started: int = 0
    peak_bytes: int = 0
    interrupted: bool = False

    @property
    def ok(self) -> bool:
        """Every executor showed something, and no fault is new."""
        showed_nothing = any(each.why_it_showed_nothing for each in self.coverage.values())
        return not showed_nothing and not any(fault.standing in ("new", "fuzzer") for fault in self.faults)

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
        ending = ", interrupted" * self.interrupted
        lines = [f"{count(self.programs, 'program')} from seed {self.seed} in {self.seconds:,.0f} s{ending}"]
        for name, coverage in self.coverage.items():
            lines += ["", name, *(f"  {line}" for line in coverage.lines())]
        standings = Counter(fault.standing for fault in self.faults)
        lines += [
            "",
            f"{count(standings['new'], 'fault')} not listed as known, and {standings['known']} listed",
        ]
        for fault in sorted(self.faults, key=lambda fault: fault.standing != "new"):
            size = f"{count(len(fault.symptom.case.first.steps), 'op')}{'' if fault.is_shrunk else ' so far'}"
            lines.append(f"  {fault.standing}: {fault.title}")
            lines.append(f"    in {count(fault.programs, 'program')}; {size} in {fault.name}.py")
        return "\n".join(lines)


def versions() -> dict[str, str]:
    return {package: str(version) for package, version in installed_versions().items()}
