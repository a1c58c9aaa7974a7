"""What the tests of a program's own numbers could have detected."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DetectionLimits:
    """The least faults in one draw that are missed less than once in a thousand checks.

    A limit is None where the draw has too few numbers, or too few that are known, for any such promise.

    Attributes:
        draw: Its index.
        calls: How many successive calls were pooled.
        rate: An error in a mask's share of ones, or else in the share of values below the median. For a
            continuous distribution any other sixteenth serves too, so this covers a wrong scale.
        stuck: A number of neighbouring positions that each keep one value in every call.
        run: A number of consecutive numbers that are used twice, anywhere in those calls.
    """

    draw: int
    calls: int
    rate: float | None
    stuck: int | None
    run: int | None
