"""Identical, rounding or wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from value_faults import (
    aten,
    editing,
    grades,
    honest,
    noise,
    ramp,
    replacing,
    running,
    said,
    values,
    with_gradient_times,
)

import rngparity
from rngparity.compare.reference_runs import vary

pytestmark = pytest.mark.sampled

X, W = noise(16, 24), noise(24, 24, seed=1) / 5


def layer(x, w):
    return (x @ w).tanh()


def one_element_off(y, *_):
    return y + F.one_hot(torch.tensor(7), y.numel()).view_as(y) * 1e-3


def test_each_tensor_has_its_own_verdict():
    def fn(x, w):
        return x * 2, x.detach() @ w.detach(), w.exp()

    def other(x, w):
        return x * 2, x.detach().flip(1) @ w.detach().flip(0), with_gradient_times(w.exp(), 1.01)

    assert grades(values(fn, (X, W), running(other))) == {
        "output 0": "identical",
        "output 1": "rounding",
        "output 2": "identical",
        "gradient of argument 0": "identical",
        "gradient of argument 1": "wrong",
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_other_rounding_passes(dtype):
    outcome = values(layer, (X.to(dtype), W.to(dtype)), honest)
    assert outcome.status == "pass", said(outcome)
    assert grades(outcome)["output 0"] == "rounding"


@pytest.mark.parametrize(
    ("edit", "dtype"),
    [
        (one_element_off, torch.float32),
        (lambda y, *_: y * 1.001, torch.float32),
        (lambda y, *_: y.bfloat16().float(), torch.float32),
        (lambda y, *_: y.float().double(), torch.float64),
        (lambda y, *_: with_gradient_times(y, 1.001), torch.float32),
        (lambda y, *_: y * 1.2, torch.bfloat16),
    ],
)
def test_faults_are_found(edit, dtype):
    outcome = values(layer, (X.to(dtype), W.to(dtype)), editing(edit))
    assert [finding.cause for finding in outcome.findings] == ["miscompiled"]


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_there_is_no_absolute_tolerance(scale):
    def fn(x, w):
        return layer(x, w) * scale

    assert values(fn, (X, W), honest).status == "pass"
    outcome = values(fn, (X, W), editing(lambda y, *_: with_gradient_times(y, 1.01)))
    assert grades(outcome)["gradient of argument 1"] == "wrong"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_gradient_that_is_truly_zero_is_not_flagged(dtype):
    model = nn.Sequential(nn.Linear(24, 8), nn.BatchNorm1d(8), nn.Tanh()).to(dtype)
    outcome = values(model, X.to(dtype), honest)
    bias = next(row for row in outcome.accuracies if row.name == "gradient of 0.bias")
    assert outcome.status == "pass", said(outcome)
    assert (bias.grade, bias.size, bias.cosine) == ("rounding", 0, None)


def test_a_sum_that_cancels_is_judged_by_its_terms():
    terms = noise(500)
    assert values(lambda x: x.sum(), torch.cat([terms, -terms.roll(7)]) / 3, honest).status == "pass"


def test_a_mask_of_large_numbers_hides_nothing():
    future = torch.ones(16, 24).triu(1) * -1.23e9

    def fn(x):
        return x.detach().tanh() + future

    assert values(fn, X, honest).status == "pass"
    assert values(fn, X, replacing({aten.tanh.default: lambda x: x.tanh() * 1.01})).status == "fail"


def test_the_stated_limit_is_true():
    outcome = values(layer, (X, W), honest)
    limit = outcome.accuracies[0].detectable / outcome.accuracies[0].size
    assert 1e-7 < limit < 1e-4 and "the smallest detectable error is" in said(outcome)
    assert values(layer, (X, W), editing(lambda y, *_: y * (1 + 1.3 * limit))).status == "fail"
    assert values(layer, (X, W), editing(lambda y, *_: y * (1 + 0.1 * limit))).status == "pass"


def test_bfloat16_offers_float32_which_sees_more():
    model = nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 4)).bfloat16()
    model[0].bias.grad = gradient = torch.ones(24, dtype=torch.bfloat16)
    before, slightly_off = model[0].weight.clone(), editing(lambda y, *_: y * 1.005)

    outcome = values(model, X.bfloat16(), slightly_off)
    assert outcome.status == "pass" and "widen=torch.float32" in said(outcome)
    assert values(model, X.bfloat16(), slightly_off, widen=torch.float32).status == "fail"
    assert values(model, X.bfloat16(), honest, widen=torch.float32).status == "pass"
    assert model[0].weight.dtype == torch.bfloat16 and torch.equal(model[0].weight, before)
    assert model[0].bias.grad is gradient
    with pytest.raises(rngparity.UsageError, match="widen must be"):
        values(model, X.bfloat16(), honest, widen=torch.int8)


@pytest.mark.parametrize("spared", range(3))
def test_a_fault_that_spares_a_seed_is_found(spared):
    def edit(y, *_):
        return y if torch.initial_seed() == spared else y * 1.01

    assert values(lambda x: x * torch.rand_like(x), X, editing(edit)).status == "fail"


def test_a_fault_that_spares_the_given_inputs_is_found():
    outcome = values(torch.tanh, X, editing(lambda y, x: y if torch.equal(x, X) else y * 1.01))
    assert "on variation 1 of the inputs" in said(outcome)


def test_a_fault_without_grad_only_is_found():
    outcome = values(torch.tanh, X, editing(lambda y, x: y if x.requires_grad else y * 1.01))
    assert "seen without grad" in said(outcome)


def test_each_call_of_an_args_function_is_judged():
    outcome = values(
        torch.tanh, lambda n: (noise(3 + n),), editing(lambda y, x: y * (1.01 if len(x) == 5 else 1))
    )
    assert "with the inputs of call 2" in said(outcome)


@pytest.mark.parametrize(
    ("fn", "other"),
    [
        (lambda x: (x / 0.3).floor() + x, lambda x: (x * (1 / 0.3)).floor() + x),
        (lambda x: (x / 0.3 - 7).relu(), lambda x: (x * (1 / 0.3) - 7).relu()),
        (lambda x: (x / 0.3).long(), lambda x: (x * (1 / 0.3)).long()),
    ],
)
def test_a_tie_that_flips_is_rounding(fn, other):
    x = (torch.arange(40).double() * 0.3).float()
    outcome = values(fn, x, running(other))
    assert outcome.status == "pass" and "rounding" in grades(outcome).values(), said(outcome)


WITH_A_BIAS = {
    "linear": F.linear,
    "baddbmm": lambda x, w, b: x @ w if b is None else torch.baddbmm(b, x[None], w[None])[0],
    "convolution": lambda x, w, b: F.conv1d(x[..., None], w[..., None], b)[..., 0],
    "layer_norm": lambda x, w, b: F.layer_norm(x, (24,), w[0], b),
}


@pytest.mark.parametrize("op", WITH_A_BIAS.values(), ids=WITH_A_BIAS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_result_may_be_rounded_before_its_bias_cancels_it(op, dtype):
    def fused(x, w, b):
        return op(x, w, b).relu()

    def split(x, w, b):
        return (op(x, w, None) + b).relu()

    x, w = X[:1].to(dtype), W.to(dtype)
    args = x, w, -op(x, w, None)[0]
    outcome = values(fused, args, running(split))
    assert outcome.status == "pass", said(outcome)
    assert values(fused, args, running(lambda x, w, b: split(x, w, b * 0.8))).status == "fail"


def test_ties_do_not_hide_a_small_fault_or_raise_a_false_one():
    with rngparity.guard(0):
        layers = [(nn.Linear(96, 96), nn.LayerNorm(96), nn.ReLU(), nn.Dropout(0.1)) for _ in range(4)]
    model, x = nn.Sequential(*(each for block in layers for each in block)), noise(128, 96)
    report = rngparity.check(model, x, executors=[honest], properties=["requires_grad", "backward", "values"])
    assert report.ok, report
    assert values(model, x, editing(lambda y, *_: with_gradient_times(y, 1.001))).status == "fail"


@pytest.mark.parametrize("variation", range(1, 12))
def test_varied_inputs_keep_what_may_make_them_valid(variation):
    given = {
        "indices": torch.tensor([4, 0, 2]),
        "labels": torch.tensor([3.0, 1.0, 7.0]),
        "sorted": ramp(20),
        "probabilities": noise(40).sigmoid(),
        "masked": noise(40).masked_fill(ramp(40) > 1, -torch.inf).masked_fill(ramp(40) < 0, 0),
    }
    varied = {name: tensor.clone() for name, tensor in given.items()}
    vary(varied.values(), [], variation)
    assert [name for name in given if torch.equal(varied[name], given[name])] == ["indices", "labels"]
    assert (varied["sorted"].diff() > 0).all()
    assert varied["probabilities"].aminmax() == given["probabilities"].aminmax()
    for special in (0, -torch.inf):
        assert torch.equal(varied["masked"] == special, given["masked"] == special)


def test_inputs_that_a_variation_would_spoil_are_not_varied():
    spread = W.T @ W + torch.eye(24)
    assert values(lambda a: torch.linalg.cholesky(a).tanh(), spread, honest).status == "pass"


def test_a_model_of_integer_inputs_is_judged_by_its_parameters_and_left_as_it_was():
    model, ids = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Tanh()), torch.tensor([[4, 0, 4]])
    before = [parameter.clone() for parameter in model.parameters()]
    assert values(model, ids, honest).status == "pass"
    outcome = values(model, ids, editing(lambda y, _: with_gradient_times(y, 1.01)))
    assert grades(outcome)["gradient of 0.weight"] == "wrong"
    assert all(torch.equal(a, b) and b.grad is None for a, b in zip(before, model.parameters(), strict=True))
