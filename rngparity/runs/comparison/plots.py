"""The plots of a difference's page: both losses, and the distance between the runs."""

import math
from dataclasses import dataclass

import numpy as np

from rngparity.runs.comparison.parting import RankComparison
from rngparity.runs.format.rows import Rows

LEFT, RIGHT, TOP, BOTTOM = 64, 940, 24, 230
_MOST_POINTS = 600


@dataclass(frozen=True)
class Plot:
    """In the picture's coordinates.

    Attributes:
        lines: By the name of its style, a label and an SVG path.
        across: The ticks of the steps, each with its label. `up` has those of the values.
        mark: Where the runs part.
    """

    title: str
    lines: dict[str, tuple[str, str]]
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]
    mark: float | None


def _ticks(low: float, high: float, least_gap: float = 0.0) -> list[float]:
    rough = max((high - low) / 6, least_gap)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * each for each in (1, 2, 5, 10) if unit * each >= rough)
    return [gap * each for each in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _path(xs: Rows, ys: Rows) -> str:
    """A long run keeps the highest and the lowest of each stretch, so that no jump is lost."""
    kept = np.arange(len(ys))
    if len(ys) > _MOST_POINTS:
        stretches = np.array_split(kept, _MOST_POINTS // 2)
        filled = np.nan_to_num(ys, nan=BOTTOM)
        kept = np.unique([each[pick(filled[each])] for each in stretches for pick in (np.argmin, np.argmax)])
    commands, is_drawing = [], False
    for x, y in zip(xs[kept], ys[kept], strict=True):
        if math.isfinite(y):
            commands.append(f"L{x:.1f} {y:.1f}" if is_drawing else f"M{x:.1f} {y:.1f}h0")
        is_drawing = math.isfinite(y)
    return "".join(commands)


def _plot(
    title: str, steps: Rows, curves: dict[str, tuple[str, Rows]], step: int | None, is_log: bool
) -> Plot:
    values = np.concatenate([curve for _, curve in curves.values()])
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    margin = (high - low) / 20 or abs(high) / 20 or 1.0
    low, high = low - margin, high + margin
    first, last = int(steps[0]), max(int(steps[-1]), int(steps[0]) + 1)

    def x(at: Rows | float) -> Rows:
        return np.interp(at, (first, last), (LEFT, RIGHT))  # type: ignore[return-value]

    def y(value: Rows | float) -> Rows:
        return BOTTOM - (np.asarray(value) - low) / (high - low) * (BOTTOM - TOP)  # type: ignore[no-any-return]

    return Plot(
        title,
        {style: (label, _path(x(steps), y(curve))) for style, (label, curve) in curves.items()},
        [(round(float(x(each)), 1), f"{each:,.0f}") for each in _ticks(first, last, 1)],
        [
            (round(float(y(each)), 1), f"1e{each:.0f}" if is_log else f"{each:.6g}")
            for each in _ticks(low, high, 1 if is_log else 0)
        ],
        None if step is None else round(float(x(step)), 1),
    )


def plots_of(comparison: RankComparison, runs: tuple[str, str], step: int | None) -> list[Plot]:
    aligned, drift = comparison.aligned, comparison.drift
    steps, starts = np.unique(aligned.steps, return_index=True)
    losses = {
        style: (name, np.add.reduceat(rows["loss"], starts))
        for style, name, rows in zip(("first", "second"), runs, (aligned.a, aligned.b), strict=True)
    }
    name = "outputs" if drift.results["outputs"].distance.any() else "gradients"
    distances = {
        "allowed": (f"what rounding allows the {name}", drift.results[name].allowed),
        "outputs": ("outputs", drift.results["outputs"].distance),
        "gradients": ("gradients", drift.results["gradients"].distance),
        "weights": ("weights", drift.weights),
    }
    logs = {
        style: (label, np.log10(np.fmax.reduceat(each, starts))) for style, (label, each) in distances.items()
    }
    if step is not None:  # after the step, it would grow from a difference that is no rounding
        logs["allowed"][1][steps > step] = np.nan
    plots = [_plot("Loss", steps, losses, step, False)] if aligned.a["backwards"].any() else []
    return [
        *plots,
        _plot("Relative distance between the runs (none is drawn where it is 0)", steps, logs, step, True),
    ]
