"""Tests that use the fixture `on_simulated_device` run in one shared process, with two devices."""

import inspect
import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import pytest

from rngparity import simulator

SECONDS_PER_TEST = 300


@pytest.fixture(scope="session")
def simulator_available():
    if reason := simulator.unavailable_reason():
        pytest.skip(reason)


@pytest.fixture(scope="session")
def on_simulated_device(simulator_available):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), simulator.install, (2,)) as process:
        yield process


class _ByValue:
    """Unpickles as the function itself, with pytest's rewritten assertions."""

    def __init__(self, function):
        self.pickled = cloudpickle.dumps(function)

    def __reduce__(self):
        return cloudpickle.loads, (self.pickled,)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    process = pyfuncitem.funcargs.get("on_simulated_device")
    if process is None:
        return None
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}

    def run():
        import faulthandler

        import torch

        faulthandler.dump_traceback_later(SECONDS_PER_TEST, exit=True, file=sys.__stderr__)
        torch.manual_seed(0)
        simulator.take_unmodelled_draws()
        try:
            test(**arguments)
        except BaseException:  # pytest's own failures are not Exceptions
            return traceback.format_exc()
        finally:
            faulthandler.cancel_dump_traceback_later()

    cloudpickle.register_pickle_by_value(pyfuncitem.module)
    if failure := process.submit(_ByValue(run)).result():
        pytest.fail(failure, pytrace=False)
    return True
