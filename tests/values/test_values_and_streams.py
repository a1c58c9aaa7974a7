"""Every side gets the executor's streams, and a fault of streams is reported once."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from value_faults import aten, noise, replacing, said, values

import rngparity

X = noise(8, 12)


def noisy(x):
    return F.dropout(x.tanh(), 0.3) + x * torch.rand_like(x)


OWN_NUMBERS = {
    aten.rand_like.default: lambda x, **_: torch.rand(x.numel() + 5)[5:].view_as(x),
    aten.bernoulli_.float: lambda x, p=0.5, **_: x.copy_(torch.rand(x.shape) > 1 - p),
}


def test_numbers_of_its_own_are_no_wrong_values():
    outcome = values(noisy, X, replacing(OWN_NUMBERS))
    assert outcome.status == "pass", said(outcome)


@pytest.mark.parametrize("factor", [1.001, 3.0])
def test_numbers_of_its_own_hide_no_miscompile(factor):
    outcome = values(noisy, X, replacing(OWN_NUMBERS | {aten.tanh.default: lambda x: x.tanh() * factor}))
    assert outcome.status == "fail" and "it first goes wrong at tanh" in said(outcome), said(outcome)


def test_a_mask_that_only_the_gradient_shows():
    def adapter(x, zeros):
        return x + F.dropout(x, 0.5) @ zeros

    outcome = values(adapter, (X, torch.zeros(12, 12)), replacing(OWN_NUMBERS))
    assert outcome.status == "pass", said(outcome)


def test_a_mask_that_no_output_can_tell():
    padded = X * (torch.arange(12) < 8)
    outcome = values(lambda x: F.dropout(x, 0.5), padded, replacing(OWN_NUMBERS))
    assert outcome.status == "pass", said(outcome)


def test_streams_that_cannot_be_established_decide_nothing():
    unseeded = random.Random(0)
    draw = {aten.rand_like.default: lambda x, **_: noise(*x.shape, seed=unseeded.getrandbits(32)).sigmoid()}
    outcome = values(noisy, X, replacing(draw))
    assert outcome.status == "inconclusive" and "could not be established" in said(outcome)


def test_a_frozen_python_draw_is_left_to_the_stream_properties():
    frozen = rngparity.Executor("frozen", lambda fn: lambda x: x * 0.25)
    report = rngparity.check(
        lambda x: x * random.random(), X, executors=[frozen], properties=["eager", "values"]
    )
    assert (report.status(frozen, "eager"), report.status(frozen, "values")) == ("fail", "skipped")


class Redrawing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.dropout(x, 0.5)

    @staticmethod
    def backward(ctx, gradient):
        return F.dropout(gradient, 0.5)


def test_a_redraw_in_backward_is_reported_once_and_never_hidden():
    redrawing, model = rngparity.Executor("redrawing", lambda fn: Redrawing.apply), nn.Dropout(0.5)
    both = rngparity.check(model, X, executors=[redrawing], properties=["backward", "values"])
    assert [(each.property, each.cause) for each in both.findings] == [("backward", "redrawn")]
    assert both.status(redrawing, "values") == "skipped"
    assert [each.cause for each in values(model, X, redrawing).findings] == ["redrawn"]


@pytest.mark.parametrize(
    "name", ["aot_eager", *(pytest.param(n, marks=pytest.mark.needs(n)) for n in ("inductor", "thunderfx"))]
)
def test_real_executors_pass(name):
    outcome = values(noisy, X, rngparity.executor(name))
    assert outcome.status == "pass", said(outcome)


@pytest.mark.slow
@pytest.mark.needs("nvfuser")
def test_nvfuser_passes():
    outcome = values(noisy, X, rngparity.executor("nvfuser"))
    assert outcome.status == "pass", said(outcome)


@pytest.mark.parametrize("streams", ["eager", "philox"])
def test_pinned_executors_pass(streams):
    report = rngparity.check(noisy, X, executors=["aot_eager"], properties=["values"], pin=streams)
    assert report.ok, report


def test_it_compiles_nothing_that_the_other_properties_do_not():
    def compiles(properties):
        report = rngparity.check(noisy, X, executors=[replacing(OWN_NUMBERS)], properties=properties)
        return report.executors["replacing"].compiles

    streams = ["requires_grad", "outputs", "backward"]
    assert compiles([*streams, "values"]) == compiles(streams)
