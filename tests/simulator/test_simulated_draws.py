"""Eager dropout, coins, integers and exponentials on the simulated device, against ATen's rules."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from rngparity import simulator
from rngparity.simulator import philox

pytestmark = pytest.mark.usefixtures("on_simulated_device")


def offset():
    return torch.cuda.default_generators[0].get_offset()


def units(words):
    return words.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)


def first_blocks(threads):
    """The first block of each thread, with seed 0."""
    return philox.block(0, 0, np.arange(threads))


def test_aligned_dropout_gives_a_thread_four_neighbours():
    kept = F.dropout(torch.ones(1000, device="cuda"), 0.25) != 0
    assert kept.tolist() == (units(first_blocks(250)).ravel() < 0.75).tolist()
    assert (offset(), simulator.take_unmodelled_draws()) == (4, [])


@pytest.mark.parametrize(
    "make", [lambda x: x[1:101], lambda x: x[:99], lambda x: x[::2]], ids=["misaligned", "odd", "strided"]
)
def test_other_dropout_gives_a_thread_one_element(make):
    x = make(torch.ones(200, device="cuda"))
    assert (F.dropout(x, 0.5) != 0).tolist() == (units(first_blocks(len(x)))[:, 0] < 0.5).tolist()


def test_dropout_aligned_to_eight_bytes_gives_a_thread_a_pair():
    kept = F.dropout(torch.ones(102, device="cuda")[2:], 0.5) != 0
    assert kept.tolist() == (units(first_blocks(50))[:, :2].ravel() < 0.5).tolist()


def test_sixteen_bit_dropout_gives_a_thread_eight_from_two_blocks():
    kept = F.dropout(torch.ones(80, device="cuda", dtype=torch.bfloat16), 0.5) != 0
    words = philox.block(0, np.arange(2), np.arange(10)[:, None])
    assert kept.tolist() == (units(words).ravel() < 0.5).tolist()


def test_dropout_follows_memory_order():
    flat = F.dropout(torch.ones(48, device="cuda"))
    torch.manual_seed(0)
    assert F.dropout(torch.ones(6, 8, device="cuda").T).T.flatten().equal(flat)


@pytest.mark.skipif(not hasattr(torch._inductor.config, "align_random_eager"), reason="torch is too old")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [5120, 1_200_000])
def test_dropout_agrees_with_inductors_kernel_that_was_checked_on_an_h100(dtype, size):
    x = torch.ones(size, device="cuda", dtype=dtype)
    expected, end = F.dropout(x, 0.5), offset()
    torch._dynamo.reset()
    torch.manual_seed(0)
    got = torch.compile(lambda x: F.dropout(x, 0.5), options={"align_random_eager": True})(x)
    assert (int((got != expected).sum()), offset()) == (0, end)


def test_coins_with_one_probability_and_with_one_each():
    words = units(first_blocks(100))
    assert (
        torch.empty(100, device="cuda").bernoulli_(0.3).tolist() == (words[:, 0] < np.float32(0.3)).tolist()
    )
    assert offset() == 4
    torch.manual_seed(0)
    chances = torch.linspace(0, 1, 100)
    assert chances.cuda().bernoulli().tolist() == (words.ravel()[:100] <= chances.numpy()).tolist()
    assert (offset(), simulator.take_unmodelled_draws()) == (12, [])


@pytest.mark.parametrize(("low", "high"), [(-5, 100), (0, 2**28 - 1), (0, 2**28), (-(2**62), 2**62 + 1)])
def test_integers_take_one_word_or_two(low, high):
    words = first_blocks(20).tolist()
    bits = [a if high - low < 2**28 else a << 32 | b for a, b, *_ in words]
    assert torch.randint(low, high, (20,), device="cuda").tolist() == [low + x % (high - low) for x in bits]
    assert (offset(), simulator.take_unmodelled_draws()) == (4, [])


@pytest.mark.parametrize(
    ("dtype", "count"), [(torch.uint8, 256), (torch.bool, 2), (torch.float32, 2**24 + 1)]
)
def test_random_without_bounds_fills_the_dtype(dtype, count):
    assert torch.empty(20, dtype=dtype, device="cuda").random_().tolist() == list(
        first_blocks(20)[:, 0] % count
    )


def test_exponentials_are_logarithms_of_the_uniforms():
    got = torch.empty(50, dtype=torch.float64, device="cuda").exponential_(2).cpu()
    np.testing.assert_allclose(got, -np.log(philox.eager_unit(0, 0, 50, np.float64)) / 2, rtol=1e-15)
    assert (offset(), simulator.take_unmodelled_draws()) == (4, [])
