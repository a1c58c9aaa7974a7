"""Misuse gets an error that names the cause, and is never taken for a verdict."""

from importlib.util import find_spec

import pytest
import torch
from torch import nn

import rngparity
from rngparity.backends import registry

X = torch.ones(8, 12)


def noisy(x):
    return x * torch.rand_like(x)


def lazily(x):
    yield x


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"fn": 3}, "fn must be a function or an nn.Module"),
        ({"fn": nn.Dropout}, "not the class"),
        ({"fn": lazily}, "generator or coroutine"),
        ({"fn": torch.compile(noisy, backend="eager")}, "compiled already"),
        ({"fn": torch.compile(nn.Dropout(), backend="eager")}, "compiled already"),
        ({"fn": nn.LazyLinear(3)}, "lazy parameters"),
        ({"args": [X]}, r"write tuple\(args\)"),
        ({"args": {"x": X}}, "kwargs="),
        ({"args": None}, "not NoneType"),
        ({"args": lambda: (X,)}, "number of the call"),
        ({"args": lambda call: [X]}, r"args\(0\) must return a tuple"),
        ({"args": (X, X)}, "takes 1 positional argument but 2 were given"),
        ({"kwargs": ["x"]}, "kwargs must be a dict"),
        ({"executors": ["indcutor"]}, "Did you mean 'inductor'"),
        ({"executors": []}, "executors is empty"),
        ({"executors": [torch.compile]}, "a name or an rngparity.Executor"),
        ({"executors": ["dynamo", "dynamo"]}, "label="),
        ({"properties": ["backwards"]}, "Did you mean 'backward'"),
        ({"properties": []}, "properties is empty"),
        ({"seed": 1.5}, "seed"),
        ({"seed": None}, "seed"),
        ({"timeout": 0}, "timeout must be a positive number"),
        ({"timeout": "10"}, "timeout must be a positive number"),
        ({"pin": "yes"}, "philox"),
    ],
)
def test_check(changes, words):
    with pytest.raises(rngparity.UsageError, match=words):
        rngparity.check(**{"fn": noisy, "args": X, "executors": ["dynamo"]} | changes)


def test_assert_parity_needs_its_executors():
    with pytest.raises(TypeError, match="executors"):
        rngparity.assert_parity(noisy, X)
    with pytest.raises(rngparity.UsageError, match="executors named"):
        rngparity.assert_parity(noisy, X, executors=None)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: rngparity.Executor("", noisy), "non-empty string"),
        (lambda: rngparity.Executor("mine", "inductor"), "compile must be callable"),
        (lambda: rngparity.Executor("mine", noisy, compiled=True), "must be a callback"),
        (lambda: rngparity.executor("inductor", dinamic=True), "no option 'dinamic'"),
        (lambda: rngparity.executor("eager", dynamic=True), "does not take the options dynamic"),
    ],
)
def test_executors(make, words):
    with pytest.raises(rngparity.UsageError, match=words):
        make()


def test_a_missing_executor_is_named_with_the_way_to_install_it(monkeypatch):
    monkeypatch.setattr(
        registry.needs, "find_spec", lambda name: None if "nvfuser" in name else find_spec(name)
    )
    assert "nvfuser" not in rngparity.available_executors()
    with pytest.raises(
        rngparity.ExecutorUnavailable, match=r"nvFuser is not installed.*rngparity\[nvfuser\]"
    ):
        rngparity.check(noisy, X, executors=["nvfuser"])


def test_a_thunder_that_fails_to_import_is_a_reason(monkeypatch):
    def fail(name):
        raise AttributeError("torch has no such name")

    monkeypatch.setattr(registry.needs, "find_spec", lambda name: True)
    monkeypatch.setattr(registry.needs, "import_module", fail)
    assert "Thunder fails to import" in registry.needs.thunder.__wrapped__()
