import gc
import os
import random
import sys
import zlib
from collections import Counter
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent / "cases"))
gc.set_threshold(50_000)  # compilers make many objects, and each full collection walks through all of torch
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # or else torch's threads spin while they wait for a core

ONE_CASE_IN = 3


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--draws", type=int, default=0, help="other numbers for the tests that set no seed")
    parser.addoption(
        "--cases",
        choices=["sample", "rest", "all"],
        help=f"a sample, with one case in {ONE_CASE_IN} of each test marked sampled; the rest; or all "
        "(default: all if tests are named or --slow is given, or else sample)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes; run only with --slow")
    config.addinivalue_line("markers", "sampled: has many long cases, of which --cases chooses")
    config.addinivalue_line("markers", "rest: long, and left out of the sample, which has others of its kind")
    config.addinivalue_line(
        "markers", "needs(*executors): skipped, with the reason, where one is unavailable"
    )


def seed_for(node):
    """So that a test draws the same in every run, whatever ran before it."""
    import numpy  # these two read OMP_NUM_THREADS as they load
    import torch

    seed = zlib.crc32(node.nodeid.encode(), node.config.getoption("draws"))
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def pytest_collectstart(collector):
    seed_for(collector)


def pytest_collection_modifyitems(config, items):
    is_everything = all(Path(each).is_dir() for each in config.args) and not config.option.keyword
    cases = config.getoption("cases") or (
        "sample" if is_everything and not config.getoption("slow") else "all"
    )
    if cases == "all":
        return
    seen, sample, rest = Counter(), [], []
    for item in items:
        test = item.nodeid.partition("[")[0]
        is_counted = item.get_closest_marker("sampled") and not item.get_closest_marker("slow")
        is_left_out = item.get_closest_marker("rest") or (is_counted and seen[test] % ONE_CASE_IN)
        (rest if is_left_out else sample).append(item)
        seen[test] += bool(is_counted)
    items[:], others = (sample, rest) if cases == "sample" else (rest, sample)
    config.hook.pytest_deselected(items=others)


def pytest_runtest_setup(item):
    seed_for(item)
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("slow: run with --slow")
    for marker in item.iter_markers("needs"):
        from rngparity.backends.registry import unavailable_reason

        for reason in filter(None, map(unavailable_reason, marker.args)):
            pytest.skip(reason)
