"""One program under one executor: each variant compiled once, each run made once."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from rngparity.backends.executor import Executor
from rngparity.reporting.wording import describe
from rngparity.running.evidence import Cuts
from rngparity.running.front_ends import CompiledVariant
from rngparity.running.memory import Memory
from rngparity.running.opaque import OpaqueVariant
from rngparity.running.reference import Reference
from rngparity.running.subject import Conditions, Run, Start
from rngparity.running.thunder_stalls import stalls_refused
from rngparity.running.variants import Variant
from rngparity.tracing.alignment import align

MAX_COMPILES = 40
"""For one executor, whatever the number of draws and outputs. A check that finds nothing needs far fewer."""


class Crash(Exception):
    """The executor raised an exception while it compiled or ran a variant."""

    def __init__(self, variant: Variant, error: BaseException) -> None:
        super().__init__(f"{variant}: {describe(error)}")


class OverBudget(Crash):
    """Explaining a finding further would take more compiles than the cap allows."""


class Trial:
    """Attributes:
    uncompiled: The variants that have run as plain eager code since this was last cleared.
    compiles: Every variant compiled so far, those of the probes that share this trial's budget too.
    """

    def __init__(
        self,
        reference: Reference,
        executor: Executor,
        *,
        require_eager: bool = False,
        on_compile: Callable[[Variant], None] = lambda _: None,
    ) -> None:
        self.reference, self.executor = reference, executor
        self.held_to_eager = require_eager or executor.matches_eager
        self.modes = [
            grad for grad in reference.modes if executor.traits.has_autograd or grad is reference.base
        ]
        self.baseline = Variant(reference.base)
        self.uncompiled: dict[Variant, str] = {}
        self.compiles: list[Variant] = []
        self._on_compile = on_compile
        self._compiled: dict[Variant, CompiledVariant | OpaqueVariant] = {}
        self._crashes: dict[tuple[Variant, int], Crash] = {}
        self._runs: dict[tuple[Variant, int, int], list[Run]] = {}
        self.remember = Memory()

    def for_probe(self, reference: Reference) -> "Trial":
        probe = Trial(reference, self.executor, on_compile=self._on_compile)
        probe.compiles = self.compiles
        return probe

    def run(self, variant: Variant, seed: int, call: int = 0) -> Run:
        """The first run of a variant is its compiling call."""
        return self.in_a_row(variant, seed, 1, call)[0]

    def in_a_row(self, variant: Variant, seed: int, count: int, call: int = 0) -> list[Run]:
        """Successive calls after one seeding."""
        key, conditions = (variant, seed, call), Conditions(variant.grad, call)
        if len(self._runs.get(key, ())) < count:
            if variant.exposure is not None and variant not in self._compiled:
                self._prepare_exposure(variant, conditions)
            with self.reference.subject.starting(seed):
                runs = [self._observe(variant, conditions) for _ in range(count)]
            self._runs[key] = self._runs.get(key, []) + runs[len(self._runs.get(key, ())) :]
        self._note_coverage(variant, self._runs[key][0])
        return self._runs[key][:count]

    def run_again(self, variant: Variant, start: Start, conditions: Conditions | None = None) -> Run:
        """A run that is neither taken from the cache nor kept in it."""
        conditions = replace(conditions or Conditions(variant.grad), grad=variant.grad)
        self.run(variant, self.reference.seed, conditions.call)
        with self.reference.subject.starting(start):
            run = self._observe(variant, conditions)
        self._note_coverage(variant, run)
        return run

    def watched(self, variant: Variant) -> Run:
        """A run whose sightings include the draws that no graph holds."""
        run = self.run(variant, self.reference.seed)
        if self._saw_every_draw(variant, run):
            return run
        self._compiled[variant].watching = True
        try:
            return self.run_again(variant, self.reference.seed)
        finally:
            self._compiled[variant].watching = False

    def cuts(self) -> dict[Variant, Cuts]:
        """How nvFuser cut each variant that has run."""
        found = {
            variant: runs[0].evidence.cuts for (variant, _, call), runs in self._runs.items() if call == 0
        }
        return {variant: cuts for variant, cuts in found.items() if cuts}

    def _prepare_exposure(self, variant: Variant, conditions: Conditions) -> None:
        subject, seed = self.reference.subject, self.reference.seed
        if self._is_opaque(Variant(variant.grad)):
            self._count_compile(variant)
            # An executor that cannot take a function with more outputs may still be watched.
            with suppress(Exception), subject.starting(seed):
                opaque = OpaqueVariant(self.reference, self.executor, variant)
                subject.observe(opaque, conditions)
                self._compiled[variant] = opaque
                return
        with subject.starting(seed):
            run = self._observe(variant, conditions)  # no compiler may run under the watcher
        self._compiled[variant].watching = not self._saw_every_draw(variant, run, conditions.call)

    def _is_opaque(self, plain: Variant) -> bool:
        if self.executor.traits.family is not None:
            return False
        return (
            not self.run(plain, self.reference.seed).evidence.graphs and not self._compiled[plain].is_thunders
        )

    def _saw_every_draw(self, variant: Variant, run: Run, call: int = 0) -> bool:
        recording = self.reference.recording(variant.grad, call)
        seen = align(recording, run.evidence.sightings)
        return len(seen) == len(recording.kernels) or self._compiled[variant].is_thunders

    def _note_coverage(self, variant: Variant, run: Run) -> None:
        if not run.evidence.coverage.compiled:
            self.uncompiled[variant] = run.evidence.coverage.summary

    def _observe(self, variant: Variant, conditions: Conditions) -> Run:
        # A variant that failed to compile would fail again, and slowly.
        key = (variant, conditions.call)
        if key in self._crashes:
            raise self._crashes[key]
        try:
            with stalls_refused():
                return self.reference.subject.observe(self._compile(variant), conditions)
        except Crash:
            raise
        except (Exception, SystemExit) as error:
            crash = Crash(variant, error)
            if not any((v, call) == key for v, _, call in self._runs):
                self._crashes[key] = crash
            raise crash from None

    def _count_compile(self, variant: Variant) -> None:
        if len(self.compiles) >= MAX_COMPILES:
            raise OverBudget(variant, RuntimeError(f"the cap of {MAX_COMPILES} compiles is reached"))
        self.compiles.append(variant)
        self._on_compile(variant)

    def _compile(self, variant: Variant) -> CompiledVariant | OpaqueVariant:
        if variant not in self._compiled:
            self._count_compile(variant)
            self._compiled[variant] = CompiledVariant(self.reference, self.executor, variant)
        return self._compiled[variant]
