"""Distances between the sketches of two runs, for all their updates at once."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rngparity.compare.rounding import HONEST
from rngparity.runs.format.rows import Rows

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
FLOAT32_FLOOR = HONEST**2 * FLOAT32_EPSILON
"""`HONEST` times the noise of a model's value, which is itself up to `HONEST` units in the last place."""
WINDOW = 16


def _dot(a: Rows, b: Rows) -> Rows:
    return np.einsum("ij,ij->i", a, b, dtype=np.float64) / a.shape[1]  # type: ignore[no-any-return]


def norm(sketches: Rows) -> Rows:
    return np.sqrt(_dot(sketches, sketches))


def magnitude(differences: Rows) -> Rows:
    """One changed element lands in one number of a sketch, where the largest shows it better than the mean.

    If all elements have changed, the largest is seldom three times the mean.
    """
    return np.maximum(norm(differences), np.abs(differences).max(axis=1, initial=0) / 3)  # type: ignore[no-any-return]


def apart(a: Rows, b: Rows) -> Rows:
    return magnitude(a - b)


def recent(values: Rows, window: int = WINDOW) -> Rows:
    """For each update, the largest finite value of those just before it."""
    padded = np.concatenate([np.zeros(window), np.nan_to_num(values, posinf=0)])
    return sliding_window_view(padded, window)[:-1].max(axis=1)


def ratio(part: Rows, whole: Rows) -> Rows:
    """Nothing, of nothing, is 0."""
    return np.where(part == 0, 0.0, part / whole)


def scale_of(a: Rows, b: Rows, turns: list[Rows]) -> Rows:
    """The recent size, as one that is small by chance would look like a jump. `turns` are by optimizer."""
    sizes = np.fmax(norm(a), norm(b))
    for own in turns:
        sizes[own] = np.fmax(sizes[own], recent(sizes[own]))
    return sizes


def relative(a: Rows, b: Rows, turns: list[Rows]) -> Rows:
    """Infinite where only one run is finite, and NaN where neither is."""
    distances = ratio(apart(a, b), scale_of(a, b, turns))
    finite_a, finite_b = np.isfinite(a).all(axis=1), np.isfinite(b).all(axis=1)
    return np.where(finite_a & finite_b, distances, np.where(finite_a | finite_b, np.inf, np.nan))


def along_and_across(a: Rows, b: Rows, turns: list[Rows]) -> tuple[Rows, Rows]:
    """The relative distance in two parts: that by which one is a multiple of the other, and the rest."""
    middle, difference, scale = (a + b) / 2, b - a, scale_of(a, b, turns)
    along = np.abs(ratio(_dot(difference, middle), norm(middle)))
    across = np.sqrt(np.maximum(_dot(difference, difference) - along**2, 0))
    return np.nan_to_num(along / scale, posinf=0), np.nan_to_num(across / scale, posinf=0)


def is_rescaled(a: Rows, b: Rows) -> Rows:
    """Whether one is mostly a multiple of the other, as neither a tie nor a flipped sign makes it."""
    difference = a - b
    return np.abs(_dot(difference, a)) > 0.9 * norm(difference) * norm(a)
