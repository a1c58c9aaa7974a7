"""The float64 verdict on one variant: identical, rounding or wrong, for each output and each gradient.

The variant is called on several occasions, with other seeds and varied inputs. A tensor is wrong if
- on any one occasion its error is beyond what rounding can do, the ties that it may flip included; or
- on every occasion it is beyond what rounding does when it flips no tie. A deep ReLU network has ties on
  most occasions, and they would otherwise hide an error a thousand times the noise.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from rngparity.explaining.accounts import Account, account_for, exposure_of
from rngparity.explaining.schedules import schedulable
from rngparity.numerics.distance import Distance
from rngparity.numerics.float64 import NoReference
from rngparity.numerics.footprints import Mismatch
from rngparity.numerics.sides import EagerSide, Observed, Occasion, Strayed, observe
from rngparity.numerics.specimens import NOT_FINITE, WRONG, Specimen, whole_name
from rngparity.numerics.yardstick import Verdict, yardstick
from rngparity.reporting.accuracy import Accuracy, Grade
from rngparity.running.reference import Reference
from rngparity.running.subject import Run
from rngparity.running.trial import Crash, Trial
from rngparity.running.variants import Variant
from rngparity.tracing.recording import RecordedKernel
from rngparity.tracing.replay import Source

OCCASIONS, OCCASIONS_FOR_A_SUSPECT = 5, 12


@dataclass(frozen=True)
class Audit:
    """Attributes:
    occasion: Where the mismatches were seen, or else the first.
    unexplained: The tensors that differ, for which the executor's streams could not be established.
    no_reference: Why no float64 reference could be built.
    compared: There was anything to compare.
    """

    occasion: Occasion
    mismatches: Sequence[Mismatch] = ()
    accuracies: Sequence[Accuracy] = ()
    unexplained: Sequence[str] = ()
    no_reference: str | None = None
    compared: bool = True
    specimen: Specimen | None = field(default=None, repr=False)


def audit(trial: Trial, first: Occasion, count: int = OCCASIONS, *, measure: bool = True) -> Audit:
    """Without `measure`, only what differs from eager is measured, and a pass has no accuracies."""
    best = Audit(first, unexplained=tuple(trial.reference.recording(first.grad, first.call).random_values))
    for account, confirmed in _candidates(trial, Variant(first.grad), first.call):
        try:
            found = _Series(account, first, measure).run(count)
            # Streams that give all the observed values need no other confirmation.
            certain = [each for each in found.mismatches if _is_certain(account, confirmed, found, each)]
        except Strayed:
            continue
        doubtful = [each.name for each in found.mismatches if each not in certain]
        rows = [row for row in found.accuracies if whole_name(row.name) not in doubtful]
        found = replace(found, mismatches=certain, unexplained=doubtful, accuracies=rows, specimen=None)
        if not doubtful:
            return found
        best = found if len(certain) >= len(best.mismatches) else best
    return best


def _candidates(trial: Trial, variant: Variant, call: int) -> Iterator[tuple[Account, bool]]:
    """Ways to get the executor's streams, and whether a replay has confirmed them on the outputs."""
    draws = schedulable(trial.reference.recording(variant.grad, call))
    trial.run(variant, trial.reference.seed, call)
    account = None
    with suppress(Crash):  # of an exposure, which is not the user's program
        account = account_for(trial, variant, call) if draws else None
    if account is not None:
        yield account, True
    if draws and not (account and account.exposed) and (exposed := exposure_of(trial, variant, call)):
        yield exposed, False
    if account is None:
        yield Account(trial, variant, call), False


class _Series:
    def __init__(self, account: Account, first: Occasion, measure: bool) -> None:
        self._account, self._first, self._measure = account, first, measure
        self._errors: dict[str, list[Distance]] = defaultdict(list)
        self._allowances: dict[str, list[Distance]] = defaultdict(list)
        self._rounded: set[str] = set()

    def run(self, count: int) -> Audit:
        rows: list[Accuracy] = []
        suspects: list[str] = []
        for nth in range(OCCASIONS_FOR_A_SUSPECT):
            if nth >= count and not suspects:
                break
            occasion, specimen = self._specimen(nth)
            mismatches: list[Mismatch] = []
            try:
                mismatches += specimen.exact_mismatches()
                settled = {
                    each.name for each in mismatches if each.name not in specimen.observed.footprint.forms
                }
                mismatches += [each for each in specimen.numeric_mismatches() if each.name not in settled]
                if nth == 0 and self._measure:
                    rows = self._rows(specimen, mismatches)
                if not mismatches:
                    suspects = self._note(
                        specimen, suspects if nth >= count else [], always=nth == 0 and self._measure
                    )
                if not mismatches and nth == OCCASIONS_FOR_A_SUSPECT - 1:
                    mismatches = [specimen.as_wrong(name) for name in suspects]
                if mismatches:
                    rows = rows if nth == 0 and self._measure else self._rows(specimen, mismatches)
                    return Audit(occasion, mismatches, rows, specimen=specimen)
            except NoReference as reason:
                return Audit(occasion, mismatches, no_reference=str(reason), specimen=specimen)
        return Audit(
            self._first, accuracies=[self._overall(row) for row in rows], compared=bool(self._errors)
        )

    def _rows(self, specimen: Specimen, mismatches: Sequence[Mismatch]) -> list[Accuracy]:
        wrong = {each.name for each in mismatches}

        def grade(name: str) -> Grade:
            return (
                "identical"
                if name not in specimen.differing
                else "wrong"
                if whole_name(name) in wrong
                else "rounding"
            )

        return [specimen.accuracy(name, grade(name)) for name in specimen.names]

    def _overall(self, row: Accuracy) -> Accuracy:
        grade: Grade = "rounding" if row.name in self._rounded else "identical"
        return replace(row, grade=grade, detectable=self._calm(row.name).rms)

    def _note(self, specimen: Specimen, suspects: Sequence[str], always: bool) -> list[str]:
        """Gives the tensors whose error has so far always been beyond the calm."""
        self._rounded.update(specimen.differing)
        nearest = specimen.from_any_honest_run(set(suspects).intersection(specimen.names)) if suspects else {}
        first = not self._errors
        for name in {*specimen.names, *self._errors}:
            differs = name in specimen.differing
            self._errors[name] += [Distance()] * (not first and not self._errors[name])
            self._errors[name].append(nearest.get(name, specimen.from_eager(name)) if differs else Distance())
            if name in specimen.names and (always or specimen.differing):
                self._allowances[name].append(specimen.allowance(name))
        return [
            name
            for name in specimen.differing
            if not any(error.within(1, self._calm(name)) for error in self._errors[name])
        ]

    def _calm(self, name: str) -> Distance:
        """The lower quartile of the allowances: that of an occasion on which jitter flipped no tie."""
        allowances = self._allowances[name]
        rms, largest = (sorted(getattr(each, norm) for each in allowances) for norm in ("rms", "largest"))
        return Distance(rms[len(rms) // 4], largest[len(rms) // 4])

    def _specimen(self, nth: int) -> tuple[Occasion, Specimen]:
        trial, account = self._account.trial, self._account
        reference = trial.reference
        as_given = replace(self._first, seed=reference.seeds[nth % len(reference.seeds)])
        varied = replace(as_given, variation=nth)
        for occasion in dict.fromkeys([varied, as_given] if self._can_vary(varied) else [as_given]):
            observed = _observe(trial, account.variant, occasion)
            try:
                side = EagerSide(reference, occasion, observed.run.start, _sources(account, occasion))
            except Strayed:
                if occasion == as_given:
                    raise
            else:
                break
        return occasion, Specimen(observed, side, salt=nth + 1)

    def _can_vary(self, occasion: Occasion) -> bool:
        reference, account = self._account.trial.reference, self._account
        if not occasion.variation:
            return False
        kernels = account.recording(occasion.seed).kernels.values()
        if account.schedule is not None and any(map(_has_computed_parameters, kernels)):
            return False  # a schedule draws with the parameters that were recorded
        return reference.remember((_is_valid, occasion), partial(_is_valid, reference, occasion))


def _has_computed_parameters(recorded: RecordedKernel) -> bool:
    call = recorded.kernel
    parameters = [value for name, value in call.arguments.items() if name not in ("self", "input")]
    return (call.reads_self and "dropout" not in call.name) or any(hasattr(p, "shape") for p in parameters)


def _is_valid(reference: Reference, occasion: Occasion) -> bool:
    """Eager must take the varied inputs, and have no more trouble with them than with the given ones."""
    given = reference.run(occasion.grad, occasion.seed, occasion.call).values
    try:
        run = reference.run_under(
            occasion.seed, replace(occasion.conditions(reference.subject), backward=None)
        )
    except Exception:
        return False
    finite = [name for name, value in given.items() if value.isfinite().all()]
    return run.values.keys() == given.keys() and all(run.values[name].isfinite().all() for name in finite)


def _observe(trial: Trial, variant: Variant, occasion: Occasion) -> Observed:
    call: Callable[..., Run] = partial(trial.run_again, variant, occasion.seed)
    return observe(trial.reference.subject, occasion, call)


@contextmanager
def _exposing() -> Iterator[None]:
    try:
        yield
    except Crash as crash:
        raise Strayed(str(crash)) from None


def _sources(account: Account, occasion: Occasion) -> Mapping[int, Source]:
    with _exposing():
        if account.exposed is not None and occasion.variation:
            conditions = replace(occasion.conditions(account.trial.reference.subject), backward=None)
            run = account.trial.run_again(account.exposed, occasion.seed, conditions)
            return account.sources_in(run, occasion.seed)
        if (sources := account.sources(occasion.seed)) is None:
            raise Strayed("it makes other draws")
        return sources


def _is_certain(account: Account, confirmed: bool, found: Audit, mismatch: Mismatch) -> bool:
    """Whether the mismatch cannot be due to a wrong guess at the executor's streams."""
    trial, occasion, specimen, name = account.trial, found.occasion, found.specimen, mismatch.name
    assert specimen is not None
    reference, recording = trial.reference, account.recording(occasion.seed)
    is_gradient = name in specimen.observed.tensors and name not in specimen.observed.run.values
    if not recording.draws or name not in specimen.differing or name in specimen.observed.without_gradient:
        return True
    stick = yardstick(reference, occasion.grad, occasion.call, gradients=is_gradient)
    if not (stick.responds(name) or name in recording.random_values):
        return True
    if not _other_generators_agree(specimen):
        return False
    if mismatch.headline in (WRONG, NOT_FINITE) and stick.no_draw_is_as_weak(name, specimen.from_eager(name)):
        return True
    if account.exposed is None:
        shown = yardstick(reference, occasion.grad, occasion.call).shows_every_draw
        return not schedulable(recording) or (confirmed and is_gradient and shown and _outputs_agree(found))
    # An exposure that has changed nothing shows the streams of the unaltered variant.
    own = specimen.observed.tensors
    key = (_observe, account, occasion)
    with _exposing():
        exposed = trial.remember(key, partial(_observe, trial, account.exposed, occasion)).tensors
    complete = (
        recording.live().intersection(schedulable(recording)) <= (account.sources(occasion.seed) or {}).keys()
    )
    return complete and stick.compare(exposed, own, occasion.seed, [name], quick=True).verdict is Verdict.SAME


def _outputs_agree(found: Audit) -> bool:
    assert found.specimen is not None
    return not any(each.name in found.specimen.observed.run.values for each in found.mismatches)


def _other_generators_agree(specimen: Specimen) -> bool:
    """Python's, NumPy's and private draws are not replayed. They are eager's if they end where eager's do."""
    strayed = specimen.observed.run.ends_unlike(specimen.eagers.run)
    return all(name.startswith(("torch", "cuda")) for name in strayed)
