import pytest
import torch
from training_runs import Run

import rngparity


@pytest.fixture(autouse=True)
def _isolated():
    with rngparity.guard(0):
        yield
    torch.compiler.reset()


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """The record of an unchanged `Run`."""
    with rngparity.guard(0):
        return Run().record(tmp_path_factory.mktemp("runs") / "plain")
