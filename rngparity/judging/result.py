"""Gathering the evidence for one property, and turning it into a status."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto

from rngparity.core.blame import Raised
from rngparity.core.draws import Draw
from rngparity.core.errors import HarnessError
from rngparity.core.evidence import Cuts
from rngparity.core.verdicts import Status
from rngparity.report.accuracy import Accuracy
from rngparity.report.findings import Explanation, Finding
from rngparity.report.limits import DetectionLimits
from rngparity.report.results import Outcome
from rngparity.running.ranks import RankFailure
from rngparity.running.trial import Crash, OverBudget, Trial


class Topic(Enum):
    """What a property's findings are about. This, and no name, is how one property knows of another's."""

    STREAMS = auto()
    """Which numbers the draws of the forward pass get."""
    EAGERS_STREAMS = auto()
    """The same, held against eager's."""
    RECOMPUTATION = auto()
    """Which numbers the backward pass uses."""
    DISTRIBUTION = auto()
    """What kind of numbers a draw makes."""
    ARITHMETIC = auto()
    """What is computed from the numbers. It is judged last, as a fault in the streams would mislead it."""


class PropertyResult:
    """The evidence for one property under one executor. A property that enters none is inconclusive.

    Attributes:
        earlier: The findings of the properties that were checked before it, each with its topic.
    """

    def __init__(
        self,
        trial: Trial,
        property: str,
        topic: Topic,
        device: str | None,
        earlier: Sequence[tuple[Topic, Finding]] = (),
    ) -> None:
        self.earlier = earlier
        self._trial, self._property, self._topic, self._device = trial, property, topic, device
        self._accuracies: tuple[Accuracy, ...] = ()
        self._limits: tuple[DetectionLimits, ...] = ()
        self._findings: dict[Hashable, Finding] = {}
        self._reasons: dict[Status, list[str]] = {status: [] for status in Status}
        self._deferred: list[str] = []
        self._left_out: list[tuple[Collection[Draw], str]] = []
        self._harness_bugs: list[str] = []
        self._held = False
        trial.uncompiled.clear()

    @property
    def has_failed(self) -> bool:
        return bool(self._findings)

    def has_found(self, key: Hashable) -> bool:
        """Whether `fails` was given this key."""
        return key in self._findings

    def names_any(self, draws: Collection[Draw]) -> bool:
        """Whether a finding so far is about one of these draws."""
        return not {d.index for d in draws}.isdisjoint(
            d.index for f in self._findings.values() for d in f.draws
        )

    def holds(self, caveat: str | None = None) -> None:
        """A comparison was made, and the promise was kept."""
        self._held = True
        if caveat is not None:
            self._reasons[Status.PASS].append(caveat)

    def fails(
        self,
        headline: str,
        explanation: Explanation,
        details: Sequence[str] = (),
        seed: int | None = None,
        segments: Mapping[str, Cuts] | None = None,
        *,
        key: Hashable = None,
    ) -> None:
        """Enter a finding. One fault shows in many variants, so only the first with each key is kept.

        Args:
            headline: What went wrong, in one line.
            details: What was observed, a line for each value.
            key: By default, the cause.
        """
        finding = Finding(
            self._trial.executor.name,
            self._property,
            explanation.cause,
            headline,
            explanation.draws,
            explanation.fates,
            tuple(details),
            segments or {},
            self._trial.reference.seed if seed is None else seed,
            self._device,
        )
        self._findings.setdefault(finding.cause if key is None else key, finding)

    def doubts(self, reason: str) -> None:
        """The evidence decides nothing, which is never ok."""
        self._reasons[Status.INCONCLUSIVE].append(reason)

    def skips(self, reason: str) -> None:
        """The property, or a part of it, does not apply."""
        self._reasons[Status.SKIPPED].append(reason)

    def defers(self, reason: str) -> None:
        """Another property's finding stands in the way. That is neither a pass nor a second finding."""
        self._deferred.append(reason)

    def leaves_out(self, draws: Collection[Draw], reason: str) -> None:
        """These draws could not be judged. That is a doubt, unless some property has a finding on them."""
        self._left_out.append((draws, reason))

    def doubted(self, outcome: Outcome, findings: Sequence[Finding]) -> Outcome:
        """The outcome, given the findings of all the properties."""
        named = {draw.index for finding in findings for draw in finding.draws}
        reasons = [reason for draws, reason in self._left_out if all(d.index not in named for d in draws)]
        if reasons and outcome.status is Status.PASS:
            return replace(outcome, status=Status.INCONCLUSIVE, reasons=tuple(reasons[:1]))
        return outcome

    def measures(self, accuracies: Sequence[Accuracy], *, replacing: bool = False) -> None:
        """Enter rows for the report's table of accuracies. The first that are entered stay."""
        if accuracies and (replacing or not self._accuracies):
            self._accuracies = tuple(accuracies)

    def detects(self, limits: Sequence[DetectionLimits]) -> None:
        """Enter what the tests of the program's own numbers could have detected."""
        self._limits = self._limits or tuple(limits)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """An exception ends the block and is entered, and the property goes on with its other variants."""
        try:
            yield
        except OverBudget as crash:
            self.doubts(str(crash))
        except (Crash, RankFailure) as crash:
            self._reasons[Status.ERROR].append(str(crash))
        except Raised as raised:
            self.doubts(f"with another seed or other streams, eager itself raises {raised}")
        except Exception as error:
            self._harness_bugs.append(str(HarnessError.of(error)))

    def outcome(self) -> Outcome:
        crashes, bugs = _distinct(self._reasons[Status.ERROR]), _distinct(self._harness_bugs)
        doubts = _distinct(list(self._trial.uncompiled.values()) or self._reasons[Status.INCONCLUSIVE])
        problems = (*bugs[:1], *crashes[:1], *doubts)
        if self._findings:
            outcome = Outcome(Status.FAIL, tuple(self._findings.values()), problems)
        elif problems:
            outcome = Outcome(Status.ERROR if crashes or bugs else Status.INCONCLUSIVE, reasons=problems)
        elif self._deferred:
            outcome = Outcome(Status.SKIPPED, reasons=_distinct(self._deferred))
        elif self._held:
            caveats = _distinct(self._reasons[Status.PASS] + self._reasons[Status.SKIPPED])
            outcome = Outcome(Status.PASS, reasons=caveats)
        elif self._reasons[Status.SKIPPED]:
            outcome = Outcome(Status.SKIPPED, reasons=_distinct(self._reasons[Status.SKIPPED]))
        else:
            outcome = Outcome(Status.INCONCLUSIVE, reasons=("nothing was compared",))
        return replace(
            outcome, crashes=crashes, accuracies=self._accuracies, harness_bugs=bugs, limits=self._limits
        )


def _distinct(reasons: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reasons))
