"""The pytest plugin. Every pytest run on the machine loads it, so it must not import torch."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from rngparity.suite.session import Options, SuiteSession, add_options

if TYPE_CHECKING:
    from rngparity.generators import Guard
    from rngparity.pytest_plugin.spying import Spy

_SPY = pytest.StashKey["Spy"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import code that is decorated with `torch.compile`."""
    if getattr(early_config.known_args_namespace, "rngparity_watch", False):
        _spy(early_config)


def pytest_configure(config: pytest.Config) -> None:
    options = Options.of(config)
    config.pluginmanager.register(SuiteSession(config), "rngparity-suite")
    if options.guard:
        from rngparity.pytest_plugin.guarding import Guarding

        config.pluginmanager.register(Guarding(config, options.seed), "rngparity-guard")
    if options.watch:
        from rngparity.pytest_plugin.watching import Watching

        config.pluginmanager.register(Watching(config, _spy(config), options.seed), "rngparity-watch")


def _spy(config: pytest.Config) -> "Spy":
    from rngparity.pytest_plugin.spying import Spy

    if _SPY not in config.stash:
        config.stash[_SPY] = Spy()
        config.add_cleanup(config.stash[_SPY].remove)
    return config.stash[_SPY]


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """xdist is starting a worker."""
    node.workerinput["rngparity_seed"] = Options.of(node.config).seed


@pytest.fixture
def rng_guard(pytestconfig: pytest.Config) -> Iterator["Guard"]:
    """An entered `rngparity.guard()`: the test starts from --rngparity-seed and leaves no trace."""
    from rngparity.generators import guard

    with guard(Options.of(pytestconfig).seed) as entered:
        yield entered
