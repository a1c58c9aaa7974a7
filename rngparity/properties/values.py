"""Given the same streams, all that a call computes and does agrees with eager, up to honest rounding."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rngparity.compare.metadata import Discrepancy, Mismatch
from rngparity.compare.reference_runs import CallSpec
from rngparity.core.verdicts import Cause
from rngparity.core.wording import count
from rngparity.diagnosis.localize import locate
from rngparity.diagnosis.stream_recovery import has_eagers_outputs
from rngparity.diagnosis.value_check import CALLS, ValueCheck, check_values
from rngparity.judging.drawing_backward import judge_drawing_backward, judge_sparse_gradients
from rngparity.judging.eager_backward import eager_backward, has_sparse_gradients, no_gradient
from rngparity.judging.eager_failures import check_raises_too
from rngparity.judging.gradients import ignores_generators
from rngparity.judging.property import Property, needs_compiler
from rngparity.judging.result import PropertyResult, Topic
from rngparity.report.accuracy import Accuracy, share
from rngparity.report.findings import Explanation
from rngparity.running.subject import gradient_name
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant

FURTHER_CALLS = 2
"""For each further grad mode, and each further call of an `args` function."""
MAX_DETAILS = 3
_OF_FORWARD = (Topic.STREAMS, Topic.EAGERS_STREAMS)
_COARSE = 0.005
"""A pass that could have missed an error of this share says how to look closer."""


def check(trial: Trial, result: PropertyResult) -> None:
    measured = False
    for first in _first_calls(trial, result):
        with result.attempt():
            found = check_values(trial, first, FURTHER_CALLS if measured else CALLS, measure=not measured)
            if _backward_redraws(trial, result, found) or _has_sparse_gradients(trial, result, found):
                found = check_values(trial, replace(first, backward=False), measure=not measured)
            _enter(trial, result, found)
            measured = True
        if result.has_found(Discrepancy.WRONG):
            break


def _first_calls(trial: Trial, result: PropertyResult) -> Iterator[CallSpec]:
    """With grad first, as it shows the most."""
    reference = trial.reference
    backward = Grad.ON in trial.modes and bool(reference.subject.differentiable(0))
    modes = [Grad.ON, reference.base] if backward else [reference.base]
    if backward and (absent := no_gradient(reference)) and not absent.is_certain:
        if absent.is_ours:
            result.doubts(f"no gradients: {absent.reason}")
        else:
            result.skips(f"no gradients: {absent.reason}")
        backward = False
    # `no_grad` is not worth a compile, for the variant or for its streams.
    with result.attempt():
        no_grad = Variant(Grad.NO_GRAD)
        if Grad.NO_GRAD in trial.modes and no_grad in trial.compiles and has_eagers_outputs(trial, no_grad):
            modes.append(Grad.NO_GRAD)
    for grad in dict.fromkeys(modes):
        for call in range(len(reference.subject.inputs)):
            yield CallSpec(grad, call, reference.seed, backward=backward and grad is Grad.ON)


def _gradient_names(trial: Trial, spec: CallSpec) -> set[str]:
    return set(map(gradient_name, trial.reference.subject.differentiable(spec.call)))


def _backward_redraws(trial: Trial, result: PropertyResult, found: ValueCheck) -> bool:
    """Whether new numbers in backward keep the gradients from being compared as the other values are.

    A fault of that kind is reported here only if no other property has reported it.
    """
    names = [*(each.name for each in found.mismatches), *found.unexplained]
    if _gradient_names(trial, found.spec).isdisjoint(names):
        return False
    for topic, finding in result.earlier:
        if topic is Topic.RECOMPUTATION and finding.cause is Cause.REDRAWN:
            result.defers(
                f"the gradients cannot be judged, as backward draws new numbers; see `{finding.property}`"
            )
            return True
    if no_gradient(trial.reference) is None and eager_backward(trial.reference).draws:
        if found.spec.call:
            result.doubts(f"backward draws, and the gradients of call {found.spec.call} are not eager's")
        elif any(topic is Topic.RECOMPUTATION for topic, _ in result.earlier):
            result.defers("the gradients are not eager's; see `backward`")
        else:
            judge_drawing_backward(trial, result)
        return True
    has_draws = bool(trial.reference.recording(Grad.ON, found.spec.call).draws)
    return has_draws and not ignores_generators(trial, result, found.spec.seed)


def _has_sparse_gradients(trial: Trial, result: PropertyResult, found: ValueCheck) -> bool:
    """Whether they are what stands in the way of a float64 reference. If so, they are judged here."""
    spec, reference = found.spec, trial.reference
    if found.no_reference is None or not spec.backward or spec.call or not has_sparse_gradients(reference):
        return False
    if any(topic is Topic.RECOMPUTATION for topic, _ in result.earlier):
        result.defers("the gradients are not eager's; see `backward`")
    elif eager_backward(reference).draws:
        judge_drawing_backward(trial, result)
    else:
        judge_sparse_gradients(trial, result)
    return True


def _enter(trial: Trial, result: PropertyResult, found: ValueCheck) -> None:
    recording = trial.reference.recording(found.spec.grad, found.spec.call)
    in_the_way: dict[Topic, str] = {}  # the faults in streams that these values depend on
    for topic, finding in result.earlier:
        if finding.cause is not Cause.MISCOMPILED and (topic in _OF_FORWARD or recording.from_backward):
            in_the_way.setdefault(topic, finding.property)
    doubtful = set()
    if Topic.EAGERS_STREAMS in in_the_way and len(recording.draws) > len(recording.kernels):
        # Python's and NumPy's numbers are not replayed, and are known not to be eager's.
        doubtful = {each.name for each in found.mismatches if each.is_numeric}
    elif Topic.RECOMPUTATION in in_the_way:  # a training step, whose gradients are among its values
        doubtful = {each.name for each in found.mismatches}.intersection(recording.from_backward)
    mismatches = [each for each in found.mismatches if each.name not in doubtful]
    unexplained = [*found.unexplained, *doubtful]
    if not doubtful:
        result.measures(found.accuracies, replacing=bool(mismatches) and not result.has_failed)

    by_kind = defaultdict(list)
    for mismatch in mismatches:
        by_kind[mismatch.kind].append(mismatch)
    for kind, alike in by_kind.items():
        if not result.has_found(kind):
            details = list(_details(trial, found.spec, alike))
            result.fails(kind.value, Explanation(Cause.MISCOMPILED), details, found.spec.seed, key=kind)

    if found.no_reference is not None:
        result.doubts(f"no float64 reference can be built: {found.no_reference}")
    elif unexplained and in_the_way:
        result.defers(f"eager cannot be given the same streams; see `{next(iter(in_the_way.values()))}`")
    elif unexplained:
        result.doubts(
            f"{unexplained[0]} differs from eager's, and the executor's streams could not be established: "
            "other numbers could do that, and so could a miscompile"
        )
    elif not mismatches and not found.compared:
        result.skips("the function returns nothing, and writes to nothing")
    elif not mismatches:
        result.holds(_summary(found.accuracies) if found.accuracies else None)


def _details(trial: Trial, spec: CallSpec, alike: Sequence[Mismatch]) -> Iterator[str]:
    yield from (each.detail for each in alike[:MAX_DETAILS])
    if len(alike) > MAX_DETAILS:
        yield f"and {len(alike) - MAX_DETAILS} more"
    circumstances = [spec.grad.value]
    if spec.call:
        circumstances.append(f"with the inputs of call {spec.call}")
    if spec.variation:
        circumstances.append(f"on variation {spec.variation} of the inputs")
    yield f"seen {', '.join(circumstances)}"
    if trial.localizes and (names := [each.name for each in alike if each.is_numeric]):
        forward = not _gradient_names(trial, spec).issuperset(names)
        where = replace(spec, backward=not forward)
        yield from trial.memo((locate, forward), lambda: locate(trial, where))


def _summary(rows: Sequence[Accuracy]) -> str:
    rounded = sum(row.grade == "rounding" for row in rows)
    counts = {"identical to eager's": len(rows) - rounded, "apart by rounding only": rounded}
    summary = ", ".join(f"{count(number, 'tensor')} {words}" for words, number in counts.items() if number)
    sized = [row for row in rows if row.size]
    if not sized:
        return summary
    weakest = max(sized, key=lambda row: row.relative(row.detectable))
    limit = weakest.relative(weakest.detectable)
    if not limit:
        return f"{summary}; any error would show"
    summary += f"; the smallest detectable error is {share(limit)} or less"
    if len(sized) > 1:
        summary += f" ({weakest.name})"
    if limit > _COARSE:
        summary += "; widen=torch.float32 or float64 makes the same check in a finer dtype"
    return summary


PROPERTY = Property(
    "values", check, Topic.ARITHMETIC, needs=(needs_compiler,), if_eager_fails=check_raises_too
)
