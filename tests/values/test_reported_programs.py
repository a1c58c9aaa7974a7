"""The programs of the public reports, under the executors that they were about."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from value_faults import grades, said, values

import rngparity
from rngparity.suite.programs import REPORTED


def built(name):
    if REPORTED[name].missing:
        pytest.skip(REPORTED[name].missing)
    return REPORTED[name].build()


def step(model, args, executor="eager"):
    model = copy.deepcopy(model)
    output = rngparity.executor(executor).compile(model)(*args)
    output.sum().backward()
    return [output.detach(), *(parameter.grad for parameter in model.parameters())]


@pytest.mark.needs("thunder")
def test_an_add_through_a_view_loses_its_gradient_under_thunder():
    outcome = values(*built("add_through_view"), rngparity.executor("thunder"))
    assert [name for name, grade in grades(outcome).items() if grade == "wrong"] == ["gradient of argument 1"]
    assert "gradient of argument 1 is zero" in said(outcome)
    assert "in backward, it first goes wrong at add_  programs.py" in said(outcome)


@pytest.mark.needs("inductor")
def test_a_bmm_after_a_layer_norm_is_rounding():
    fn, args = built("bmm_after_layer_norm")
    with pytest.raises(RuntimeError, match=r"Double|double"):
        fn(*(arg.double() for arg in args))
    with pytest.raises(AssertionError):
        torch.testing.assert_close(torch.compile(fn)(*args), fn(*args))
    outcome = values(fn, args, rngparity.executor("inductor"))
    assert outcome.status == "pass" and grades(outcome)["output 0"] == "rounding", said(outcome)
    assert 0.3 < outcome.accuracies[0].ratio < 3


@pytest.mark.slow
@pytest.mark.needs("thunder")
def test_resnet18_is_rounding():
    model, args = built("resnet18")
    with pytest.raises(AssertionError):
        torch.testing.assert_close(step(model, args, "thunder"), step(model, args))
    outcome = values(model, args, rngparity.executor("thunder"))
    assert outcome.status == "pass", said(outcome)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.needs(n)) for n in ("thunderfx", "inductor")]
)
def test_a_float64_llama_has_the_errors_of_float32(name):
    outcome = values(*built("llama_float64"), rngparity.executor(name))
    output = outcome.accuracies[0]
    assert outcome.status == "pass", said(outcome)
    assert 1e-9 < output.eager_error / output.size < 1e-6  # so the model as it stands is no reference
    assert 0.3 < output.ratio < 3


@pytest.mark.slow
def test_the_benchmark_runs():
    script = Path(__file__).parents[2] / "benchmarks" / "planted_faults.py"
    command = [sys.executable, script, "--trials", "10", "--seed", "0", "--dtypes", "float32"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    totals = [line.split()[-5:-3] for line in printed.splitlines() if line.startswith("ALL")]
    assert totals == [["10", "0"], ["10", "0"]]
