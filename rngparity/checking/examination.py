"""Checking one program under one executor, in this process."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from rngparity import simulator
from rngparity.backends.executor import Executor
from rngparity.compare.distance import identical
from rngparity.compare.streams import Verdict, stream_comparator
from rngparity.core.blame import Raised
from rngparity.core.draws import Draw
from rngparity.core.errors import HarnessError
from rngparity.core.verdicts import Cause, Status
from rngparity.diagnosis.stream_recovery import has_eagers_outputs
from rngparity.judging.property import needs_draws
from rngparity.judging.result import PropertyResult, Topic
from rngparity.properties import ALL_PROPERTIES
from rngparity.report.findings import Finding
from rngparity.report.progress import Progress
from rngparity.report.results import ExecutorReport, Outcome
from rngparity.running.reference import Reference
from rngparity.running.subject import Conditions
from rngparity.running.trial import Crash, Trial
from rngparity.running.variants import Variant
from rngparity.tracing.replay import align


@dataclass(frozen=True)
class CheckOptions:
    """What to ask of each executor."""

    properties: Sequence[str]
    seed: int
    require_eager: bool
    timeout: float | None


def unexamined(
    executor: Executor, options: CheckOptions, outcome: Outcome, device: str | None = None
) -> ExecutorReport:
    """The report of an executor that never ran, with one outcome for every property."""
    outcomes = dict.fromkeys(options.properties, outcome)
    return ExecutorReport(executor.name, outcomes, executor.is_reference, device, "not run")


def obstacle(reference: Reference, executor: Executor, options: CheckOptions) -> Outcome | None:
    """The outcome of every property, if running the executor would show nothing or must not be tried."""
    if reason := executor.refuses(reference.subject.fn):
        return Outcome(Status.SKIPPED, reasons=(reason,))
    trial, properties = Trial(reference, executor), [ALL_PROPERTIES[name] for name in options.properties]
    if reference.failure is not None:
        return None  # `check` has raised, unless some property can judge such a program
    if all(needs_draws in each.needs for each in properties) and (reason := needs_draws(trial)):
        return Outcome(Status.SKIPPED, reasons=(reason,))
    if not reference.run(reference.base, reference.seed).values:
        reason = "the function returns no tensor or number and writes to none, so there is nothing to compare"
        return Outcome(Status.INCONCLUSIVE, reasons=(reason,))
    if not reference.memo(_is_reproducible, lambda: _is_reproducible(reference)):
        reason = (
            "in eager itself, one seed gives different outputs: the function has state or a source of "
            "randomness that rngparity cannot reset"
        )
        return Outcome(Status.INCONCLUSIVE, reasons=(reason,))
    if reference.memo(_seeds_from_own_state, lambda: _seeds_from_own_state(reference)):
        reason = (
            "the function sets a generator itself, and its variables decide what the next call gives. "
            "rngparity resets them before each call, so frozen numbers would not show: pass the seed as an "
            "argument, or keep a torch.Generator"
        )
        return Outcome(Status.INCONCLUSIVE, reasons=(reason,))
    return None


def _seeds_from_own_state(reference: Reference) -> bool:
    """Whether an output repeats from call to call only because the program's variables are reset."""
    grad, seed = reference.base, reference.seed
    recording = reference.recording(grad)
    if not recording.reseeded:
        return False
    first, second = (run.values for run in reference.in_a_row(grad, seed, 2))
    reference.run_under(seed, Conditions(grad))
    with reference.subject.captured.carrying_python():
        try:
            carried = reference.run_under(seed, Conditions(grad)).values
        except Raised:  # it cannot be called twice, so no second call can be stale
            return False
    return any(
        identical(first[name], second.get(name)) and not identical(first[name], carried.get(name))
        for name in recording.random_values
    )


def _is_reproducible(reference: Reference) -> bool:
    comparator, seed = stream_comparator(reference, reference.base), reference.seed
    first, second = (reference.run_under(seed, Conditions(reference.base)).values for _ in range(2))
    if comparator.compare(first, second, seed, first, quick=True).exact:
        return True
    # Atomics on a GPU round differently each time. The comparator alone would take any variation for noise.
    are_close = all(
        value.shape == second[name].shape and torch.allclose(value, second[name], rtol=1e-4, equal_nan=True)
        for name, value in first.items()
    )
    return are_close and comparator.compare(first, second, seed, first).verdict is Verdict.SAME


def device_name(reference: Reference) -> str | None:
    if not reference.subject.is_on_cuda:
        return None
    return simulator.DEVICE_NAME if simulator.is_installed() else torch.cuda.get_device_name()


def examine(
    reference: Reference, executor: Executor, options: CheckOptions, progress: Progress
) -> ExecutorReport:
    device = device_name(reference)
    trial = Trial(reference, executor, require_eager=options.require_eager, on_compile=progress.compiling)
    outcomes: dict[str, Outcome] = {}
    results: dict[str, PropertyResult] = {}
    earlier: list[tuple[Topic, Finding]] = []
    for name in sorted(options.properties, key=lambda name: ALL_PROPERTIES[name].topic is Topic.ARITHMETIC):
        result = results[name] = PropertyResult(
            trial, name, ALL_PROPERTIES[name].topic, device, tuple(earlier)
        )
        ALL_PROPERTIES[name].judge(trial, result)
        outcomes[name] = result.outcome()
        earlier += [(ALL_PROPERTIES[name].topic, finding) for finding in outcomes[name].findings]
        progress.finished(name, outcomes[name])

    findings = [finding for _, finding in earlier]
    coverage, left = _coverage(trial)
    unmodelled = simulator.take_unmodelled_draws()
    return ExecutorReport(
        executor.name,
        {name: results[name].doubted(outcomes[name], findings) for name in options.properties},
        executor.is_reference,
        device,
        coverage,
        left,
        len(trial.compiles),
        {str(variant): tuple(tuple(map(str, f)) for f in cuts) for variant, cuts in trial.cuts().items()},
        tuple(f"eager's {op} is seeded here, but its numbers are not a GPU's" for op in unmodelled),
        _has_own_numbers(trial, findings),
    )


def _has_own_numbers(trial: Trial, findings: Sequence[Finding]) -> bool:
    is_miscompiled = any(finding.cause is Cause.MISCOMPILED for finding in findings)
    if trial.held_to_eager or is_miscompiled or not trial.compiles or trial.reference.failure is not None:
        return False
    with suppress(Crash, HarnessError, Raised):  # the properties have reported it
        return not has_eagers_outputs(trial, trial.baseline)
    return False


def _coverage(trial: Trial) -> tuple[str, tuple[tuple[Draw, str], ...]]:
    """How much the executor compiled, and the draws that it left to another."""
    if not trial.compiles:
        return "not run", ()
    if trial.reference.failure is not None:
        return "run to see whether it raises, as eager does", ()
    variant = next((Variant(grad) for grad in trial.modes if trial.has_run(Variant(grad))), trial.baseline)
    recording = trial.reference.recording(variant.grad)
    try:
        evidence = trial.run(variant, trial.reference.seed).evidence
        observed = trial.watched(variant).evidence.observed_draws if evidence.has_graphs else []
    except Crash:
        return "did not run", ()
    except HarnessError as bug:
        return f"unknown, because of {bug}", ()
    left = {index: "eager" for index, (site, _) in align(recording, observed).items() if site.loose}
    for (line, whom), count in Counter(evidence.coverage.delegated).items():
        there = [index for index, kernel in recording.kernels.items() if line in kernel.stack]
        left |= dict.fromkeys(there[:count], whom)
    return evidence.coverage.summary, tuple((recording.draws[index], left[index]) for index in sorted(left))
