"""Which values of a graph an exposure asks for, whatever the front end."""

from collections.abc import Sequence
from typing import TypeVar

from rngparity.tracing.draw import Exposure

T = TypeVar("T")

MAX_INTERMEDIATES = 8


def chosen_draws(exposure: Exposure, draws: Sequence[T], live: Sequence[T]) -> list[T]:
    return list({"all": draws, "live": live, "last": live[-1:], "none": ()}[exposure.draws])


def spread(values: Sequence[T], count: int = MAX_INTERMEDIATES) -> list[T]:
    """At most `count` of the values, evenly spaced from the first to the last."""
    if len(values) <= count:
        return list(values)
    return [values[i * (len(values) - 1) // (count - 1)] for i in range(count)]
