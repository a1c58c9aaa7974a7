"""The types of verdicts. Each member is also the string that reports and users' files have for it."""

from enum import Enum


class Word(str, Enum):
    """A member equals its value, and prints as its value."""

    __str__ = str.__str__
    __repr__ = str.__repr__
    __format__ = str.__format__  # type: ignore[assignment]


class Status(Word):
    """How one property fared under one executor."""

    PASS = "pass"
    FAIL = "fail"
    ERROR = "error"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"

    @property
    def is_ok(self) -> bool:
        return self in (Status.PASS, Status.SKIPPED)


class Cause(Word):
    """Why a property does not pass. `CRASHED` is the cause of an error, and `UNDECIDED` of a doubt."""

    DROPPED = "dropped"
    REORDERED = "reordered"
    MERGED = "merged"
    REDRAWN = "redrawn"
    FROZEN = "frozen"
    UNSEEDED = "unseeded"
    LAYOUT = "layout"
    ALGORITHM = "algorithm"
    RANGE = "range"
    RESOLUTION = "resolution"
    MISCOMPILED = "miscompiled"
    CRASHED = "crashed"
    UNKNOWN = "unknown"
    UNDECIDED = "undecided"

    @property
    def lies_in_streams(self) -> bool:
        return self not in (Cause.MISCOMPILED, Cause.CRASHED, Cause.UNKNOWN, Cause.UNDECIDED)
