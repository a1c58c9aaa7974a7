"""The same seed gives the same numbers, on the compiling call and after a recompile too."""

from collections import Counter
from dataclasses import replace

from rngparity.compare.streams import Verdict, stream_comparator
from rngparity.core.verdicts import Cause
from rngparity.diagnosis.causes import LabelledVariant, unseeded_draws
from rngparity.judging.contrasts import contrast, judge
from rngparity.judging.property import Property, needs_draws
from rngparity.judging.result import PropertyResult, Topic
from rngparity.report.findings import Explanation
from rngparity.running.subject import Conditions, Run
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant


def check(trial: Trial, result: PropertyResult) -> None:
    for grad in trial.modes:
        if grad is not Grad.NO_GRAD:
            with result.attempt():
                _repeat(trial, result, Variant(grad))
    with result.attempt():
        again = LabelledVariant("recompiled", replace(trial.baseline, recompiled=True))
        found = contrast(trial, LabelledVariant("first compiled", trial.baseline), again)
        judge(trial, result, found, "a recompile changes the random numbers")


def _repeat(trial: Trial, result: PropertyResult, variant: Variant) -> None:
    reference = trial.reference
    calls = range(len(reference.subject.inputs))
    for call in calls:
        for seed in reference.seeds:
            first = trial.run(variant, seed, call)
            second = trial.run_again(variant, seed, Conditions(variant.grad, call), as_left=True)
            headline = "one seed gives other numbers on a later call"
            if not _same(trial, result, variant, call, seed, first, second, headline):
                return
    # Other inputs may have caused a recompile, whose code now serves the earlier ones too.
    for call in calls[:-1]:
        for seed in reference.seeds:
            later = trial.run_again(variant, seed, Conditions(variant.grad, call))
            headline = "one seed gives other numbers once other inputs have been seen"
            if not _same(trial, result, variant, call, seed, trial.run(variant, seed, call), later, headline):
                return


def _same(
    trial: Trial,
    result: PropertyResult,
    variant: Variant,
    call: int,
    seed: int,
    first: Run,
    second: Run,
    headline: str,
) -> bool:
    comparator = stream_comparator(trial.reference, variant.grad, call)
    names = trial.reference.recording(variant.grad, call).random_values
    comparison = comparator.compare(first.values, second.values, seed, names)
    ends = second.ends_unlike(first)
    if comparison.verdict is Verdict.UNDECIDED:
        result.doubts(f"two calls with one seed differ slightly: {comparison.details[0]}")
    elif comparison.verdict is Verdict.DIFFERENT:
        result.fails(
            f"{headline} ({variant})", _explain(trial, variant, call, first, second), comparison.details, seed
        )
    elif ends:
        details = [f"the {name} generator ends elsewhere, so the next draws differ" for name in ends]
        result.fails(f"{headline} ({variant})", _explain(trial, variant, call, first, second), details, seed)
    else:
        result.holds()
        return True
    return False


def _explain(trial: Trial, variant: Variant, call: int, first: Run, second: Run) -> Explanation:
    if first.evidence.graph_safe != second.evidence.graph_safe:
        return unseeded_draws(trial, variant, call)
    draws = trial.reference.recording(variant.grad, call).draws
    baked = tuple(d for d in draws if first.moved(d.generator) and not second.moved(d.generator))
    if baked:
        return Explanation(Cause.FROZEN, baked, (("made on the first call only",),) * len(baked))
    recording = trial.reference.recording(variant.grad, call)
    before, after = (Counter(run.evidence.coverage.delegated) for run in (first, second))
    handed_on = {line: whom for line, whom in (after - before) + (before - after)}
    moved = {
        kernel.draw: (f"left to {whom} in only one of the two compilations",)
        for kernel in recording.kernels.values()
        for line, whom in handed_on.items()
        if line in kernel.stack
    }
    if moved:
        return Explanation(Cause.ALGORITHM, tuple(moved), tuple(moved.values()))
    return Explanation(Cause.UNKNOWN, tuple(draws))


PROPERTY = Property("replay", check, Topic.STREAMS, needs=(needs_draws,))
