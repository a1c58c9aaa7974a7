"""`--rngparity-guard`: each test gets numbers that depend on the run's seed and on its own id alone."""

import hashlib
import os
import shlex
from collections.abc import Generator
from typing import Any

import pytest

from rngparity.generators import Guard, guard


def _plain_id(nodeid: str) -> str:
    """Without the `@group` that xdist appends under `--dist loadgroup`."""
    head, at, group = nodeid.rpartition("@")
    return head if at and "::" in head and "]" not in group else nodeid


def seed_for(run_seed: int, nodeid: str, *more: object) -> int:
    """The folder is left out, since an id is relative to a rootdir that changes with the command line."""
    path, _, names = _plain_id(nodeid).partition("::")
    text = repr((run_seed, path.rpartition("/")[2], names, *more))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big")  # NumPy takes no more bits


class Guarding:
    def __init__(self, config: pytest.Config, seed: int) -> None:
        self._config, self._seed = config, seed
        self._entered: Guard | None = None

    def pytest_report_header(self) -> str:
        return f"rngparity: each test runs in a guard, --rngparity-seed={self._seed}"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """Test modules draw too, for their constants and parameters."""
        with guard(seed_for(self._seed, collector.nodeid)):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        with guard(seed_for(self._seed, item.nodeid)) as self._entered:
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, Any]:
        """A plugin that reruns a test does so inside one protocol."""
        if self._entered is not None:
            self._entered.rewind()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: "pytest.FixtureDef[Any]", request: Any
    ) -> Generator[None, Any, Any]:
        """A shared fixture must neither depend on the test that happens to be first, nor use its numbers."""
        if fixturedef.scope == "function":
            return (yield)
        with guard(seed_for(self._seed, request.node.nodeid, fixturedef.argname, request.param_index)):
            return (yield)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        reports = [*terminalreporter.getreports("failed"), *terminalreporter.getreports("error")]
        if reports:
            terminalreporter.section(f"rngparity: repeating the failures of seed {self._seed}")
        for nodeid in dict.fromkeys(_plain_id(report.nodeid) for report in reports):
            path, *names = nodeid.split("::")
            here = self._config.invocation_params.dir
            place = "::".join([os.path.relpath(self._config.rootpath / path, here), *names])
            command = ["pytest", "--rngparity-guard", f"--rngparity-seed={self._seed}", place]
            terminalreporter.line(f"{shlex.join(command)}  # guard(seed={seed_for(self._seed, nodeid)})")
