"""The pytest plugin. Every pytest run on the machine loads it, so it must not import torch."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from rngparity.generators import Guard


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("rngparity").addoption(
        "--rngparity-seed",
        type=int,
        default=0,
        metavar="SEED",
        help="the seed of the rng_guard fixture (default: 0)",
    )


@pytest.fixture
def rng_guard(pytestconfig: pytest.Config) -> Iterator["Guard"]:
    """An entered `rngparity.guard()`: the test starts from --rngparity-seed and leaves no trace."""
    from rngparity.generators import guard

    with guard(pytestconfig.getoption("rngparity_seed")) as entered:
        yield entered
