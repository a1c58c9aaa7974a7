"""The NumPy models, against published answers and values that people printed on real GPUs."""

import numpy as np
import pytest

from rngparity.simulator import philox


# From Random123's tests/kat_vectors.
@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_known_answers(counter, key, expected):
    c, k, words = ([int(word, 16) for word in text.split()] for text in (counter, key, expected))
    assert philox.block(k[0] | k[1] << 32, c[0] | c[1] << 32, c[2] | c[3] << 32).tolist() == words


# From pytorch#143086: the same call on two cards.
@pytest.mark.parametrize(
    ("max_grid", "posted"),
    [(philox.H100_MAX_GRID, [-0.6970, -0.7780, 0.3267]), (philox.A100_MAX_GRID, [0.1549, -0.6797, -0.1656])],
)
def test_a_large_eager_draw_depends_on_the_card(max_grid, posted):
    np.testing.assert_allclose(philox.eager_randn(1, 0, 9_483_264, max_grid=max_grid)[-3:], posted, atol=1e-4)


# From pytorch#25690: the sum of dropout(torch.ones(10**6), 0.5) with seed 0, before dropout had vectors.
@pytest.mark.parametrize(("max_grid", "posted"), [(56 * 8, 999_826), (13 * 8, 999_100)], ids=["P100", "K80"])
def test_dropout_of_single_elements(max_grid, posted):
    assert 2 * (philox.eager_dropout_unit(0, 0, 10**6, 1, max_grid) < 0.5).sum() == posted


def test_dropout_of_vectors():
    """From intel/torch-xpu-ops#2926: an RTX 4080 Super's zeros, with seed 1 and a rate of 0.1."""
    (zeros,) = (philox.eager_dropout_unit(1, 0, 2**21, 4, 80 * 6) >= np.float32(0.9)).nonzero()
    assert [*zeros[:3], *zeros[-3:]] == [8, 14, 20, 2097121, 2097140, 2097151]


def test_nvfuser_takes_a_block_for_four_neighbours_and_eager_one_for_each_element():
    words = philox.block(7, 3, np.arange(8))
    np.testing.assert_allclose(philox.nvfuser_uniform(7, 3, 8), words[:2].ravel() / 2**32, atol=1e-7)
    np.testing.assert_allclose(philox.eager_rand(7, 3, 8), words[:, 0] / 2**32, atol=1e-7)


def test_a_negative_seed_is_its_twos_complement():
    assert philox.block(-5, 0, 0).tolist() == philox.block(2**64 - 5, 0, 0).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [0, 1, 5, 257])
@pytest.mark.parametrize(
    "model", [philox.nvfuser_uniform, philox.nvfuser_normal, philox.eager_rand, philox.eager_randn]
)
def test_size_and_dtype(model, n, dtype):
    values = model(1, 0, n, dtype)
    assert (values.shape, values.dtype) == ((n,), dtype)


def test_other_dtypes_are_refused():
    with pytest.raises(ValueError, match="not float16"):
        philox.nvfuser_uniform(0, 0, 4, np.float16)
