"""The names of a record's files, and writing them so that a killed run leaves them readable."""

import json
import logging
import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rngparity.core.errors import UsageError
from rngparity.core.wording import count, describe

FORMAT, VERSION = "rngparity run record", 1
EVENTS, ROWS, WORKERS = ".jsonl", ".steps", ".workers"
SPAWNED = ".spawn-"
CRC_BYTES = 4
_IF_EMPTY = (
    "Mark the steps of a loop that has none with rngparity.mark_step. Of child processes, only those of "
    "torch.multiprocessing.spawn are recorded: start others with torchrun, or enter rngparity.record in each."
)

log = logging.getLogger("rngparity")  # a warning could be turned into an error, and so end the training


def rank_files(directory: Path) -> dict[tuple[int, int], Path]:
    """Each rank's file of events, by its rank and the number of ranks."""
    names = (re.fullmatch(r"rank-(\d+)-of-(\d+)\.jsonl", path.name) for path in directory.iterdir())
    return {(int(name[1]), int(name[2])): directory / name[0] for name in names if name}


def spawned_records(directory: Path) -> list[Path]:
    """The records within, one for each call of `torch.multiprocessing.spawn` whose processes trained."""
    found = {file.parent for file in directory.glob(f"*{SPAWNED}*/*{ROWS}") if file.stat().st_size}
    # `diff` proposes to record a step beside such a record, under its name and a suffix.
    return sorted(each for each in found if each.name.rpartition(SPAWNED)[2].isdecimal())


def as_line(event: str, **fields: Any) -> bytes:
    return json.dumps({"event": event, **fields}).encode() + b"\n"


def append(path: Path, data: bytes) -> None:
    """In one write where the system allows, so that the lines of several processes do not mix."""
    with path.open("ab") as file:
        file.write(data)


class RecordWriter:
    """One rank's files. Nothing is buffered, and after the first failure nothing more is written."""

    def __init__(
        self,
        directory: Path,
        rank: int,
        ranks: int,
        command: Sequence[str] | None = None,
        *,
        is_spawned: bool = False,
    ) -> None:
        self._is_spawned = is_spawned
        self.directory, self.rank, self.rows = directory.absolute(), rank, 0
        self.path = self.directory / f"rank-{rank}-of-{ranks}{EVENTS}"
        self.crash: str | None = None  # how the run itself has failed
        self._process: int | None = os.getpid()
        taken = UsageError(f"{directory} holds a record already, which is never overwritten: name another")
        try:
            directory.mkdir(parents=True, exist_ok=True)
            if any(other == rank or total != ranks for other, total in rank_files(directory)):
                raise taken
            self._rows = self.path.with_suffix(ROWS).open("xb", buffering=0)
            self.write_event(
                "start",
                format=FORMAT,
                version=VERSION,
                command=command,
                cwd=os.getcwd(),
                is_spawned=is_spawned,
            )
        except OSError as error:
            if isinstance(error, FileExistsError) and directory.is_dir():
                raise taken from None
            raise UsageError(f"cannot record in the directory {directory}: {error.strerror}") from error

    @property
    def is_open(self) -> bool:
        """A forked child, such as a DataLoader's worker, has a copy of the writer and must not use it."""
        return self._process == os.getpid()

    def write_row(self, row: bytes) -> None:
        """`row` ends with the room for its CRC."""
        body = row[:-CRC_BYTES]
        rest = body + zlib.crc32(body).to_bytes(CRC_BYTES, "little")
        while rest:  # a disk that fills takes a part, and raises only at the next write
            rest = rest[self._rows.write(rest) :]
        self.rows += 1

    def write_event(self, event: str, **fields: Any) -> None:
        append(self.path, as_line(event, **fields))

    def close(self, failure: Exception | None = None) -> None:
        """`failure` is the recorder's own."""
        if not self.is_open:
            return
        self._process = None
        reason = failure and describe(failure)
        if failure is not None:
            kept = f"{self.directory} holds the first {count(self.rows, 'update')}"
            log.warning("rngparity: recording has stopped, and the run goes on (%s). %s.", reason, kept)
        elif not (self.rows or self._is_spawned or spawned_records(self.directory)):
            log.warning("rngparity: no optimizer stepped, so %s is empty. %s", self.directory, _IF_EMPTY)
        with suppress(OSError), self._rows:  # a record with no end reads as that of a killed run
            self.write_event("end", rows=self.rows, failure=reason, crash=self.crash)
