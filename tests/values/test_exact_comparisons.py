"""What needs no tolerance: forms, writes, aliases, missing gradients, NaNs and exceptions."""

import pytest
import torch
from torch import nn
from value_faults import editing, honest, noise, ramp, running, said, values

import rngparity

X = noise(4, 6)


def doubling(x):
    return x.mul_(2) + 1


def scribbling(x):
    y = x.sin()
    x.data[0, 0] = 9
    return y


def overwriting(x):
    y = x.sin()
    if y.requires_grad:
        y.register_hook(lambda grad: (y.data.zero_(), grad)[1])
    return y


@pytest.mark.parametrize(
    ("fn", "other", "words"),
    [
        (torch.sin, lambda x: x.sin().double(), "output 0 is float64, and in eager float32"),
        (torch.sin, lambda x: x.sin()[None], "output 0 has the shape (1, 4, 6), and in eager (4, 6)"),
        (lambda x: (x.sin(), x.cos()), lambda x: (x.sin(),), "output 1 is missing"),
        (lambda x: x.sum().item(), lambda x: x.sum(), "output 0 is float32, and in eager a float"),
        (lambda x: x.argmax(1), lambda x: x.argmin(1), "output 0: 4 of 4 elements differ"),
        (doubling, lambda x: x * 2 + 1, "argument 0 is not written to"),
        (doubling, lambda x: x.mul_(4) / 2 + 1, "argument 0: 24 of 24 elements differ"),
        (torch.sin, scribbling, "argument 0 is written to, and in eager it is not"),
        (torch.sin, overwriting, "output 0 has other values after the backward pass"),
        (lambda x: x[1:], lambda x: x[1:].clone(), "output 0 and argument 0 share memory, in eager only"),
        (torch.clone, lambda x: x, "output 0 and argument 0 share memory, and in eager they do not"),
        (lambda x: (x.sin(), x.sin()), lambda x: (x.sin(),) * 2, "output 0 and output 1 share memory"),
        (torch.sin, lambda x: x.sin().detach(), "gradient of argument 0 is None"),
        (torch.sin, lambda x: x.sin().detach() + x * 0, "gradient of argument 0 is zero"),
        (torch.log, lambda x: x.log().nan_to_num(), "NaNs or infinities are not where eager has them"),
        (lambda x: x / 0, lambda x: x / -0.0, "NaNs or infinities are not where eager has them"),
        (lambda x: x.detach() * 2, lambda x: x * 2, "gradient of argument 0"),
    ],
)
def test_a_difference_is_named(fn, other, words):
    outcome = values(fn, X, running(other))
    assert outcome.status == "fail" and words in said(outcome), said(outcome)


@pytest.mark.parametrize(
    ("fn", "other"),
    [
        (torch.log, lambda x: x.log2() * 0.6931471805599453),
        (doubling, lambda x: x.add_(x.clone()) + 1),
        (overwriting, lambda x: overwriting(x * 1)),
        (lambda x: x.sin().chunk(2, 1), lambda x: [part.sin() for part in x.chunk(2, 1)]),
        (lambda x: x.sin() + x.sign(), lambda x: x.sin() + x.sign().detach()),
        (lambda x: (x.sin(), "text", 3, None), lambda x: (x.sin(), "text", 3, None)),
        (lambda x: x[:0].sin(), lambda x: x[:0].cos()),
        (lambda x: (x.half() * 6e4 * 4 / 1e4).detach(), lambda x: (x.half().float() * 24).half().detach()),
    ],
    ids=[
        "nan",
        "write",
        "write in backward",
        "one buffer",
        "no gradient",
        "not tensors",
        "empty",
        "overflow avoided",
    ],
)
def test_what_is_no_difference_passes(fn, other):
    outcome = values(fn, X, running(other))
    assert outcome.status == "pass", said(outcome)


def test_buffers_and_parameters_are_watched():
    norm = nn.BatchNorm1d(6)

    def forgetful(x):
        return nn.functional.batch_norm(x, None, None, norm.weight, norm.bias, training=True)

    def decaying(y, _):
        norm.weight.data.mul_(0.9)
        return y

    assert "running_mean is not written to" in said(values(norm, X, running(forgetful)))
    assert "weight is written to" in said(values(norm, X, editing(decaying)))
    assert norm.weight.eq(1).all() and not norm.running_mean.any()


def test_an_exception_that_is_swallowed_is_a_finding():
    swallowing = running(lambda p: torch.bernoulli(p.clamp(0, 1)))
    report = rngparity.check(torch.bernoulli, ramp(8), executors=[swallowing])
    assert [finding.property for finding in report.findings] == ["values"]
    assert "eager raises RuntimeError" in report.findings[0].message
    assert report.status(swallowing, "replay") == "skipped"


def test_an_exception_on_a_later_call_only_is_looked_for_there():
    def args(call):
        return (torch.full((4,), 0.6 * call),)

    outcome = values(torch.bernoulli, args, running(lambda p: torch.bernoulli(p.clamp(0, 1))))
    assert "seen with the inputs of call 2" in said(outcome)


def validating(x):
    if (x < 0).any():
        raise ValueError("x must not be negative")
    return x


@pytest.mark.parametrize(
    ("fn", "words"), [(torch.bernoulli, "RuntimeError"), (validating, "must not be negative")]
)
def test_bad_data_that_all_refuse_is_never_a_pass(fn, words):
    report = rngparity.check(fn, ramp(8), executors=[honest, "eager"])
    assert not report.ok and not report.findings
    assert report.status(honest, "values") == "inconclusive" and words in str(report)


@pytest.mark.parametrize("fn", [lambda: None, lambda x: x @ x, lambda x: 1 / 0, lambda x: x.no_such_method()])
def test_misuse_is_an_error(fn):
    with pytest.raises(rngparity.ProgramError, match="fails in eager PyTorch"):
        rngparity.check(fn, X, executors=[honest])


def test_without_values_any_failure_in_eager_is_an_error():
    with pytest.raises(rngparity.ProgramError, match="fails in eager PyTorch"):
        rngparity.check(torch.bernoulli, ramp(8), executors=[honest], properties=["replay"])
