"""The suite's part in a pytest run: its options, each test's result, and the hooks.

Every pytest run imports this file. It does nothing, and imports no torch, unless the suite runs.
"""

import argparse
import os
import secrets
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest

from rngparity.core.errors import UsageError
from rngparity.core.wording import comma_separated
from rngparity.suite.results import SuiteResult

_OPTIONS = pytest.StashKey["Options"]()


def _seed(text: str) -> int:
    if text == "random":
        return secrets.randbits(32)
    return _integer(text, range(-(2**63), 2**64), "'random', or an integer from -2**63 to 2**64 - 1")


def _examples(text: str) -> int:
    return _integer(text, range(10_001), "an integer from 0 to 10000")


def _integer(text: str, allowed: range, words: str) -> int:
    try:
        if int(text) in allowed:
            return int(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be {words}, not {text!r}")


def _names(text: str) -> list[str]:
    if names := comma_separated(text):
        return names
    raise argparse.ArgumentTypeError("must name at least one executor, as in inductor,thunder")


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("rngparity", "random numbers under compiled PyTorch executors").addoption
    add(
        "--rngparity-seed",
        type=_seed,
        default=0,
        metavar="SEED",
        help="an integer, or 'random': the seed of the suite, of the guard and of the watch (default: 0)",
    )
    add(
        "--rngparity-executors",
        type=_names,
        action="extend",
        metavar="NAMES",
        help="the suite's executors, with commas; module:attribute is your own (default: all available)",
    )
    add(
        "--rngparity-examples",
        type=_examples,
        metavar="N",
        help="how many generated programs the suite gives each executor (default: fewer for slow ones)",
    )
    for flag, what in {
        "all": "have the suite check every property of every program under every executor; slow",
        "strict": "have the suite fail on known faults too",
        "guard": "run each test in a guard, seeded from --rngparity-seed and the test's id",
        "watch": "after the last test, check the functions that were given to torch.compile or thunder.jit",
    }.items():
        add(f"--rngparity-{flag}", action="store_true", help=what)


@dataclass(frozen=True)
class Options:
    seed: int
    executors: list[str] | None
    examples: int | None
    everything: bool
    strict: bool
    guard: bool
    watch: bool

    @classmethod
    def of(cls, config: pytest.Config) -> "Options":
        if _OPTIONS not in config.stash:
            names = ("executors", "examples", "all", "strict", "guard", "watch")
            # An xdist worker parses the command line again, and would pick another random seed.
            seed = getattr(config, "workerinput", {}).get("rngparity_seed", config.option.rngparity_seed)
            config.stash[_OPTIONS] = cls(seed, *(config.getoption(f"rngparity_{n}") for n in names))
        return config.stash[_OPTIONS]

    def repeating(self) -> list[str]:
        """The arguments that make the suite ask and judge as it does now."""
        arguments = [f"--rngparity-seed={self.seed}"]
        if self.examples is not None:
            arguments.append(f"--rngparity-examples={self.examples}")
        flags = {"--rngparity-all": self.everything, "--rngparity-strict": self.strict}
        return arguments + [flag for flag, is_set in flags.items() if is_set]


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

            if any(":" in name for name in self._options.executors or ()):
                sys.path.append(os.getcwd())  # a user's executor may lie there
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
