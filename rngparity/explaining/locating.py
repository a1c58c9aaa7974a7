"""The first op or module at which a value goes wrong.

Taps change what a compiler can fuse, and so can hide a fault. They never decide whether there is one.
"""

from contextlib import nullcontext
from dataclasses import replace

from rngparity.numerics.audit import audit
from rngparity.numerics.sides import Occasion
from rngparity.running.reference import reference_for
from rngparity.running.trial import Trial
from rngparity.tracing.taps import Tapped, tapped_modules, tapped_ops

_OCCASIONS = 3


def locate(trial: Trial, occasion: Occasion) -> list[str]:
    """A line for a finding. With `occasion.backward` it is a gradient that is wrong, and no output."""
    if trial.executor.traits.lowers_programs:
        return []
    reference, direction = trial.reference, "in backward, " * occasion.backward
    # Ops first, as they say more. A fault that needs the program's own Python shows only between modules.
    for tapping in (lambda *given: nullcontext(tapped_ops(*given)), tapped_modules):
        try:
            with tapping(reference, occasion) as tapped:
                place = _first_wrong(trial, occasion, tapped)
        except Exception:  # not every program can be tapped, nor does every executor take the result
            continue
        if place is not None:
            return [f"{direction}it first goes wrong at {place}"]
    return ["where it goes wrong is unknown: the fault does not show once intermediates are returned"]


def _first_wrong(trial: Trial, occasion: Occasion, tapped: Tapped) -> str | None:
    if not tapped.places:
        return None
    device = trial.reference.subject.default_device
    with reference_for(tapped.fn, [tapped.inputs], occasion.seed, default_device=device) as reference:
        first = replace(occasion, call=0, variation=0)
        found = audit(trial.for_probe(reference), first, _OCCASIONS, measure=False)
    wrong = {each.name for each in found.mismatches if each.is_numeric}
    return next((place for name, place in tapped.places.items() if name in wrong), None)
