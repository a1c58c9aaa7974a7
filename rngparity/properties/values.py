"""Given the same streams, all that a call computes and does agrees with eager, up to honest rounding."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rngparity.explaining.accounts import has_eagers_outputs
from rngparity.explaining.locating import locate
from rngparity.numerics.audit import OCCASIONS, Audit, audit
from rngparity.numerics.footprints import Mismatch
from rngparity.numerics.sides import Occasion
from rngparity.numerics.specimens import WRONG
from rngparity.properties.backward import ignores_generators, nothing_to_check
from rngparity.properties.tally import Tally
from rngparity.reporting.accuracy import Accuracy, share
from rngparity.reporting.findings import Explanation
from rngparity.reporting.wording import count
from rngparity.running.subject import gradient_name
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad, Variant

FURTHER_OCCASIONS = 2
"""For each further grad mode, and each further call of an `args` function."""
MAX_DETAILS = 3
_OF_FORWARD = ("replay", "fresh", "requires_grad", "outputs", "segmentation", "eager", "independence")
_COARSE = 0.005
"""A pass that could have missed an error of this share says how to look closer."""


def check(trial: Trial, tally: Tally) -> None:
    if trial.executor.traits.family == "eager":
        tally.skips("it is the reference")
        return
    measured = False
    for first in _first_occasions(trial, tally):
        with tally.attempt():
            found = audit(trial, first, FURTHER_OCCASIONS if measured else OCCASIONS, measure=not measured)
            if _backward_redraws(trial, tally, found):
                found = audit(trial, replace(first, backward=False), measure=not measured)
            _enter(trial, tally, found)
            measured = True
        if tally.has_found(WRONG):
            break


def _first_occasions(trial: Trial, tally: Tally) -> Iterator[Occasion]:
    """With grad first, as it shows the most."""
    reference = trial.reference
    backward = Grad.ON in trial.modes and bool(reference.subject.differentiable(0))
    modes = [Grad.ON] * backward + [reference.base]
    reason = reference.remember(nothing_to_check, lambda: nothing_to_check(trial)) if backward else None
    if reason not in (None, "no output requires grad"):  # then the executor must give no gradient either
        tally.skips(f"no gradients: {reason}")
        backward = False
    # `no_grad` is not worth a compile, for the variant or for its streams.
    with tally.attempt():
        no_grad = Variant(Grad.NO_GRAD)
        if Grad.NO_GRAD in trial.modes and no_grad in trial.compiles and has_eagers_outputs(trial, no_grad):
            modes.append(Grad.NO_GRAD)
    for grad in dict.fromkeys(modes):
        for call in range(len(reference.subject.inputs)):
            yield Occasion(grad, call, reference.seed, backward=backward and grad is Grad.ON)


def _backward_redraws(trial: Trial, tally: Tally, found: Audit) -> bool:
    """That is a fault of streams. It is reported once: by `backward` if that was asked for, or else here."""
    names = [*(each.name for each in found.mismatches), *found.unexplained]
    if not any(name.startswith(gradient_name("")) for name in names):
        return False
    if any(each.property == "backward" and each.cause == "redrawn" for each in tally.earlier):
        tally.defers("the gradients cannot be judged, as backward draws new numbers; see `backward`")
        return True
    has_draws = bool(trial.reference.recording(Grad.ON, found.occasion.call).draws)
    return has_draws and not ignores_generators(trial, tally, found.occasion.seed)


def _enter(trial: Trial, tally: Tally, found: Audit) -> None:
    recording = trial.reference.recording(found.occasion.grad, found.occasion.call)
    in_the_way = [each.property for each in tally.earlier if each.cause != "miscompiled"]
    in_the_way = [name for name in in_the_way if name in _OF_FORWARD or recording.from_backward]
    doubtful = set()
    if "eager" in in_the_way and len(recording.draws) > len(recording.kernels):
        # Python's and NumPy's numbers are not replayed, and are known not to be eager's.
        doubtful = {each.name for each in found.mismatches if each.is_numeric}
    elif "backward" in in_the_way:  # a training step, whose gradients are among its values
        doubtful = {each.name for each in found.mismatches}.intersection(recording.from_backward)
    mismatches = [each for each in found.mismatches if each.name not in doubtful]
    unexplained = [*found.unexplained, *doubtful]
    if not doubtful:
        tally.measures(found.accuracies, replacing=bool(mismatches) and not tally.has_failed)

    by_headline = defaultdict(list)
    for mismatch in mismatches:
        by_headline[mismatch.headline].append(mismatch)
    for headline, alike in by_headline.items():
        if not tally.has_found(headline):
            details = list(_details(trial, found.occasion, alike))
            tally.fails(headline, Explanation("miscompiled"), details, found.occasion.seed, apart=True)

    if found.no_reference is not None:
        tally.doubts(f"no float64 reference can be built: {found.no_reference}")
    elif unexplained and in_the_way:
        tally.defers(f"eager cannot be given the same streams; see `{in_the_way[0]}`")
    elif unexplained:
        tally.doubts(
            f"{unexplained[0]} differs from eager's, and the executor's streams could not be established: "
            "other numbers could do that, and so could a miscompile"
        )
    elif not mismatches and not found.compared:
        tally.skips("the function returns nothing, and writes to nothing")
    elif not mismatches:
        tally.holds(_summary(found.accuracies) if found.accuracies else None)


def _details(trial: Trial, occasion: Occasion, alike: Sequence[Mismatch]) -> Iterator[str]:
    yield from (each.detail for each in alike[:MAX_DETAILS])
    if len(alike) > MAX_DETAILS:
        yield f"and {len(alike) - MAX_DETAILS} more"
    circumstances = [occasion.grad.value]
    circumstances += [f"with the inputs of call {occasion.call}"] * (occasion.call > 0)
    circumstances += [f"on variation {occasion.variation} of the inputs"] * (occasion.variation > 0)
    yield f"seen {', '.join(circumstances)}"
    if names := [each.name for each in alike if each.is_numeric]:
        forward = not all(name.startswith(gradient_name("")) for name in names)
        where = replace(occasion, backward=not forward)
        yield from trial.remember((locate, forward), lambda: locate(trial, where))


def _summary(rows: Sequence[Accuracy]) -> str:
    rounded = sum(row.grade == "rounding" for row in rows)
    parts = [f"{count(len(rows) - rounded, 'tensor')} identical to eager's"] * (rounded < len(rows))
    parts += [f"{count(rounded, 'tensor')} apart by rounding only"] * bool(rounded)
    summary = ", ".join(parts)
    sized = [row for row in rows if row.size]
    if sized:
        weakest = max(sized, key=lambda row: row.relative(row.detectable))
        limit = weakest.relative(weakest.detectable)
        summary += (
            f"; the smallest detectable error is {share(limit)} or less"
            if limit
            else "; any error would show"
        )
        summary += f" ({weakest.name})" * (len(sized) > 1 and limit > 0)
        summary += "; widen=torch.float32 or float64 makes the same check in a finer dtype" * (
            limit > _COARSE
        )
    return summary
