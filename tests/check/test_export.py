"""The executor `export`, which runs only when it is named."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rngparity
from rngparity.backends import registry
from rngparity.suite.rows import DEFAULT_ROWS, select_rows

X = torch.linspace(1, 2, 96).reshape(8, 12)


def two_views(x):
    return x + 0.1 * torch.randn_like(x), F.dropout(x * torch.rand_like(x), 0.3)


def test_it_is_available_and_no_default_has_it(monkeypatch):
    assert "export" in rngparity.available_executors()
    assert "export" not in [row.name for row in DEFAULT_ROWS]
    assert [row.name for row in select_rows(["export"])] == ["export"]
    monkeypatch.setattr(
        registry, "BUILT_IN", {name: registry.BUILT_IN[name] for name in ("dynamo", "export")}
    )
    report = rngparity.check(two_views, X, properties=["replay"])
    assert (list(report.executors), report.unavailable) == (["dynamo"], {})


def test_every_property_that_applies_is_checked_on_exported_code():
    report = rngparity.check(two_views, X, executors=["export"])
    unchecked = [name for name in report.properties if report.status("export", name) != "pass"]
    assert unchecked == ["segmentation"], report
    assert report.executors["export"].coverage == "exported 6 ops"


def test_draws_are_exposed_where_there_is_one_output_to_return():
    report = rngparity.check(lambda x: two_views(x)[1], X, executors=["export"], properties=["outputs"])
    assert report.outcome("export", "outputs").reasons == ()
    assert report.ok and report.executors["export"].compiles > 2


@pytest.mark.parametrize("through_a_closure", [False, True])
def test_a_model_gets_its_gradients_and_writes_its_buffers(through_a_closure):
    model = nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Dropout(0.3))
    fn = (lambda x: model(x)) if through_a_closure else model
    report = rngparity.assert_parity(fn, X, executors=["export"], properties=["backward", "values"])
    assert {"gradient of 0.weight", "1.running_mean"} <= report.accuracy.rows.keys()


def test_other_shapes_are_exported_anew():
    rngparity.assert_parity(
        two_views, lambda call: (X[call:],), executors=["export"], properties=["replay", "eager"]
    )


def test_a_python_draw_is_frozen():
    report = rngparity.check(lambda x: x * random.random(), X, executors=["export"], properties=["fresh"])
    assert [finding.cause for finding in report.findings] == ["frozen"]


def test_what_export_refuses_is_its_error():
    def branching(x):
        return x * torch.rand_like(x) if x.sum() > 0 else x

    outcome = rngparity.check(branching, X, executors=["export"], properties=["replay"]).outcome(
        "export", "replay"
    )
    assert (outcome.status, outcome.harness_bugs) == ("error", ())
    assert "data-dependent" in outcome.crashes[0]


@pytest.mark.parametrize("streams", ["eager", "philox"])
def test_its_pins_give_the_numbers_and_gradients_of_pinned_eager(streams):
    def results(executor):
        pinned, x = rngparity.pin(two_views, executor, streams), X.clone().requires_grad_()
        with rngparity.guard(3):
            outputs = [*pinned(x), *pinned(x)]
        return outputs, torch.autograd.grad(sum(outputs).sum(), x)

    torch.testing.assert_close(results("export"), results("eager"))


def test_one_tensor_passed_twice_is_another_export():
    exported = rngparity.executor("export").compile(lambda a, b: a + 2 * b)
    x, y = torch.ones(4), torch.zeros(4)
    assert (exported(x, x).tolist(), exported(x, y).tolist()) == ([3] * 4, [1] * 4)


def test_a_detached_alias_of_a_captured_weight_raises_no_alarm():
    weight = torch.randn(12, requires_grad=True)
    target = weight.detach()
    report = rngparity.check(
        lambda x: x * weight + target * x,
        torch.ones(8, 12),
        executors=["export"],
        properties=["values"],
        try_mends=False,
    )
    assert not report.findings, report


@pytest.mark.parametrize("streams", ["eager", "philox"])
def test_a_pin_takes_a_rate_that_varies(streams):
    def fn(x, rate):
        return F.dropout(x, rate)

    pinned, expected = (rngparity.pin(fn, executor, streams) for executor in ("export", "eager"))
    for rate in 0.1, 0.2, 0.3:
        with rngparity.guard(0) as guard:
            actual = pinned(X, rate)
            guard.rewind()
            torch.testing.assert_close(actual, expected(X, rate))
