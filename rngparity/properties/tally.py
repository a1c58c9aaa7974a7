"""Gathering the evidence for one property, and turning it into a status."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rngparity.pinning.advice import mend_for
from rngparity.reporting.accuracy import Accuracy
from rngparity.reporting.findings import Explanation, Finding
from rngparity.reporting.report import Outcome, Status
from rngparity.running.evidence import Cuts
from rngparity.running.trial import Crash, OverBudget, Trial


class Tally:
    """A property passes only by saying so: one that reports nothing at all is inconclusive.

    Attributes:
        earlier: What the properties that were checked before it have found.
    """

    def __init__(
        self, trial: Trial, property: str, device: str | None, earlier: Sequence[Finding] = ()
    ) -> None:
        self.earlier = earlier
        self._accuracies: tuple[Accuracy, ...] = ()
        self._deferred: list[str] = []
        self._trial, self._property, self._device = trial, property, device
        self._findings: dict[object, Finding] = {}
        self._reasons: dict[Status, list[str]] = {"error": [], "inconclusive": [], "pass": [], "skipped": []}
        self._held = False
        trial.uncompiled.clear()

    @property
    def has_failed(self) -> bool:
        return bool(self._findings)

    def has_found(self, headline: str) -> bool:
        return any(finding.headline == headline for finding in self._findings.values())

    def measures(self, accuracies: Sequence[Accuracy], *, replacing: bool = False) -> None:
        if accuracies and (replacing or not self._accuracies):
            self._accuracies = tuple(accuracies)

    def holds(self, caveat: str | None = None) -> None:
        self._held = True
        self._reasons["pass"] += filter(None, [caveat])

    def fails(
        self,
        headline: str,
        explanation: Explanation,
        details: Sequence[str] = (),
        seed: int | None = None,
        segments: Mapping[str, Cuts] | None = None,
        *,
        apart: bool = False,
    ) -> None:
        """One fault shows in many variants, so only the first finding with each cause is kept.

        `apart` keeps one for each headline instead.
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
        finding = replace(finding, mend=mend_for(finding, self._trial.executor))
        draws = self._property == "distribution" and finding.draws
        self._findings.setdefault(headline if apart else (finding.cause, draws), finding)

    def defers(self, reason: str) -> None:
        """Another property's finding stands in the way. That is neither a pass nor a second finding."""
        self._deferred.append(reason)

    def doubts(self, reason: str) -> None:
        self._reasons["inconclusive"].append(reason)

    def skips(self, reason: str) -> None:
        self._reasons["skipped"].append(reason)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """A crash ends the block, and the property goes on with its other variants."""
        try:
            yield
        except OverBudget as crash:
            self.doubts(str(crash))
        except Crash as crash:
            self._reasons["error"].append(str(crash))

    def outcome(self) -> Outcome:
        return replace(self._judged(), accuracies=self._accuracies)

    def _judged(self) -> Outcome:
        uncompiled = list(dict.fromkeys(self._trial.uncompiled.values()))
        reasons = self._reasons | {"inconclusive": uncompiled or self._reasons["inconclusive"]}
        problems = tuple(dict.fromkeys(reasons["error"][:1] + reasons["inconclusive"]))
        crashes = tuple(dict.fromkeys(reasons["error"]))
        if self._findings:
            return Outcome("fail", tuple(self._findings.values()), problems, crashes)
        if problems:
            return Outcome("error" if reasons["error"] else "inconclusive", (), problems, crashes)
        if self._deferred:
            return Outcome("skipped", (), tuple(dict.fromkeys(self._deferred)))
        if self._held:
            return Outcome("pass", (), tuple(dict.fromkeys(reasons["pass"] + reasons["skipped"])))
        if reasons["skipped"]:
            return Outcome("skipped", (), tuple(dict.fromkeys(reasons["skipped"])))
        return Outcome("inconclusive", (), ("nothing was compared",))
