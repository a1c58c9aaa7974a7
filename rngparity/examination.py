"""Checking one program under one executor, in this process."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rngparity import simulator
from rngparity.backends.executor import Executor
from rngparity.numerics.yardstick import Verdict, yardstick
from rngparity.properties import PROPERTIES, exceptions
from rngparity.properties.tally import Tally
from rngparity.reporting.progress import Progress
from rngparity.reporting.report import ExecutorReport, Outcome, Status
from rngparity.reporting.wording import describe
from rngparity.running.reference import Reference
from rngparity.running.subject import Conditions
from rngparity.running.trial import Crash, Trial
from rngparity.tracing.alignment import align
from rngparity.tracing.draw import Draw


@dataclass(frozen=True)
class Plan:
    """What to ask of each executor."""

    properties: Sequence[str]
    seed: int
    require_eager: bool
    timeout: float | None


def unexamined(
    executor: Executor, plan: Plan, status: Status, reason: str, device: str | None = None
) -> ExecutorReport:
    outcomes = dict.fromkeys(plan.properties, Outcome(status, (), (reason,), (reason,) * (status == "error")))
    return ExecutorReport(executor.name, outcomes, executor.traits.family == "eager", device, "not run")


def _without_streams(reference: Reference) -> str | None:
    """Why there is nothing for any property but `values` to check."""
    if reference.failure is not None:
        return f"the function fails in eager PyTorch: {describe(reference.failure)}"
    calls = range(len(reference.subject.inputs))
    if not any(reference.recording(grad, call).draws for grad in reference.modes for call in calls):
        return "the function makes no random draws"
    return None


def obstacle(reference: Reference, executor: Executor, plan: Plan) -> tuple[Status, str] | None:
    """Why running the executor would show nothing, or must not be tried."""
    if executor.traits.lowers_programs and not hasattr(reference.subject.fn, "program"):
        return "skipped", "it takes generated programs only"
    if "values" not in plan.properties and (reason := _without_streams(reference)):
        return "skipped", reason
    if reference.failure is not None:
        return None
    if not reference.remember(_is_reproducible, lambda: _is_reproducible(reference)):
        return "inconclusive", (
            "in eager itself, one seed gives different outputs: the function has state or a source of "
            "randomness that rngparity cannot reset"
        )
    return None


def _is_reproducible(reference: Reference) -> bool:
    stick, seed = yardstick(reference, reference.base), reference.seed
    first, second = (reference.run_under(seed, Conditions(reference.base)).values for _ in range(2))
    if stick.compare(first, second, seed, first, quick=True).exact:
        return True
    # Atomics on a GPU round differently each time. The yardstick would take any other unrest for noise too.
    return (
        all(
            value.shape == second[name].shape
            and torch.allclose(value, second[name], rtol=1e-4, equal_nan=True)
            for name, value in first.items()
        )
        and stick.compare(first, second, seed, first).verdict is Verdict.SAME
    )


def device_name(reference: Reference) -> str | None:
    if not reference.subject.is_on_cuda:
        return None
    return simulator.DEVICE_NAME if simulator.is_installed() else torch.cuda.get_device_name()


def examine(reference: Reference, executor: Executor, plan: Plan, progress: Progress) -> ExecutorReport:
    device = device_name(reference)
    trial = Trial(
        reference,
        executor,
        require_eager=plan.require_eager,
        on_compile=lambda variant: progress.compiling(str(variant)),
    )
    outcomes: dict[str, Outcome] = {}
    no_streams = _without_streams(reference)
    for name in plan.properties:
        tally = Tally(
            trial, name, device, [each for outcome in outcomes.values() for each in outcome.findings]
        )
        with tally.attempt():
            if no_streams and name != "values":
                tally.skips(no_streams)
            elif reference.failure is not None:
                exceptions.check(trial, tally)
            else:
                PROPERTIES[name](trial, tally)
        outcomes[name] = tally.outcome()
        progress.finished(name, outcomes[name])

    coverage, left = _coverage(trial)
    notes = [
        f"eager's {op} is seeded here, but its numbers are not a GPU's"
        for op in simulator.take_unmodelled_draws()
    ]
    segments = {
        str(variant): tuple(tuple(map(str, fusion)) for fusion in cuts)
        for variant, cuts in trial.cuts().items()
    }
    is_reference = executor.traits.family == "eager"
    return ExecutorReport(
        executor.name,
        outcomes,
        is_reference,
        device,
        coverage,
        left,
        len(trial.compiles),
        segments,
        tuple(notes),
    )


def _coverage(trial: Trial) -> tuple[str, tuple[tuple[Draw, str], ...]]:
    if not trial.compiles:
        return "not run", ()
    if trial.reference.failure is not None:
        return "run to see whether it raises, as eager does", ()
    recording = trial.reference.recording(trial.baseline.grad)
    try:
        evidence = trial.run(trial.baseline, trial.reference.seed).evidence
        sightings = trial.watched(trial.baseline).evidence.sightings if evidence.graphs else []
    except Crash:
        return "did not run", ()
    left = {index: "eager" for index, (site, _) in align(recording, sightings).items() if site.loose}
    for (line, whom), count in Counter(evidence.coverage.delegated).items():
        there = [index for index, kernel in recording.kernels.items() if line in kernel.stack]
        left |= dict.fromkeys(there[:count], whom)
    return evidence.coverage.summary, tuple((recording.draws[index], left[index]) for index in sorted(left))
