"""Gamma, Beta and Dirichlet draws of the Philox stream."""

import itertools
import math

import pytest
import torch
from pinning_tools import assert_alike, first_key, needing, outcome, seeded
from scipy import stats
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.distributions import Beta, Dirichlet, Gamma

from rngparity import pin
from rngparity.simulator import philox

pytestmark = pytest.mark.sampled

SIZE = 20_000


def drawn(distribution):
    return seeded(pin(lambda: distribution.sample([SIZE]), "eager", "philox"))


@pytest.mark.parametrize("shape", [0.02, 0.2, 0.999, 1.0, 2.5, 300.0])
def test_gamma_has_scipys_distribution(shape):
    values = drawn(Gamma(torch.tensor(shape, dtype=torch.float64), 2.0))
    assert stats.kstest(values, stats.gamma(shape, scale=0.5).cdf).pvalue > 1e-3
    assert stats.kstest(values, stats.gamma(shape * 1.1, scale=0.5).cdf).pvalue < 1e-3


@pytest.mark.parametrize("shapes", [(0.2, 0.2), (1.0, 1.0), (0.5, 4.0)])
def test_beta_has_scipys_distribution(shapes):
    values = drawn(Beta(*torch.tensor(shapes, dtype=torch.float64)))
    assert stats.kstest(values, stats.beta(*shapes).cdf).pvalue > 1e-3


def test_dirichlet_has_scipys_marginals_and_survives_tiny_shapes():
    shapes = [0.3, 1.0, 5.0]
    for shape, values in zip(shapes, drawn(Dirichlet(torch.tensor(shapes))).T, strict=True):
        assert stats.kstest(values, stats.beta(shape, sum(shapes) - shape).cdf).pvalue > 1e-3
    corners = drawn(Dirichlet(torch.full((2,), 1e-4)))
    assert 0 < corners.min() < corners.max() < 1
    assert 0.48 < (corners[:, 0] > 0.99).float().mean() < 0.52


def published(index, shape):
    """The manual's definition, one element at a time."""
    v = philox.nvfuser_uniform(first_key(), 0, 32 * (index + 1), "float64")[-32:]
    d = shape + (shape < 1) - 1 / 3
    for r in itertools.count(0, 3):
        z = math.sqrt(-2 * math.log(v[r])) * math.cos(2 * math.pi * v[r + 1])
        cube = (1 + z / math.sqrt(9 * d)) ** 3
        if cube > 0 and math.log(v[r + 2]) < z * z / 2 + d * (1 - cube + math.log(cube)):
            return d * cube * (v[30] ** (1 / shape) if shape < 1 else 1)


def test_an_element_depends_on_its_index_and_shape_alone():
    shapes = torch.linspace(0.1, 1.5, 200, dtype=torch.float64)
    values = seeded(pin(torch._standard_gamma, "eager", "philox"), shapes)
    assert values.tolist() == pytest.approx(
        [published(*each) for each in enumerate(shapes.tolist())], rel=1e-11
    )


@pytest.mark.parametrize("executor", needing("aot_eager", "inductor", "thunderfx"))
def test_mixup_and_its_gradients_are_the_same_under_every_executor(executor):
    def mixup(x):
        share = Beta(x[:, :1], 0.4, validate_args=False).sample()
        # thunderfx cannot differentiate a gamma, pinned or not: the next test shows it.
        shape = x.detach() if executor == "thunderfx" else x
        return share * x + (1 - share) * Gamma(shape, 1.0, validate_args=False).rsample()

    actual, expected = (
        outcome(pin(mixup, name, "philox"), (torch.linspace(0.3, 3, 12).view(4, 3),), grad=True)
        for name in (executor, "eager")
    )
    assert_alike(actual, expected)
    assert expected.gradients[0].all()


@pytest.mark.parametrize("executor", needing("thunderfx"))
def test_a_gammas_gradient_under_thunderfx_is_an_error_as_it_is_unpinned(executor):
    from thunder.dynamo import thunderfx

    def gamma(x):
        return Gamma(x, 1.0, validate_args=False).rsample() * x

    for compiled in thunderfx(gamma), pin(gamma, executor, "philox"):
        with pytest.raises(UnsupportedOperatorException, match="_standard_gamma"):
            compiled(torch.ones(4, 3, requires_grad=True))
