"""Every draw is seen and named."""

import inspect
import random

import numpy as np
import pytest
import real_models
import torch
import torch.nn.functional as F
from torch import nn

import rngparity

X = torch.linspace(0.1, 0.9, 24).reshape(2, 3, 4)
SHAPE = (2, 3, 4)

ONE_DRAW = [
    ("rand", lambda x: torch.rand(5), (5,)),
    ("randn", lambda x: torch.randn(5, 2), (5, 2)),
    ("randint", lambda x: torch.randint(3, (5,)), (5,)),
    ("randperm", lambda x: torch.randperm(6), (6,)),
    ("rand_like", lambda x: torch.rand_like(x), SHAPE),
    ("randn_like", lambda x: torch.randn_like(x), SHAPE),
    ("randint_like", lambda x: torch.randint_like(x, 9), SHAPE),
    ("uniform_like", lambda x: rngparity.uniform_like(x, 1, 2), SHAPE),
    ("uniform_", lambda x: x.uniform_(), SHAPE),
    ("normal_", lambda x: x.normal_(), SHAPE),
    ("random_", lambda x: x.random_(5), SHAPE),
    ("bernoulli_", lambda x: x.bernoulli_(0.2), SHAPE),
    ("exponential_", lambda x: x.exponential_(), SHAPE),
    ("geometric_", lambda x: x.geometric_(0.2), SHAPE),
    ("cauchy_", lambda x: x.cauchy_(), SHAPE),
    ("log_normal_", lambda x: x.log_normal_(), SHAPE),
    ("bernoulli", lambda x: torch.bernoulli(x), SHAPE),
    ("multinomial", lambda x: torch.multinomial(x[0], 2), (3, 2)),
    ("normal", lambda x: torch.normal(x, 2.0), SHAPE),
    ("poisson", lambda x: torch.poisson(x), SHAPE),
    ("binomial", lambda x: torch.binomial(x + 9, x), SHAPE),
    ("dropout", lambda x: F.dropout(x), SHAPE),
    ("dropout1d", lambda x: F.dropout1d(x), (2, 3, 1)),
    ("dropout2d", lambda x: F.dropout2d(x[None]), (1, 2, 1, 1)),
    ("dropout3d", lambda x: F.dropout3d(x[None, None]), (1, 1, 1, 1, 1)),
    ("alpha_dropout", lambda x: F.alpha_dropout(x, training=True), SHAPE),
    ("feature_alpha_dropout", lambda x: F.feature_alpha_dropout(x, training=True), (2, 3, 1)),
    ("native_dropout", lambda x: torch.native_dropout(x, 0.5, True), SHAPE),
    ("rrelu", lambda x: F.rrelu(-x, training=True), SHAPE),
    ("gumbel_softmax", lambda x: F.gumbel_softmax(x), SHAPE),
    ("fractional_max_pool2d", lambda x: F.fractional_max_pool2d(x, 2, (1, 2)), (1, 2, 2)),
    (
        "scaled_dot_product_attention",
        lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, None, 0.5),
        (1, 2, 3, 3),
    ),
    ("_standard_gamma", lambda x: torch.distributions.Gamma(x, 1.0).rsample(), SHAPE),
    ("_sample_dirichlet", lambda x: torch.distributions.Dirichlet(x).sample(), SHAPE),
    ("random.gauss", lambda x: x + random.gauss(0, 1), ()),
    ("random.shuffle", lambda x: random.shuffle(list(range(9))), ()),
    ("numpy.random.normal", lambda x: np.random.normal(size=(2, 2)), (2, 2)),
]


@pytest.mark.parametrize(("op", "fn", "shape"), ONE_DRAW, ids=[op for op, *_ in ONE_DRAW])
def test_each_op_is_one_draw_on_its_line(op, fn, shape):
    (draw,) = rngparity.draws(fn, X)
    assert (draw.index, draw.op, draw.shape) == (0, op, shape)
    assert (draw.file, draw.line) == (__file__, fn.__code__.co_firstlineno)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.dropout(x, training=False),
        lambda x: F.dropout(x, 0.0),
        lambda x: F.rrelu(x),
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None]),
    ],
)
def test_inactive_ops_are_no_draws(fn):
    assert rngparity.draws(fn, X) == []


def test_draws_are_in_program_order_with_dtype_and_module():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Identity(), nn.Dropout())

        def forward(self, x):
            torch.randint(2, (1,))
            return self.layers(x.double())

    first = inspect.getsourcelines(Block.forward)[1] + 1
    found = [(d.index, d.op, d.dtype, d.line, d.module) for d in rngparity.draws(nn.Sequential(Block()), X)]
    assert found == [
        (0, "randint", torch.int64, first, "0"),
        (1, "dropout", torch.float64, first + 1, "0.layers.1"),
    ]


def test_inference_mode_hides_no_draw():
    assert [draw.op for draw in rngparity.draws(torch.inference_mode()(lambda x: F.dropout(x)), X)] == [
        "dropout"
    ]


def test_a_draw_inside_a_custom_op_is_seen():
    @torch.library.custom_op("rngparity_test::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    assert [(draw.op, draw.shape) for draw in rngparity.draws(lambda x: noise(x), X)] == [("noise", SHAPE)]


def test_a_generator_that_moves_with_no_draw_is_reported():
    def as_an_extension_would(x):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            torch.rand(3)
        return F.dropout(x)

    assert [draw.op for draw in rngparity.draws(as_an_extension_would, X)] == ["unknown", "dropout"]
    report = rngparity.check(as_an_extension_would, X, executors=["eager"], properties=["replay"])
    assert "torch generator moved with no draw to account for it" in str(report)


@pytest.mark.parametrize(("name", "count"), real_models.DRAWS.items())
def test_real_models(name, count):
    assert len(rngparity.draws(*real_models.build(name))) == count
