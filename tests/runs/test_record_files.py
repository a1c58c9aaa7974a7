"""Nothing is lost, nothing is overwritten, and a file that cannot be trusted is refused."""

import errno
import re
import shutil
from pathlib import Path

import pytest
from training_runs import STEPS, Run, verdict

import rngparity
from rngparity import UsageError
from rngparity.runs.format.files import RecordWriter
from rngparity.runs.format.rows import ROW

EVENTS, ROWS = "rank-0-of-1.jsonl", "rank-0-of-1.steps"


@pytest.fixture
def copy(plain, tmp_path):
    return Path(shutil.copytree(plain, tmp_path / "copy"))


def edit(file, change):
    file.write_bytes(change(file.read_bytes()))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("tail", [b"", b"half a row", bytes(2 * ROW.itemsize)], ids=["none", "half", "zeros"])
def test_a_record_that_was_cut_short_opens_up_to_its_last_whole_step(plain, copy, tail):
    edit(copy / EVENTS, lambda data: data[:-9])
    edit(copy / ROWS, lambda data: data[: 5 * ROW.itemsize] + tail)
    difference = rngparity.diff(plain, copy)
    assert (difference.cause, difference.compared) == ("inconclusive", (0, 4))
    assert str(difference).startswith("steps 0 to 4 are identical; nothing is decided from step 5 on")
    assert "goes on for 3 updates more" in str(difference) and "ends after 5 updates" in str(difference)


def test_a_failure_to_record_does_not_end_the_training(plain, tmp_path, monkeypatch, caplog):
    def write_row(self, row):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = Run()
    run.record(tmp_path, at={3: lambda _: monkeypatch.setattr(RecordWriter, "write_row", write_row)})
    assert run.losses == Run().train().losses
    (warning,) = caplog.messages
    assert "No space left" in warning and "first 3 updates" in warning
    difference = rngparity.diff(plain, tmp_path)
    assert difference.compared == (0, 2) and "recording failed" in str(difference)


@pytest.mark.parametrize("world", [{}, {"RANK": "1", "WORLD_SIZE": "2"}])
def test_a_record_is_never_overwritten(copy, monkeypatch, world):
    before = {file: file.read_bytes() for file in copy.iterdir()}
    for name, value in world.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match="holds a record already"):
        Run().record(copy)
    assert {file: file.read_bytes() for file in copy.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (ROWS, lambda data: flipped(data, 2 * ROW.itemsize + 900), "update 2 does not match its checksum"),
        (ROWS, lambda data: flipped(data, len(data) - 9), f"update {STEPS - 1} does not match"),
        (ROWS, lambda data: data[: 3 * ROW.itemsize], f"holds 3 updates, and {STEPS} were written"),
        (EVENTS, lambda data: b"", "it has no header"),
        (EVENTS, lambda data: b"\x80\x04cos\nsystem\n", "is not a file of rngparity's"),
        (EVENTS, lambda data: data.replace(b'"version": 1', b'"version": 2'), "has version 2"),
        (EVENTS, lambda data: data.replace(b'"cwd"', b'"cwe"'), "damaged at line 1"),
        (EVENTS, lambda data: data.replace(b"\n", b'\n{"event": "epoch"}\n', 1), "damaged at line 2"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(plain, copy, name, change, message):
    edit(copy / name, change)
    for use in rngparity.audit, lambda path: rngparity.diff(plain, path):
        with pytest.raises(UsageError, match=f"{name}.*{message}"):
            use(copy)


def test_a_path_that_is_no_record_is_refused(plain, copy, tmp_path):
    (copy / ROWS).unlink()
    for path, message in (
        (tmp_path / "missing", "does not exist"),
        (plain / ROWS, "is a file"),
        (tmp_path, "is no run record"),
        (copy, f"cannot read .*{ROWS}"),
    ):
        with pytest.raises(UsageError, match=message):
            rngparity.diff(plain, path)


def test_bad_arguments(plain, tmp_path):
    with pytest.raises(UsageError, match="cannot record in the directory"):
        Run().record(plain / ROWS)
    with pytest.raises(UsageError, match="being recorded already"), rngparity.record(tmp_path / "outer"):
        Run().record(tmp_path / "inner")
    with pytest.raises(UsageError, match="check_step must be"):
        rngparity.record(tmp_path, check_step=-1)
    with pytest.raises(UsageError, match="precision must be"):
        rngparity.diff(plain, plain, precision="bf16")


def test_an_empty_record_decides_nothing(plain, tmp_path, caplog):
    Run().record(tmp_path, 0)
    assert "no optimizer stepped" in caplog.text
    assert verdict(plain, tmp_path) == verdict(tmp_path, tmp_path) == ("inconclusive", None)
    assert [finding.cause for finding in rngparity.audit(tmp_path).findings] == ["inconclusive"]


def test_a_missing_rank_decides_nothing(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    half = Run().record(tmp_path)
    assert "lacks 1 of its 2 ranks" in str(rngparity.diff(half, half))
    assert verdict(half, half) == verdict(plain, half) == ("inconclusive", None)
    assert not rngparity.audit(half).ok


def test_every_field_of_a_row_is_documented():
    page = (Path(__file__).parents[2] / "docs/reference/record-format.md").read_text("utf-8")
    assert set(ROW.names) - set(re.findall(r"`(\w+)`", page)) == set()
    assert f"{ROW.itemsize:,} bytes" in page
