"""`--rngparity-watch`: after the last test, check the functions that the tests compiled.

The checks run in a worker process, so that not even a compiler's segfault changes how the run ends.
"""

import hashlib
import json
import os
import pickle
import shutil
import tempfile
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from rngparity.core.errors import HarnessError, UsageError
from rngparity.core.wording import count, describe
from rngparity.pytest_plugin.spying import Checked, Spy, WatchedFunction, WatchStatus
from rngparity.workers.process import Worker, WorkerFailure

SECONDS_PER_CHECK = 600.0
MAX_BYTES_KEPT = 2**32
"""By one process."""

_WORDS: dict[WatchStatus, str] = {
    "findings": "with findings",
    "undecided": "with errors or inconclusive",
    "ok": "ok",
    "no draws": "without draws",
    "repeated": "like an earlier one",
    "not checked": "not checked",
}


class Watching:
    def __init__(self, config: pytest.Config, spy: Spy, seed: int) -> None:
        self._spy, self._seed = spy, seed
        self._test, self._bytes_kept = "collection", 0
        if hasattr(config, "workerinput"):
            self._folder = Path(config.workerinput["rngparity_folder"])
        else:
            self._folder = Path(tempfile.mkdtemp(prefix="rngparity-watch-"))
            config.add_cleanup(partial(shutil.rmtree, self._folder, ignore_errors=True))
        spy.on_call = self._keep

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["rngparity_folder"] = str(self._folder)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._test = nodeid

    def _keep(self, what: WatchedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Runs in the middle of a test, and so never raises."""
        label = {"test": self._test, "function": type(what.fn).__name__}
        try:
            from rngparity.pytest_plugin import snapshots

            qualified = str(getattr(what.fn, "__qualname__", label["function"]))
            label["function"] = qualified.rpartition("<locals>.")[2]
            if self._bytes_kept > MAX_BYTES_KEPT:
                raise snapshots.NotCopied(f"{MAX_BYTES_KEPT >> 30} GiB of copies are kept already")
            data = snapshots.take(what, args, kwargs)
            label["file"] = hashlib.sha256(data).hexdigest()
            (self._folder / label["file"]).write_bytes(data)
            self._bytes_kept += len(data)
        except Exception as error:
            label["failure"] = f"it could not be copied: {describe(error)}"
        with suppress(Exception), (self._folder / f"{os.getpid()}.calls").open("a") as calls:
            calls.write(json.dumps(label) + "\n")

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter", exitstatus: int) -> None:
        self._spy.remove()
        if exitstatus == pytest.ExitCode.INTERRUPTED or terminalreporter.config.option.collectonly:
            return
        terminalreporter.section("rngparity: the functions that the tests compiled")
        statuses: Counter[WatchStatus] = Counter()
        try:
            for label, checked in self._checks():
                statuses[checked.status] += 1
                if checked.status not in ("no draws", "repeated"):
                    under = f" under {checked.executor}" if checked.executor else ""
                    title = f"{label['function']}{under}, from {label['test']}: {_WORDS[checked.status]}"
                    terminalreporter.line(title, yellow=checked.status != "ok")
                    for detail in checked.details:
                        terminalreporter.line(textwrap.indent(detail, "  "))
        except KeyboardInterrupt:
            terminalreporter.line("interrupted: the rest were not checked")
        counts = [f"{statuses[status]} {words}" for status, words in _WORDS.items() if statuses[status]]
        total = count(statuses.total(), "compiled function")
        terminalreporter.line(f"{total}: {', '.join(counts)}" if counts else total)

    def _checks(self) -> Iterator[tuple[dict[str, str], Checked]]:
        lines = [line for file in self._folder.glob("*.calls") for line in file.read_text().splitlines()]
        with closing(Worker(simulated=False)) as worker:
            for label in sorted(map(json.loads, lines), key=lambda label: str(label["test"])):
                if "failure" in label:
                    yield label, Checked("not checked", details=(label["failure"],))
                    continue
                task = pickle.dumps(partial(_check_in_worker, self._folder / label["file"], self._seed))
                try:
                    yield label, worker.call(task, lambda *_: None, SECONDS_PER_CHECK)
                except (WorkerFailure, HarnessError) as failure:
                    yield label, Checked("not checked", details=(str(failure),))


def _check_in_worker(file: Path, seed: int, emit: Callable[..., None]) -> Checked:
    from rngparity.pytest_plugin.snapshots import check_snapshot

    try:
        return check_snapshot(file, seed, emit)
    except UsageError as error:  # such as a call that the test expects to raise
        return Checked("not checked", details=(describe(error),))
