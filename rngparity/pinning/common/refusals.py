"""Refusing a draw that cannot be pinned."""

import linecache

from rngparity.core.draws import Line
from rngparity.core.errors import PinError, UsageError

STREAMS = ("eager", "philox")
HIDDEN_DRAW = (
    "it draws inside a custom op. Tag the op torch.Tag.nondeterministic_seeded, "
    "and pin it to eager's streams under an executor that Dynamo traces for"
)


class Unpinnable(Exception):
    """The reason for a `PinError`, raised where the draw's line is not known."""


def refusal(op: str, line: Line | None, reason: object) -> PinError:
    if line is None:
        return PinError(f"cannot pin {op}: {reason}")
    source = linecache.getline(line.file, line.number).strip()
    return PinError(f"cannot pin {op} at {line.file}:{line.number}: {reason}\n    {source}".rstrip())


def checked_streams(streams: object) -> str:
    if not isinstance(streams, str) or streams not in STREAMS:
        raise UsageError(f"pinned streams are 'eager' or 'philox', not {streams!r}")
    return streams
