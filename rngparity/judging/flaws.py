"""Entering what the pooled numbers of a program's own draws show."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rngparity.compare.laws import Flaw
from rngparity.core.wording import count
from rngparity.diagnosis.pooling import live_draws, pool_of
from rngparity.diagnosis.stream_recovery import UNESTABLISHED
from rngparity.judging.result import PropertyResult
from rngparity.report.findings import Explanation
from rngparity.report.limits import DetectionLimits
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad

Power = Callable[[Sequence[DetectionLimits]], str]
"""Says what would have shown."""


def enter_flaws(
    trial: Trial,
    result: PropertyResult,
    grad: Grad,
    headline: str,
    concerns: Callable[[Flaw], bool],
    power: Power,
) -> None:
    """Enter the flaws that a property is concerned with, or else a pass that says what would have shown."""
    shapes = {
        frozenset(live_draws(trial, grad, n)): n for n in reversed(range(len(trial.reference.subject.inputs)))
    }
    for inputs in sorted(n for draws, n in shapes.items() if draws):
        where = f"{grad.value}, with the inputs of call {inputs}" if inputs else grad.value
        pool = pool_of(trial, grad, inputs)
        if pool is None:
            result.doubts(f"{where}: {UNESTABLISHED}")
            continue
        flaws = [flaw for flaw in pool.flaws if concerns(flaw) and not result.names_any(flaw.draws)]
        for cause in dict.fromkeys(flaw.cause for flaw in flaws):
            alike = [flaw for flaw in flaws if flaw.cause is cause]
            draws = sorted({draw for flaw in alike for draw in flaw.draws}, key=lambda draw: draw.index)
            explanation = Explanation(cause, tuple(draws))
            result.fails(f"{headline} ({where})", explanation, [alike[0].text], key=explanation)
        for flaw in pool.flaws:
            result.leaves_out(flaw.draws, f"{flaw.draws[0]} has a fault of another kind: {flaw.text}")
        states_power = grad is trial.baseline.grad and not pool.is_eagers and not pool.flaws
        calls = count(pool.calls, "call") + (f" with the inputs of call {inputs}" if inputs else "")
        result.holds(f"in {calls}, {power(pool.limits)}" if states_power else None)
        result.detects(pool.limits if grad is trial.baseline.grad else ())


def self_repeating(trial: Trial, grad: Grad) -> set[int]:
    """The draws that use numbers twice within themselves, and so mislead a test that counts elements."""
    pool = pool_of(trial, grad)
    flaws = pool.flaws if pool else ()
    return {flaw.draws[0].index for flaw in flaws if flaw.is_within_one_stream}


def power_against_reuse(limits: Sequence[DetectionLimits]) -> str:
    runs = {each.draw: each.run for each in limits}
    return _weakest(runs, lambda run: f"{count(run, 'number')} in a row that are used twice", "reuse")


def power_against_bias(limits: Sequence[DetectionLimits]) -> str:
    rates, stuck = {each.draw: each.rate for each in limits}, {each.draw: each.stuck for each in limits}
    off = _weakest(rates, lambda rate: f"a rate that is off by {rate:.2g}", "a wrong rate")
    return f"{off}; {_weakest(stuck, lambda width: count(width, 'stuck position'), 'stuck positions')}"


def _weakest(limits: Mapping[int, Any], words: Callable[[Any], str], fault: str) -> str:
    known = [limit for limit in limits.values() if limit is not None]
    if not known:
        return f"too little is known of the numbers to promise that {fault} would show"
    beyond = [str(draw) for draw, limit in limits.items() if limit is None]
    listed = ", ".join(beyond) if len(beyond) <= 4 else f"{', '.join(beyond[:4])}..."
    return f"{words(max(known))} would show" + (
        f", except in draw{'s' * (len(beyond) > 1)} {listed}" if beyond else ""
    )
