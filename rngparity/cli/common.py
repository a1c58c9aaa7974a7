"""What the subcommands share: exit statuses, argument types, and writing files."""

import argparse
import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from rngparity.core.errors import UsageError

CLEAN, FINDINGS, MISUSE, INTERRUPTED = 0, 1, 2, 130


def duration(text: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+)([smh]?)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is no duration such as 90, 90s, 10m or 2h")
    return float(found[1]) * {"m": 60, "h": 3600}.get(found[2], 1)


def require_writable(path: Path) -> None:
    """Before the work, so that its result is not lost."""
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: name a file in a directory that exists")


def require_distinct(files: Mapping[str, Path | None]) -> None:
    """`files` are by the option that names each."""
    given = [(option, path) for option, path in files.items() if path is not None]
    for (one, a), (other, b) in itertools.combinations(given, 2):
        if a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve():
            raise UsageError(f"{one} and {other} are both the file {a}, so one would overwrite the other")


def require_outside(path: Path, records: Iterable[Path]) -> None:
    """An output must not take the place of a run record's own file."""
    for record in records:
        if path.resolve().parent == record.resolve() and path.name.startswith("rank-"):
            raise UsageError(f"{path} would be a file of the record {record}: name another")


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    print(f"wrote {path}")
