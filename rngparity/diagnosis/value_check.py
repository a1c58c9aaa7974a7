"""The float64 verdict on one variant: identical, rounding or wrong, for each output and each gradient.

The variant is called several times, with other seeds and varied inputs. A tensor is wrong if
- on any one call its error is beyond what rounding can do, the ties that it may flip included; or
- on every call it is beyond the rounding bound, which is what rounding does when it flips no tie. A deep ReLU
  network has ties on most calls, and they would otherwise hide an error a thousand times the noise.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from rngparity.compare.distance import Distance
from rngparity.compare.float64 import NoReference
from rngparity.compare.metadata import Discrepancy, Mismatch
from rngparity.compare.reference_runs import CallSpec, Diverged, EagerReplay, ObservedCall, observe
from rngparity.compare.streams import Verdict, stream_comparator
from rngparity.compare.values import ValueComparison, is_finite
from rngparity.core.blame import Raised
from rngparity.core.draws import is_torchs_default
from rngparity.diagnosis.schedules import schedulable
from rngparity.diagnosis.stream_recovery import StreamHypothesis, exposed_streams, recover_streams
from rngparity.report.accuracy import Accuracy, Grade
from rngparity.running.reference import Reference
from rngparity.running.subject import Run
from rngparity.running.trial import Crash, Trial
from rngparity.running.variants import Variant
from rngparity.tracing.recording import RecordedKernel
from rngparity.tracing.replay import StreamSource

CALLS, CALLS_FOR_A_SUSPECT = 5, 12


@dataclass(frozen=True)
class ValueCheck:
    """What the calls of one variant showed.

    Attributes:
        spec: The call on which the mismatches were seen, or else the first.
        unexplained: The tensors that differ, for which the executor's streams could not be established.
        no_reference: Why no float64 reference could be built.
        compared: There was anything to compare.
    """

    spec: CallSpec
    mismatches: Sequence[Mismatch] = ()
    accuracies: Sequence[Accuracy] = ()
    unexplained: Sequence[str] = ()
    no_reference: str | None = None
    compared: bool = True
    comparison: ValueComparison | None = field(default=None, repr=False)


def check_values(trial: Trial, first: CallSpec, count: int = CALLS, *, measure: bool = True) -> ValueCheck:
    """Judge `count` calls, beginning with `first`.

    Without `measure`, only what differs from eager is measured, and a pass has no accuracies.
    """
    recording = trial.reference.recording(first.grad, first.call)
    best = ValueCheck(first, unexplained=tuple(recording.random_values))
    for hypothesis, confirmed in _candidates(trial, Variant(first.grad), first.call):
        try:
            found = _CallSeries(hypothesis, first, measure).run(count)
            # Streams that give all the observed values need no other confirmation.
            certain = [each for each in found.mismatches if _is_certain(hypothesis, confirmed, found, each)]
        except Diverged:
            continue
        doubtful = [each.name for each in found.mismatches if each not in certain]
        rows = [row for row in found.accuracies if not _is_part_of(found, row, doubtful)]
        found = replace(found, mismatches=certain, unexplained=doubtful, accuracies=rows, comparison=None)
        if not doubtful:
            return found
        best = found if len(certain) >= len(best.mismatches) else best
    return best


def _is_part_of(found: ValueCheck, row: Accuracy, names: Sequence[str]) -> bool:
    return found.comparison is not None and found.comparison.whole_name(row.name) in names


def _candidates(trial: Trial, variant: Variant, call: int) -> Iterator[tuple[StreamHypothesis, bool]]:
    """Ways to get the executor's streams, and whether a replay has confirmed them on the outputs."""
    draws = schedulable(trial.reference.recording(variant.grad, call))
    trial.run(variant, trial.reference.seed, call)
    hypothesis = None
    with suppress(Crash):  # of an exposure, which is not the user's program
        hypothesis = recover_streams(trial, variant, call) if draws else None
    if hypothesis is not None:
        yield hypothesis, True
    if (
        draws
        and not (hypothesis and hypothesis.exposed)
        and (exposed := exposed_streams(trial, variant, call))
    ):
        yield exposed, False
    if hypothesis is None:
        yield StreamHypothesis(trial, variant, call), False


class _CallSeries:
    """Successive calls of one variant, each compared with eager under one hypothesis of its streams."""

    def __init__(self, hypothesis: StreamHypothesis, first: CallSpec, measure: bool) -> None:
        self._hypothesis, self._first, self._measure = hypothesis, first, measure
        self._errors: dict[str, list[Distance]] = defaultdict(list)
        self._allowances: dict[str, list[Distance]] = defaultdict(list)
        self._rounded: set[str] = set()

    def run(self, count: int) -> ValueCheck:
        rows: list[Accuracy] = []
        suspects: list[str] = []
        for nth in range(CALLS_FOR_A_SUSPECT):
            if nth >= count and not suspects:
                break
            spec, comparison = self._compare_call(nth)
            mismatches: list[Mismatch] = []
            try:
                mismatches += comparison.exact_mismatches()
                settled = {each.name for each in mismatches} - comparison.observed.metadata.forms.keys()
                mismatches += [each for each in comparison.numeric_mismatches() if each.name not in settled]
                measures = nth == 0 and self._measure
                if measures:
                    rows = self._rows(comparison, mismatches)
                if not mismatches:
                    suspects = self._note(comparison, suspects if nth >= count else [], always=measures)
                if not mismatches and nth == CALLS_FOR_A_SUSPECT - 1:
                    mismatches = [comparison.as_wrong(name) for name in suspects]
                if mismatches:
                    rows = rows if measures else self._rows(comparison, mismatches)
                    return ValueCheck(spec, mismatches, rows, comparison=comparison)
            except NoReference as reason:
                return ValueCheck(spec, mismatches, no_reference=str(reason), comparison=comparison)
        rows = [self._overall(row) for row in rows]
        return ValueCheck(self._first, accuracies=rows, compared=bool(self._errors))

    def _rows(self, comparison: ValueComparison, mismatches: Sequence[Mismatch]) -> list[Accuracy]:
        wrong = {each.name for each in mismatches}

        def grade(name: str) -> Grade:
            if name not in comparison.differing:
                return "identical"
            return "wrong" if comparison.whole_name(name) in wrong else "rounding"

        return [comparison.accuracy(name, grade(name)) for name in comparison.names]

    def _overall(self, row: Accuracy) -> Accuracy:
        grade: Grade = "rounding" if row.name in self._rounded else "identical"
        return replace(row, grade=grade, detectable=self._rounding_bound(row.name).rms)

    def _note(self, comparison: ValueComparison, suspects: Sequence[str], always: bool) -> list[str]:
        """Note this call's errors. Returns the tensors that exceeded the rounding bound on every call."""
        self._rounded.update(comparison.differing)
        present = set(suspects).intersection(comparison.names)
        nearest = comparison.from_any_honest_run(present) if present else {}
        first = not self._errors
        for name in {*comparison.names, *self._errors}:
            differs = name in comparison.differing
            if not first and not self._errors[name]:  # it was absent, and so not wrong, on an earlier call
                self._errors[name].append(Distance())
            error = nearest.get(name, comparison.from_eager(name)) if differs else Distance()
            self._errors[name].append(error)
            if name in comparison.names and (always or comparison.differing):
                self._allowances[name].append(comparison.allowance(name))
        bounds = {name: self._rounding_bound(name) for name in comparison.differing}
        return [name for name in bounds if not any(e.within(1, bounds[name]) for e in self._errors[name])]

    def _rounding_bound(self, name: str) -> Distance:
        """The lower quartile of the allowances: that of a call on which jitter flipped no tie."""
        allowances = self._allowances[name]
        rms, largest = (sorted(getattr(each, norm) for each in allowances) for norm in ("rms", "largest"))
        return Distance(rms[len(rms) // 4], largest[len(rms) // 4])

    def _compare_call(self, nth: int) -> tuple[CallSpec, ValueComparison]:
        trial, hypothesis = self._hypothesis.trial, self._hypothesis
        reference = trial.reference
        as_given = replace(self._first, seed=reference.seeds[nth % len(reference.seeds)])
        varied = replace(as_given, variation=nth)
        for spec in dict.fromkeys([varied, as_given] if self._can_vary(varied) else [as_given]):
            observed = _observe(trial, hypothesis.variant, spec)
            try:
                replay = EagerReplay(reference, spec, observed.run.start, _sources(hypothesis, spec))
            except Diverged:
                if spec == as_given:
                    raise
            else:
                break
        return spec, ValueComparison(observed, replay, salt=nth + 1)

    def _can_vary(self, spec: CallSpec) -> bool:
        reference, hypothesis = self._hypothesis.trial.reference, self._hypothesis
        if not spec.variation:
            return False
        kernels = hypothesis.recording(spec.seed).kernels.values()
        if hypothesis.schedule is not None and any(map(_has_computed_parameters, kernels)):
            return False  # a schedule draws with the parameters that were recorded
        return reference.memo((_is_valid, spec), partial(_is_valid, reference, spec))


def _has_computed_parameters(recorded: RecordedKernel) -> bool:
    call = recorded.kernel
    parameters = [value for name, value in call.arguments.items() if name not in ("self", "input")]
    return (call.reads_self and "dropout" not in call.name) or any(hasattr(p, "shape") for p in parameters)


def _is_valid(reference: Reference, spec: CallSpec) -> bool:
    """Eager must take the varied inputs, and have no more trouble with them than with the given ones."""
    given = reference.run(spec.grad, spec.seed, spec.call).values
    try:
        run = reference.run_under(spec.seed, replace(spec.conditions(reference.subject), backward=None))
    except Raised:
        return False
    finite = [name for name, value in given.items() if is_finite(value)]
    return run.values.keys() == given.keys() and all(is_finite(run.values[name]) for name in finite)


def _observe(trial: Trial, variant: Variant, spec: CallSpec) -> ObservedCall:
    call: Callable[..., Run] = partial(trial.run_again, variant, spec.seed)
    return observe(trial.reference.subject, spec, call)


@contextmanager
def _exposing() -> Iterator[None]:
    try:
        yield
    except Crash as crash:
        raise Diverged(str(crash)) from None


def _sources(hypothesis: StreamHypothesis, spec: CallSpec) -> Mapping[int, StreamSource]:
    with _exposing():
        if hypothesis.exposed is not None and spec.variation:
            conditions = replace(spec.conditions(hypothesis.trial.reference.subject), backward=None)
            run = hypothesis.trial.run_again(hypothesis.exposed, spec.seed, conditions)
            return hypothesis.sources_in(run, spec.seed)
        if (sources := hypothesis.sources(spec.seed)) is None:
            raise Diverged("it makes other draws")
        return sources


def _is_certain(hypothesis: StreamHypothesis, confirmed: bool, found: ValueCheck, mismatch: Mismatch) -> bool:
    """Whether the mismatch cannot be due to a wrong guess at the executor's streams."""
    trial, spec, comparison, name = hypothesis.trial, found.spec, found.comparison, mismatch.name
    assert comparison is not None
    reference, recording = trial.reference, hypothesis.recording(spec.seed)
    is_gradient = name in comparison.observed.tensors and name not in comparison.observed.run.values
    if (
        not recording.draws
        or mismatch.kind is Discrepancy.OVERWRITTEN
        or name not in comparison.differing
        or name in comparison.observed.without_gradient
    ):
        return True
    comparator = stream_comparator(reference, spec.grad, spec.call, gradients=is_gradient)
    if not (comparator.responds(name) or name in recording.random_values):
        return True
    if not _other_generators_agree(comparison):
        return False
    if mismatch.kind in (Discrepancy.WRONG, Discrepancy.NOT_FINITE) and comparator.is_below_every_effect(
        name, comparison.from_eager(name)
    ):
        return True
    if hypothesis.exposed is None:
        shown = stream_comparator(reference, spec.grad, spec.call).shows_every_draw
        return not schedulable(recording) or (confirmed and is_gradient and shown and _outputs_agree(found))
    # An exposure that has changed nothing shows the streams of the unaltered variant.
    own = comparison.observed.tensors
    key = (_observe, hypothesis, spec)
    with _exposing():
        exposed = trial.memo(key, partial(_observe, trial, hypothesis.exposed, spec)).tensors
    live = recording.live().intersection(schedulable(recording))
    if not live <= (hypothesis.sources(spec.seed) or {}).keys():
        return False
    return comparator.compare(exposed, own, spec.seed, [name], quick=True).verdict is Verdict.SAME


def _outputs_agree(found: ValueCheck) -> bool:
    assert found.comparison is not None
    return not any(each.name in found.comparison.observed.run.values for each in found.mismatches)


def _other_generators_agree(comparison: ValueComparison) -> bool:
    """Python's, NumPy's and private draws are not replayed. They are eager's if they end where eager's do."""
    diverged = comparison.observed.run.ends_unlike(comparison.eagers.run)
    return all(map(is_torchs_default, diverged))
