"""One program under one executor: each variant compiled once, each run made once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from rngparity.backends.executor import Executor
from rngparity.backends.front_ends import FrontEnd, Request
from rngparity.backends.parts import Bypass
from rngparity.compat.dynamo import forced_eager
from rngparity.compat.thunder_patches import stalls_refused
from rngparity.core.blame import Raised, under_test
from rngparity.core.draws import ObservedDraw, Site
from rngparity.core.errors import HarnessError
from rngparity.core.evidence import Cuts, Evidence
from rngparity.core.shelf import Shelved
from rngparity.core.tensor_kinds import is_plain
from rngparity.core.trees import output_paths, outputs_of
from rngparity.core.wording import describe
from rngparity.running.isolation import Isolation
from rngparity.running.reference import Memo, Reference
from rngparity.running.subject import Conditions, Run, Start
from rngparity.running.variants import Variant
from rngparity.tracing.dynamo import Observation, observing
from rngparity.tracing.graph_safe import GraphSafeGenerators
from rngparity.tracing.kernels import KernelCall, watching_streams
from rngparity.tracing.replay import align

T = TypeVar("T")

MAX_COMPILES = 40
"""For one executor, whatever the number of draws and outputs. A check that finds nothing needs far fewer."""


class Crash(Exception):
    """The executor raised `original`, which `error` describes, while it compiled or ran a variant."""

    def __init__(self, variant: Variant, error: BaseException) -> None:
        self.original, self.error = error, describe(error)
        super().__init__(f"{variant}: {self.error}")


class OverBudget(Crash):
    """Explaining a finding further would take more compiles than the cap allows."""


class CompiledVariant:
    """A variant under an executor. Calling it gives its outputs by name, and what the executor showed.

    Attributes:
        watching: Also note the draws that run outside any graph.
    """

    def __init__(
        self, reference: Reference, executor: Executor, variant: Variant, front_end: FrontEnd
    ) -> None:
        self.variant, self.watching, self.graph_safe = variant, False, GraphSafeGenerators()
        self._executor, self._isolation = executor, Isolation(reference.functions)
        self._subject, self._has_parts = reference.subject, bool(reference.parts)
        self._bypass = Bypass(() if executor.keeps_parts else reference.parts)
        recording = partial(reference.recording, variant.grad)
        fn, paths = reference.subject.fn, reference.paths
        if variant.program is not None and variant.outputs is not None:
            fn = replace(variant.program).fn  # a function of its own, on whose code Dynamo keeps its cache
            paths = dict(zip(variant.outputs, output_paths(variant.program.outputs).values(), strict=True))
        request = Request(fn, paths, variant.outputs, variant.exposure, recording)
        with self._isolation.active(), self._bypass.active():
            self.compiled = front_end.compile(executor.compile, request)
        self._exposure_of_graphs = variant.exposure if self.compiled.uses_dynamo else None

    def observe(self, conditions: Conditions) -> Run:
        """One call, with its backward pass, in which a checkpoint may call a compiled part again."""
        with self._around_parts():
            return self._subject.observe(self, conditions)

    @contextmanager
    def _around_parts(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._has_parts:
                stack.enter_context(self._isolation.active())
                stack.enter_context(self._bypass.active())
                if self._executor.around_parts is not None:
                    stack.enter_context(self._executor.around_parts(self.compiled.function))
                if self._executor.is_reference:  # the program may compile anew in each call
                    stack.enter_context(forced_eager())
            yield

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Evidence]:
        compiled, executor = self.compiled, self._executor
        if self.variant.program is not None:
            inputs = zip(args, self.variant.program.inputs, strict=True)
            args = tuple(arg if declared.requires_grad else arg.detach() for arg, declared in inputs)
        with ExitStack() as stack:
            if not self._has_parts:
                stack.enter_context(self._isolation.active())
            seen = stack.enter_context(observing(self._exposure_of_graphs))
            graph_safe = stack.enter_context(self.graph_safe.noting())
            cuts = stack.enter_context(executor.record_segments()) if executor.record_segments else None
            if self.watching:
                stack.enter_context(watching_streams(partial(_note_loose_draw, seen)))
            result = under_test(compiled.function, *args, **kwargs)
        # What has another form than the executor was asked for is the executor's fault.
        result, draws, extras = under_test(compiled.split, result, seen)
        if compiled.outputs is None:
            outputs = outputs_of(result)
        else:
            # No frame of ours may lie in between, or what is raised would count as our bug.
            outputs = under_test(dict, under_test(zip, compiled.outputs, result, strict=True))
        coverage = under_test(executor.coverage, compiled.function, seen)
        has_graphs = compiled.uses_dynamo and bool(seen.graphs)
        segments = None if cuts is None else tuple(cuts)
        return outputs, Evidence(
            coverage, segments, _ShelvedDraws(draws), extras, has_graphs, tuple(graph_safe)
        )


class _ShelvedDraws(Sequence[ObservedDraw]):
    """Exposed draws, which would otherwise stay on the GPU with every run that is kept."""

    def __init__(self, draws: Sequence[ObservedDraw]) -> None:
        self._draws = [
            (site, Shelved.copy_of(value) if isinstance(value, Tensor) and is_plain(value) else value)
            for site, value in draws
        ]

    def __getitem__(self, position: Any) -> Any:
        site, value = self._draws[position]
        return site, value.load() if isinstance(value, Shelved) else value

    def __len__(self) -> int:
        return len(self._draws)


def _note_loose_draw(seen: Observation, call: KernelCall, stream: Tensor | None) -> None:
    if not seen.depth:
        seen.observed_draws.append((Site(call.name, loose=True), None if stream is None else stream.clone()))


class Trial:
    """The runs of one program under one executor. A run raises `Crash` if the executor does.

    Attributes:
        modes: The grad modes in which both eager and the executor can run the program.
        baseline: The program as written, with which other variants are compared.
        every_cause: A difference gets a finding for each of its causes, and not only for the first.
        localizes: A miscompile is traced to the op where it begins, which takes further compiles.
        uncompiled: The variants that have run as plain eager code since this was last cleared.
        compiles: Every variant compiled so far, those of the probes that share this trial's budget too.
    """

    def __init__(
        self,
        reference: Reference,
        executor: Executor,
        *,
        require_eager: bool = False,
        every_cause: bool = False,
        localizes: bool = True,
        on_compile: Callable[[Variant], None] = lambda _: None,
    ) -> None:
        if executor.for_parts is not None:
            executor = executor.for_parts(executor, reference.parts)
        self.reference, self.executor = reference, executor
        self.every_cause, self.localizes = every_cause, localizes
        self.held_to_eager = require_eager or executor.matches_eager
        self.modes = [grad for grad in reference.modes if executor.has_autograd or grad is reference.base]
        self.baseline = Variant(reference.base)
        self.uncompiled: dict[Variant, str] = {}
        self.compiles: list[Variant] = []
        self._memo = Memo()
        self._on_compile = on_compile
        self._compiled: dict[Variant, CompiledVariant] = {}
        self._failures: dict[tuple[Variant, int], Crash | HarnessError] = {}
        self._runs: dict[tuple[Variant, int, int], list[Run]] = {}
        reference.when_closed(self._forget)

    def _forget(self) -> None:
        self._memo.clear()
        self._runs.clear()
        self._failures.clear()

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Shares a costly result between properties. Each hears if the runs behind it were not compiled."""

        def noting() -> tuple[T, dict[Variant, str]]:
            earlier, self.uncompiled = self.uncompiled, {}
            try:
                return compute(), self.uncompiled
            finally:
                self.uncompiled = earlier | self.uncompiled

        result, uncompiled = self._memo(key, noting)
        self.uncompiled |= uncompiled
        return result

    def for_probe(self, reference: Reference) -> "Trial":
        """A trial of another program, which shares this one's executor and its budget of compiles."""
        probe = Trial(reference, self.executor, on_compile=self._on_compile)
        probe.compiles = self.compiles
        return probe

    def adopt(self, variant: Variant, other: "Trial") -> None:
        """Spare the compile of a variant whose rewritten program is the one that `other` has run."""
        self._compiled[variant] = adopted = copy(other._compiled[other.baseline])
        adopted.variant, adopted.compiled = variant, replace(adopted.compiled, outputs=variant.outputs)

    def run(self, variant: Variant, seed: int, call: int = 0) -> Run:
        """One call after one seeding. The first run of a variant is its compiling call."""
        return self.in_a_row(variant, seed, 1, call)[0]

    def in_a_row(self, variant: Variant, seed: int, count: int, call: int = 0) -> list[Run]:
        """Successive calls after one seeding."""
        key, conditions = (variant, seed, call), Conditions(variant.grad, call)
        if len(self._runs.get(key, ())) < count:
            if variant.exposure is not None and variant not in self._compiled:
                self._prepare_exposure(variant, conditions)
            with self._starting(variant, seed):
                runs = [self._observe(variant, conditions) for _ in range(count)]
            self._runs[key] = self._runs.get(key, []) + runs[len(self._runs.get(key, ())) :]
        self._note_coverage(variant, self._runs[key][0])
        return self._runs[key][:count]

    def run_again(
        self, variant: Variant, start: Start, conditions: Conditions | None = None, *, as_left: bool = False
    ) -> Run:
        """A run that is neither taken from the cache nor kept in it.

        Args:
            as_left: The compiler's own generators go on from the last run, as they do for a user who seeds
                again. Otherwise each run finds them as the first did, so that other promises can be judged.
        """
        conditions = replace(conditions or Conditions(variant.grad), grad=variant.grad)
        self.run(variant, self.reference.seed, conditions.call)
        with self.reference.subject.starting(start) if as_left else self._starting(variant, start):
            run = self._observe(variant, conditions)
        self._note_coverage(variant, run)
        return run

    def run_each(self, variant: Variant, seed: int, *calls: Conditions) -> list[Run]:
        """Successive calls after one seeding, each under its own conditions. None is cached."""
        with self._starting(variant, seed):
            return [self._observe(variant, conditions) for conditions in calls]

    def watched(self, variant: Variant) -> Run:
        """A run whose observed draws include those that no graph holds."""
        run = self.run(variant, self.reference.seed)
        if not self._has_loose_draws(variant, run):
            return run
        self._compiled[variant].watching = True
        try:
            return self.run_again(variant, self.reference.seed)
        finally:
            self._compiled[variant].watching = False

    def has_run(self, variant: Variant) -> bool:
        return any(earlier == variant for earlier, _, _ in self._runs)

    def cuts(self) -> dict[Variant, Cuts]:
        """How each variant that has run was cut into segments."""
        found = {
            variant: runs[0].evidence.cuts for (variant, _, call), runs in self._runs.items() if not call
        }
        return {variant: cuts for variant, cuts in found.items() if cuts}

    def _starting(self, variant: Variant, start: Start) -> AbstractContextManager[None]:
        if variant in self._compiled:
            self._compiled[variant].graph_safe.forget()
        return self.reference.subject.starting(start)

    def _prepare_exposure(self, variant: Variant, conditions: Conditions) -> None:
        subject, seed = self.reference.subject, self.reference.seed
        if_opaque = self.executor.front_end.if_opaque
        if if_opaque is not None and self._is_opaque(Variant(variant.grad)):
            self._count_compile(variant)
            # An executor that cannot take a function with more outputs may still be watched.
            with suppress(Raised), subject.starting(seed):
                compiled = CompiledVariant(self.reference, self.executor, variant, if_opaque)
                compiled.observe(conditions)
                self._compiled[variant] = compiled
                return
        with subject.starting(seed):
            run = self._observe(variant, conditions)  # no compiler may run under the watcher
        self._compiled[variant].watching = self._has_loose_draws(variant, run, conditions.call)

    def _is_opaque(self, plain: Variant) -> bool:
        has_graphs = self.run(plain, self.reference.seed).evidence.has_graphs
        return not has_graphs and self._compiled[plain].compiled.uses_dynamo

    def _has_loose_draws(self, variant: Variant, run: Run, call: int = 0) -> bool:
        recording = self.reference.recording(variant.grad, call)
        seen = align(recording, run.evidence.observed_draws)
        return self._compiled[variant].compiled.uses_dynamo and len(seen) < len(recording.kernels)

    def _note_coverage(self, variant: Variant, run: Run) -> None:
        if not run.evidence.coverage.compiled:
            self.uncompiled[variant] = run.evidence.coverage.summary

    def _observe(self, variant: Variant, conditions: Conditions) -> Run:
        key = (variant, conditions.call)
        if key in self._failures:  # a variant that failed to compile would fail again, and slowly
            raise self._failures[key]
        try:
            with stalls_refused():
                return self._compile(variant).observe(conditions)
        except OverBudget:
            raise
        except Exception as error:
            failure = Crash(variant, error.error) if isinstance(error, Raised) else HarnessError.of(error)
        if not any((earlier, call) == key for earlier, _, call in self._runs):
            self._failures[key] = failure
        raise failure

    def _count_compile(self, variant: Variant) -> None:
        if len(self.compiles) >= MAX_COMPILES:
            raise OverBudget(variant, RuntimeError(f"the cap of {MAX_COMPILES} compiles is reached"))
        self.compiles.append(variant)
        self._on_compile(variant)

    def _compile(self, variant: Variant) -> CompiledVariant:
        if variant not in self._compiled:
            self._count_compile(variant)
            executor = self.executor
            self._compiled[variant] = CompiledVariant(self.reference, executor, variant, executor.front_end)
        return self._compiled[variant]
