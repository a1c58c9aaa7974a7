"""Small pieces of English."""

import difflib
from collections.abc import Collection, Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe(error: BaseException) -> str:
    """An exception in one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if len(lines) > 1 and lines[0].endswith(":"):  # as Dynamo introduces a backend's error
        lines[0] += f" {lines[1]}"
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def unknown(what: str, given: object, known: Collection[str], heading: str) -> str:
    """The message that refuses a name. It suggests the nearest known one, and lists all after `heading`."""
    guess = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(str(given), known, 1))
    return f"unknown {what} {given!r}.{guess} {heading}: {', '.join(known)}"


def comma_separated(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def table(rows: Sequence[Sequence[str]], gap: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
    return [gap.join(map(str.ljust, row, widths)).rstrip() for row in rows]
