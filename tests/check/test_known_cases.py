"""The real executors, on programs whose faults were seen with plain torch calls."""

import json
from pathlib import Path

import known_cases
import pytest
import real_models
import torch
import torch._functorch.config

import rngparity

pytestmark = pytest.mark.sampled

EXPECTED = json.loads(Path(known_cases.__file__).with_name("expected.json").read_text())
VERSION = ".".join(torch.__version__.split(".")[:2])
CASES = {case.name: case for case in known_cases.CASES}
EXECUTORS = ["dynamo", "aot_eager", "inductor", "inductor_fallback", "thunder", "thunderfx"]
QUICK_UNDER_INDUCTOR = {"three_draws", "rand_bfloat16", "rand_float64", "dropout_zero_memory_budget"}


def cell(name, executor, *values, quick):
    marks = [pytest.mark.needs(executor), *[pytest.mark.slow] * (not quick)]
    return pytest.param(name, executor, *values, marks=marks, id=f"{name}-{executor}")


def check(name, executor, properties=None):
    case = CASES[name]
    args = case.inputs if name == "randint_bound_from_shape" else case.inputs(0)
    with torch._functorch.config.patch(case.functorch_config):
        return rngparity.check(case.fn, args, executors=[executor], properties=properties, try_mends=False)


def expected_cells():
    for name, versions in EXPECTED.items():
        for executor, properties in versions.get(VERSION, {}).items():
            quick = "inductor" not in executor or (executor == "inductor" and name in QUICK_UNDER_INDUCTOR)
            yield cell(name, executor, properties, quick=quick)


@pytest.mark.parametrize(("name", "executor", "properties"), list(expected_cells()))
def test_each_known_fault_is_reported(name, executor, properties):
    asked = ["requires_grad" if each == "error" else each for each in properties]
    report = check(name, executor, asked)
    statuses = [report.status(executor, each) for each in asked]
    assert statuses == ["error" if each == "error" else "fail" for each in properties], report
    assert "unknown" not in {finding.cause for finding in report.findings}, report


@pytest.mark.parametrize(
    ("name", "executor"),
    [
        cell(name, executor, quick=executor in ("aot_eager", "thunder"))
        for name in CASES
        for executor in [*EXECUTORS, "thunder_compile", "nvfuser"]
        if name.startswith("ok_")
    ],
)
def test_right_programs_raise_no_alarm(name, executor):
    report = check(name, executor)
    # examples/upstream_faults/thunder_compile_redraws_normal.py shows this fault with plain calls.
    is_redrawn = (name, executor) == ("ok_reparameterise", "thunder_compile")
    assert [finding.cause for finding in report.findings] == ["redrawn"] * is_redrawn, report
    if executor in ("dynamo", "aot_eager", "inductor", "inductor_fallback"):
        assert report.ok, report


@pytest.mark.skipif(VERSION != "2.10", reason="the causes were confirmed on torch 2.10")
@pytest.mark.parametrize(
    ("name", "executor", "property", "cause", "draws"),
    [
        cell("overwritten_draw", "aot_eager", "eager", "dropped", [0, 1], quick=True),
        cell("twin_randn_like", "aot_eager", "independence", "merged", [0, 1], quick=True),
        cell("plain_dropout", "thunder", "requires_grad", "algorithm", [0], quick=True),
        cell("randn_like_transposed", "thunder", "eager", "layout", [0], quick=True),
        cell("python_random_scalar", "thunder", "fresh", "frozen", [0], quick=True),
        cell("python_instance_float", "aot_eager", "eager", "frozen", [0], quick=True),
        cell("checkpointed_dropout", "thunder", "backward", "redrawn", [0], quick=True),
        cell("first_drawn_last_used", "inductor_fallback", "eager", "reordered", [0, 1, 2], quick=True),
    ],
)
def test_causes(name, executor, property, cause, draws):
    (finding,) = check(name, executor, [property]).findings
    assert (finding.cause, [draw.index for draw in finding.draws]) == (cause, draws), finding


@pytest.mark.needs("thunder")
def test_thunders_redraw_in_a_checkpointed_model_names_the_dropout():
    report = rngparity.check(
        *real_models.build("checkpointed"), executors=["thunder"], properties=["backward"]
    )
    (finding,) = report.findings
    assert finding.cause == "redrawn"
    assert {draw.op for draw in finding.draws} == {"dropout"}
    assert "inner.2" in {draw.module for draw in finding.draws}


@pytest.mark.parametrize(
    ("name", "executor"),
    [
        cell(name, executor, quick=executor == "aot_eager" and name in ("encoder_layer", "lstm", "gumbel"))
        for name, count in real_models.DRAWS.items()
        for executor in ("aot_eager", "inductor", "thunderfx")
        if count
    ],
)
def test_real_models(name, executor):
    report = rngparity.check(*real_models.build(name), executors=[executor], try_mends=False)
    if name == "lstm":
        assert report.status(executor, "replay") == "inconclusive"
    elif executor == "thunderfx":
        assert report.status(executor, "replay") != "error", report
    else:
        assert report.ok, report


def test_the_number_of_compiles_does_not_grow_with_draws_or_outputs():
    def compiles(count):
        made = []

        def compile(fn):
            made.append(fn)
            return fn

        def fn(x):
            return [x * torch.rand_like(x) for _ in range(count)]

        report = rngparity.check(fn, torch.ones(8, 12), executors=[rngparity.Executor("counting", compile)])
        assert report.ok, report
        assert report.executors["counting"].compiles == len(made)
        return len(made)

    assert compiles(8) == compiles(40) <= 16
