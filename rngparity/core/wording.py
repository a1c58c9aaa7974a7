"""Small pieces of English."""

import difflib
from collections.abc import Iterable, Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe(error: BaseException) -> str:
    """An exception in one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if len(lines) > 1 and lines[0].endswith(":"):  # as Dynamo introduces a backend's error
        lines[0] += f" {lines[1]}"
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def unknown(what: str, given: object, known: Iterable[str]) -> str:
    """The sentence that refuses a name, and suggests the nearest known one."""
    nearest = difflib.get_close_matches(str(given), known, 1)
    return f"unknown {what} {given!r}." + (f" Did you mean {nearest[0]!r}?" if nearest else "")


def comma_separated(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def table(rows: Sequence[Sequence[str]], gap: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
    return [gap.join(map(str.ljust, row, widths)).rstrip() for row in rows]
