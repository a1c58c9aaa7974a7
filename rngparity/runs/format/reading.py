"""Opening a record. It holds only JSON and numbers, so nothing in it is ever run."""

import json
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from rngparity.core.errors import UsageError
from rngparity.core.wording import count
from rngparity.runs.format.files import CRC_BYTES, FORMAT, ROWS, VERSION, WORKERS, rank_files, spawned_records
from rngparity.runs.format.rows import ROW, Rows

Event = dict[str, Any]

_FIELDS: dict[str, dict[str, Any]] = {
    "start": {"command": list | None, "cwd": str},
    "check": {"ok": bool},
    "edit": {"update": int, "size": float | None},
    "skip": {"update": int},
    "unfinished": {"calls": int},
    "world": {"ranks": int},
    "reseed": {"step": int, "place": str},
    "epoch": {"iterator": int, "step": int, "dataset": str, "order": int | None, "is_distributed": bool},
    "worker": {"iterator": int, "worker": int, "dataset": str, "seed": int, "states": dict},
    "worker_draws": {"iterator": int, "worker": int, "used": list},
    "same_seed": {"step": int, "generator": str, "is_certain": bool},
    "worker_same_seed": {"iterator": int, "generator": str, "is_certain": bool},
    "end": {"rows": int, "failure": str | None, "crash": str | None},
}


@dataclass(frozen=True)
class RankRecord:
    """What one process recorded.

    Attributes:
        lost_lines: The workers' lines that could not be read.
    """

    rank: int
    rows: Rows
    events: list[Event]
    lost_lines: int

    def of_kind(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    @property
    def first_step(self) -> int:
        """Where a resumed run goes on counting, if its optimizer counts its steps."""
        counter = self.rows["counter"][0] if len(self.rows) else 0
        return int(counter) if 0 < counter < 2**53 else 0

    @property
    def edits(self) -> Rows:
        """By update, how much the script enlarged the gradients after backward, or NaN if that is unknown."""
        events = sorted(self.of_kind("edit"), key=lambda event: event["update"])
        sizes = np.array([None, *(event["size"] for event in events)], float)
        starts = [event["update"] for event in events]
        return sizes[np.searchsorted(starts, np.arange(len(self.rows)), "right")]

    @property
    def overflows(self) -> Rows:
        """By update, the steps before it that a `GradScaler` skipped. The last is of those after them all."""
        counts = Counter(event["update"] for event in self.of_kind("skip"))
        return np.array([counts[update] for update in range(len(self.rows) + 1)], int)

    @property
    def unfinished_calls(self) -> int:
        """The model calls after the last update, unless all were a validation pass's."""
        return sum(event["calls"] for event in self.of_kind("unfinished"))

    @property
    def early_end(self) -> str | None:
        ends = self.of_kind("end")
        if not ends:
            return "its run was killed, filled the disk or is still going"
        failure, crash = ends[0]["failure"], ends[0]["crash"]
        return f"recording failed ({failure})" if failure else crash and f"its run failed ({crash})"


@dataclass(frozen=True)
class RunRecord:
    """A run's record.

    Attributes:
        world_size: The run's ranks, of which some may not have been recorded.
        spawned: The records of processes that it spawned, if it trained too.
    """

    path: Path
    ranks: dict[int, RankRecord]
    world_size: int
    spawned: tuple[Path, ...] = ()

    @property
    def missing_ranks(self) -> str | None:
        missing = self.world_size - len(self.ranks)
        mend = "if its trainer starts the others itself, record it with `torchrun -m rngparity record`"
        return f"{self.path} lacks {missing} of its {self.world_size} ranks; {mend}" if missing else None

    def notes(self) -> list[str]:
        ends = (each for each in self.ranks.values() if each.early_end)
        return [f"{self.path} ends after {count(len(e.rows), 'update')}: {e.early_end}." for e in ends][:1]


def read_record(path: str | PathLike[str]) -> RunRecord:
    directory = Path(path)
    if not directory.is_dir():
        what = "is a file" if directory.exists() else "does not exist"
        raise UsageError(f"{directory} {what}: name the directory that `rngparity record -o` made")
    try:
        files = rank_files(directory)
        if not files:
            raise UsageError(f"{directory} is no run record: it has no file such as rank-0-of-1.jsonl")
        if len({total for _, total in files}) > 1 or any(rank >= total for rank, total in files):
            raise UsageError(f"{directory} mixes the files of runs with different numbers of ranks")
        ranks = {rank: _read_rank(rank, file) for (rank, _), file in sorted(files.items())}
        spawned = spawned_records(directory)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    if spawned and not any(len(each.rows) for each in ranks.values()):
        if len(spawned) > 1:
            names = ", ".join(map(str, spawned))
            raise UsageError(f"the script of {directory} spawned several runs: name one of {names}")
        return replace(read_record(spawned[0]), path=directory)
    sizes = [event["ranks"] for each in ranks.values() for event in each.of_kind("world")]
    return RunRecord(directory, ranks, max([*sizes, *(total for _, total in files)]), tuple(spawned))


def _read_rank(rank: int, file: Path) -> RankRecord:
    lines = file.read_bytes().splitlines()
    header = _parsed(lines[0]) if lines else None
    if not isinstance(header, dict) or (header.get("event"), header.get("format")) != ("start", FORMAT):
        raise UsageError(f"{file} is damaged, or is not a file of rngparity's: it has no header")
    if header.get("version") != VERSION:
        raise UsageError(
            f"{file} has version {header.get('version')!r}, and this rngparity reads {VERSION}: upgrade it"
        )
    events = [_event(line) for line in lines]
    if None in events[: max(1, len(events) - 1)]:  # a killed run may leave half of its last line
        raise UsageError(f"{file} is damaged at line {events.index(None) + 1}")
    workers = file.with_suffix(WORKERS)
    of_workers = [_event(line) for line in workers.read_bytes().splitlines()] if workers.exists() else []
    whole = [event for event in events + of_workers if event]
    promised = next((event["rows"] for event in whole if event["event"] == "end"), None)
    return RankRecord(rank, _read_rows(file.with_suffix(ROWS), promised), whole, of_workers.count(None))


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _event(line: bytes) -> Event | None:
    event = _parsed(line)
    if not isinstance(event, dict) or not isinstance(event.get("event"), str):
        return None
    fields = _FIELDS.get(event["event"], {})  # a later release may add kinds of event
    is_whole = all(name in event and isinstance(event[name], kind) for name, kind in fields.items())
    return event if is_whole else None


def _read_rows(file: Path, promised: int | None) -> Rows:
    length = file.stat().st_size // ROW.itemsize
    rows = np.asarray(np.memmap(file, ROW, "r", shape=length)) if length else np.zeros(0, ROW)
    bodies = rows.view(np.uint8).reshape(length, ROW.itemsize)[:, :-CRC_BYTES]
    is_whole = np.fromiter(map(zlib.crc32, bodies), np.uint32, length) == rows["crc"]
    whole = length if is_whole.all() else int(is_whole.argmin())
    # A machine that loses power can leave zeros at the end of a file.
    is_cut_short = promised is None and not rows[whole + 1 :].view(np.uint8).any()
    if whole < length and not is_cut_short:
        raise UsageError(f"{file} is damaged: update {whole} does not match its checksum")
    if promised not in (None, whole):
        raise UsageError(f"{file} is damaged: it holds {count(whole, 'update')}, and {promised} were written")
    return rows[:whole]
