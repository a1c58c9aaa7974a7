"""Streams are the same whichever outputs are returned, and when draws or intermediates are returned too."""

from collections.abc import Iterator
from dataclasses import replace

from rngparity.explaining.causes import Side
from rngparity.explaining.schedules import schedulable
from rngparity.properties.contrast import NO_RANDOM_OUTPUT, Contrast, contrast, judge
from rngparity.properties.tally import Tally
from rngparity.running.trial import Crash, Trial
from rngparity.running.variants import Grad, Variant
from rngparity.tracing.draw import Exposure

MAX_SELECTIONS = 6


def check(trial: Trial, tally: Tally) -> None:
    if not trial.reference.recording(trial.baseline.grad).random_values:
        tally.skips(NO_RANDOM_OUTPUT)
        return
    if not _selections(trial) and not _exposures(trial):
        tally.skips("there is one output, and none of torch's draws to return beside it")
    for found in contrasts(trial, tally):
        with tally.attempt():
            judge(trial, tally, found, "the choice of outputs changes the random numbers")


def contrasts(trial: Trial, tally: Tally) -> Iterator[Contrast]:
    for selection in _selections(trial):
        with tally.attempt():
            other = Side(f"returning {', '.join(selection)}", replace(trial.baseline, outputs=selection))
            yield contrast(trial, Side("as written", trial.baseline), other)
    for variant in _exposures(trial):
        with tally.attempt():
            base = Side("as written", Variant(variant.grad))
            base.run(trial, trial.reference.seed)
            try:
                found = _with_extras(trial, base, variant)
            except Crash as crash:  # of a program that the user did not write
                tally.doubts(f"could not be run {crash}")
                continue
            if found is not None:
                yield found
            elif variant.exposure and variant.exposure.draws == "live":
                tally.skips("no draw can be returned as an extra output under this executor")


def _with_extras(trial: Trial, base: Side, variant: Variant) -> Contrast | None:
    def compare(other: Variant) -> Contrast:
        return contrast(trial, base, Side(str(other).removeprefix(f"{other.grad.value}, "), other))

    evidence = trial.run(variant, trial.reference.seed).evidence
    if not evidence.extras:
        return None
    found = compare(variant)
    # Spelling out a composite may itself change its numbers. Only returning more is this property's matter.
    if found.differs and variant.exposure and any(site.opened for site, _ in evidence.sightings):
        return compare(replace(variant, exposure=replace(variant.exposure, opened=False)))
    return found


def _selections(trial: Trial) -> list[tuple[str, ...]]:
    """Another order, then the subsets that leave different draws unused."""
    recording, names = trial.reference.recording(trial.baseline.grad), tuple(trial.reference.paths)
    random = [name for name in names if name in recording.random_values]
    if len(names) < 2 or not random:
        return []
    candidates = [
        (random[-1],),
        (random[0],),
        *((name,) for name in random[1:-1][: 4 * MAX_SELECTIONS]),
        names[1:],
        names[1::2],
        names[:-1],
    ]
    useful = [s for s in dict.fromkeys(candidates) if not set(s).isdisjoint(random)]
    by_live_draws = {recording.live(selection): selection for selection in reversed(useful)}
    useful.sort(key=lambda selection: selection not in by_live_draws.values())
    return [names[::-1], *useful][:MAX_SELECTIONS]


def _exposures(trial: Trial) -> list[Variant]:
    recording = trial.reference.recording(trial.baseline.grad)
    draws = set(schedulable(recording))
    if not draws:
        return []
    base, live = trial.baseline.grad, Exposure("live", opened=True)
    modes = [
        base,
        *[Grad.ON] * (Grad.ON in trial.modes[1:] and bool(trial.reference.subject.differentiable(0))),
    ]
    variants = [Variant(grad, exposure=live) for grad in modes]
    variants.append(Variant(base, exposure=Exposure("none", intermediates=True)))
    if not draws <= recording.live():
        variants.append(Variant(base, exposure=Exposure("all", opened=True)))
    if trial.executor.traits.segments and len(draws) > 1:  # where one more output can reorder a kernel
        variants += [Variant(grad, exposure=Exposure("last")) for grad in modes]
    return variants
