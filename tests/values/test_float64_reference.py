"""The twins hold what the program would give if all of it were float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from value_faults import honest, noise, said, values

from rngparity.compare.float64 import Float64

X, W = noise(6, 8), noise(8, 8, seed=1)


def twin(fn, *args, decides=True):
    mode = Float64(decides=decides)
    with mode.running():
        result = fn(*(arg.clone() for arg in args))
    assert mode.failure is None
    return mode.wide(result)


def through_views(x, w):
    y = x.exp()
    y.t()[1:3].mul_(w[1:3, :6] / 3)
    y.view(-1)[::5].add_(0.1)
    return y.unsqueeze_(0).expand(2, -1, -1).sum(0)


def into_out(x, w):
    return torch.mm(x, w, out=torch.empty(0, dtype=x.dtype)) / 7


def running_statistics(x, w):
    mean, variance = x.new_zeros(8), x.new_ones(8)
    F.batch_norm(x / 3, mean, variance, training=True)
    return mean + variance


def complex_numbers(x, w):
    return torch.view_as_real(torch.fft.rfft(x / 3).conj() * (1 + 2j))


def recurrent(x, w):
    weights = [w.repeat(4, 1) / 3] * 2
    state = (x.new_zeros(1, 1, 8),) * 2
    return torch.lstm(x[:, None], state, weights, False, 1, 0.0, False, False, False)[0]


@pytest.mark.parametrize(
    "fn",
    [
        through_views,
        into_out,
        running_statistics,
        complex_numbers,
        recurrent,
        lambda x, w: x / (x / 3).sum().item(),
        lambda x, w: F.scaled_dot_product_attention(*[(x @ w)[None, None]] * 3),
        lambda x, w: torch._foreach_mul([x, w], 0.1)[0],
    ],
)
def test_it_equals_the_program_in_float64(fn):
    torch.testing.assert_close(twin(fn, X, W), fn(X.double(), W.double()), rtol=1e-12, atol=1e-13)


def under_autocast(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ w).softmax(-1)


@pytest.mark.parametrize(
    "fn",
    [
        under_autocast,
        lambda x, w: (x.half().float() @ w.bfloat16().to(torch.float32)).softmax(-1),
        lambda x, w: (x @ w).softmax(-1, dtype=torch.float16),
    ],
)
def test_casts_are_seen_through(fn):
    torch.testing.assert_close(twin(fn, X, W), (X.double() @ W.double()).softmax(-1), rtol=1e-12, atol=0)


def test_tensors_made_inside_are_wide_too():
    assert torch.equal(
        twin(lambda: torch.arange(9) / 7 + torch.full((), 0.1)), torch.arange(9.0).double() / 7 + 0.1
    )


def test_the_program_still_sees_its_own_dtype():
    assert twin(lambda x: x * 0 + torch.finfo(x.dtype).eps, X)[0, 0] == 2.0**-23


def test_close_calls_are_its_own_unless_it_must_follow_eager():
    def is_above(x):
        return x + 1e-9 > x

    assert twin(is_above, torch.ones(3)).all()
    assert not twin(is_above, torch.ones(3), decides=False).any()


def test_a_shape_that_depends_on_a_close_call_still_has_a_reference():
    outcome = values(lambda x: x[x + 1e-9 <= x].tanh(), torch.full((4,), 1.1), honest)
    assert outcome.status == "pass", said(outcome)


def test_what_numpy_writes_is_not_overlooked():
    def fn(x):
        y = x / 3
        y.numpy()[0] = 5
        return y * 2

    assert twin(fn, X)[0, 0] == 10


def test_eagers_error_is_of_the_size_of_its_rounding_whatever_it_draws():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.RReLU(), nn.AlphaDropout(0.2), nn.Tanh())
    for dtype in (torch.float32, torch.bfloat16):
        outcome = values(model.to(dtype), X.to(dtype), honest)
        errors = [row.eager_error / row.size / torch.finfo(dtype).eps for row in outcome.accuracies]
        assert outcome.status == "pass" and len(errors) == 4, said(outcome)
        assert all(0.05 < error < 5 for error in errors), errors


@torch.library.custom_op("values_tests::single_only", mutates_args=())
def single_only(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.float32:
        raise RuntimeError("float32 only")
    return x.sin()


@torch.library.custom_op("values_tests::casts_inside", mutates_args=())
def casts_inside(x: torch.Tensor) -> torch.Tensor:
    return x.float().sin()


@pytest.mark.parametrize(
    ("op", "why"), [(single_only, "float32 only"), (casts_inside, "gives torch.float32")]
)
def test_without_a_reference_it_is_inconclusive_and_says_why(op, why):
    outcome = values(lambda x: op(x.detach()), X, honest)
    assert outcome.status == "inconclusive"
    assert "no float64 reference can be built: values_tests." in said(outcome) and why in said(outcome)
