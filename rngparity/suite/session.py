"""The suite's hooks into a pytest run. They do nothing, and import no torch, unless the suite runs."""

import warnings
from pathlib import Path

import pytest

from rngparity.core.errors import UsageError
from rngparity.suite.options import Options
from rngparity.suite.results import SuiteResult

FOLDER = Path(__file__).parent
SLOW = "rngparity_slow"


class SuiteSession:
    def __init__(self, config: pytest.Config) -> None:
        self._options = Options.of(config)
        self._results: list[SuiteResult] = []
        self._rows: list[str] = []
        config.addinivalue_line("markers", f"{SLOW}: a whole model; needs --rngparity-all or -m {SLOW}")
        others = [argument for argument in config.args if Path(argument) != Path("rngparity")]
        if others != config.args:
            # Files that are named are collected whatever the project's `python_files` says.
            config.args[:] = [*map(str, sorted(FOLDER.glob("test_*.py"))), *others]
            config.addinivalue_line("python_functions", "test")
            self._rows = self._row_names()

    def _row_names(self) -> list[str]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of importing the compilers
            from rngparity.suite.rows import select_rows

            try:
                return [row.name for row in select_rows(self._options.executors)]
            except UsageError as error:
                raise pytest.UsageError(f"--rngparity-executors: {error}") from None

    def pytest_report_header(self) -> list[str]:
        return [f"rngparity: the suite in {FOLDER}, seed {self._options.seed}"] if self._rows else []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        wants_slow = self._options.everything or SLOW in config.option.markexpr

        def is_wanted(item: pytest.Item) -> bool:
            # pytest reports a test function that has no cases as skipped. Here that is no news.
            return "NOTSET" not in item.name and (wants_slow or not item.get_closest_marker(SLOW))

        items[:] = [item for item in items if item.path.parent != FOLDER or is_wanted(item)]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            self._results += SuiteResult.attached_to(report)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._results:
            from rngparity.suite.summary import summary

            terminalreporter.section("rngparity: executors against properties")
            for line in summary(self._results, self._rows, self._options.seed):
                terminalreporter.line(line)
