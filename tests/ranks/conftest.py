"""Tests that use the fixture `four_ranks` run on each of four processes, with gloo on loopback."""

import inspect
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import cloudpickle
import pytest
from rank_process import RANKS, join, run


@pytest.fixture(scope="session")
def four_ranks(tmp_path_factory):
    file, context = str(tmp_path_factory.mktemp("ranks") / "store"), multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(RANKS)]
        for joined in [pool.submit(join, rank, file) for rank, pool in enumerate(pools)]:
            joined.result()
        yield pools


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    pools = pyfuncitem.funcargs.get("four_ranks")
    if pools is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pickled = cloudpickle.dumps((pyfuncitem.obj, arguments))
    for running in [pool.submit(run, pickled) for pool in pools]:
        if failure := running.result():
            pytest.fail(failure, pytrace=False)
    return True
