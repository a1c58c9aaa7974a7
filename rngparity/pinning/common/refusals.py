"""Refusing a draw that cannot be pinned."""

import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rngparity.core.draws import Line
from rngparity.core.errors import PinError, UsageError
from rngparity.tracing.kernels import state_bytes

STREAMS = ("eager", "philox")


class Unpinnable(Exception):
    """The reason for a `PinError`, raised where the draw's line is not known."""


def refusal(op: str, line: Line | None, reason: object) -> PinError:
    if line is None:
        return PinError(f"cannot pin {op}: {reason}")
    source = linecache.getline(line.file, line.number).strip()
    return PinError(f"cannot pin {op} at {line.file}:{line.number}: {reason}\n    {source}".rstrip())


def without_draws(
    run: Callable[[], Any], generators: Sequence[torch.Generator], op: str, line: Callable[[], Line | None]
) -> Any:
    """The result of `run`, refused if it moves a generator: nothing else shows a custom op's draw."""
    before = list(map(state_bytes, generators))
    result = run()
    if list(map(state_bytes, generators)) != before:
        reason = (
            "it draws inside a custom op. Tag the op torch.Tag.nondeterministic_seeded, "
            "and pin it to eager's streams under an executor that Dynamo traces for"
        )
        raise refusal(op, line(), reason)
    return result


def refuse_under_capture() -> None:
    """A replay of a CUDA graph runs none of our Python, and so would repeat this call's numbers."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise PinError(
            "a pinned call cannot be captured in a CUDA graph, whose replays would repeat its numbers: "
            "let the compiler capture it, with executor='cudagraphs'"
        )


def checked_streams(streams: object) -> str:
    if not isinstance(streams, str) or streams not in STREAMS:
        raise UsageError(f"pinned streams are 'eager' or 'philox', not {streams!r}")
    return streams
