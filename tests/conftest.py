import gc
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent / "cases"))
gc.set_threshold(50_000)  # compilers make many objects, and each full collection walks through all of torch


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes; run only with --slow")
    config.addinivalue_line(
        "markers", "needs(*executors): skipped, with the reason, where one is unavailable"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("slow: run with --slow")
    for marker in item.iter_markers("needs"):
        from rngparity.backends.registry import unavailable_reason

        for reason in filter(None, map(unavailable_reason, marker.args)):
            pytest.skip(reason)
