"""Keys that the user chooses. The golden keys are published: mend the code, never a value."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from pinning_tools import first_key, needing, uniforms
from recomputers import non_reentrant, reentrant, restoring, unpacking

import rngparity
from rngparity import PinError, UsageError, keyed, pin
from rngparity.generators import fingerprints

GOLDEN_KEYS = {
    (): 1449310910991872227,
    (0,): 4182579211551135151,
    (0, 0): 1557526356089653047,
    (0, 1): 4028223290984379549,
    (1, 0): 1276793939694238540,
    (-1,): 2147761095449682706,
    (1234, 7, 100000): 3884696356480609279,
}
X = torch.ones(3, 5)
executors = pytest.mark.parametrize("executor", needing("eager", "aot_eager", "thunder", slow=("inductor",)))


def noise(x):
    return x * torch.rand_like(x)


def assert_draws(results, *places):
    expected = [uniforms(draw, *X.shape, key=keyed(*integers).key) for *integers, draw in places]
    torch.testing.assert_close(list(results), expected, rtol=0, atol=0)


def test_golden_keys():
    assert {integers: keyed(*integers).key for integers in GOLDEN_KEYS} == GOLDEN_KEYS
    assert keyed(np.int32(0), torch.tensor(1)).key == GOLDEN_KEYS[0, 1]
    assert keyed(2**64 - 1).key == GOLDEN_KEYS[-1,]
    manual = (Path(__file__).parents[2] / "docs/reference/philox.md").read_text()
    rows = re.findall(r"^\| `keyed\((.*)\)` \| (\d+) \|$", manual, re.MULTILINE)
    assert {tuple(map(int, filter(None, call.split(",")))): int(key) for call, key in rows} == GOLDEN_KEYS


@pytest.mark.parametrize("bad", [1.0, True, "1", None, (1, 2), 2**64])
def test_what_is_no_seed_is_refused(bad):
    with pytest.raises(UsageError, match="argument 1 of keyed"):
        keyed(0, bad)


@executors
def test_draws_are_counted_across_calls_and_no_generator_is_touched(executor):
    fast, before = pin(noise, executor, "philox"), fingerprints()
    with keyed(3, 4):
        first = fast(X)
        assert fingerprints() == before
        torch.rand(2)  # this one is not pinned
        with keyed(5):
            inner = fast(X), fast(X)
        assert_draws([first, *inner, fast(X)], (3, 4, 0), (5, 0), (5, 1), (3, 4, 1))
    with rngparity.guard(9):
        assert fast(X).equal(uniforms(0, *X.shape, key=first_key(9)))


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_a_block_inside_a_pinned_function(executor):
    def fn(x, step):
        first = noise(x)
        with keyed(8, step):
            inner = noise(x), noise(x)
        return first, *inner, noise(x)

    fast = pin(fn, executor, "philox")
    for step in range(3):
        with keyed(1):
            assert_draws(fast(X, step), (1, 0), (8, step, 0), (8, step, 1), (1, 1))


@pytest.mark.needs("thunder")
def test_thunder_cannot_trace_a_block():
    def fn(x):
        with keyed(8):
            return noise(x)

    with pytest.raises(PinError, match="put it around the call"):
        pin(fn, "thunder", "philox")(X)


def test_the_backend_and_a_block_that_is_entered_again():
    fast = torch.compile(noise, backend=rngparity.pin_backend("aot_eager", "philox"), fullgraph=True)
    block = keyed(2)
    for _ in range(2):
        with block:
            assert_draws([fast(X), fast(X)], (2, 0), (2, 1))


def test_each_thread_has_its_own_block():
    def work(step):
        with keyed(step // 4):
            return *fast(X), *fast(X)

    def two(x):
        return noise(x), time.sleep(0.001) or noise(x)

    fast, before = pin(two, "eager", "philox"), fingerprints()
    with ThreadPoolExecutor(4) as pool:
        for step, results in enumerate(pool.map(work, range(100))):
            assert_draws(results, *((step // 4, draw) for draw in range(4)))
    assert fingerprints() == before


@executors
def test_eagers_streams_are_refused(executor):
    with keyed(0), pytest.raises(PinError, match="no key to choose"):
        pin(noise, executor, "eager")(X)


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_a_block_inside_a_pin_with_eagers_streams_is_refused(executor):
    def fn(x):
        with keyed(0):
            return noise(x)

    with pytest.raises(PinError, match="no key to choose"):
        pin(fn, executor, "eager")(X)


def test_one_call_may_restore_what_another_saved():
    def replay(state):
        with torch.random.fork_rng():
            torch.set_rng_state(state)
            return noise(X)

    save, before = pin(lambda: (torch.get_rng_state(), noise(X)), "eager", "philox"), fingerprints()
    with keyed(1):
        state, first = save()
        assert pin(replay, "eager", "philox")(state).equal(first)
    assert fingerprints() == before


def test_a_hook_that_repeats_a_call_without_grad():
    """As GradCache does."""
    fast, x = pin(noise, "eager", "philox"), X.clone().requires_grad_()
    with keyed(1):
        with torch.no_grad():
            y = fast(x)
        y.requires_grad_().register_hook(torch.enable_grad()(lambda grad: fast(x).backward(grad)))
    y.sum().backward()
    assert x.grad.equal(y)


def test_a_call_that_rewinds_or_reseeds_is_followed():
    def forked(x):
        with torch.random.fork_rng():
            return noise(x)

    forked, fast, seed = (pin(f, "eager", "philox") for f in (forked, noise, lambda: torch.manual_seed(77)))
    with rngparity.guard(), keyed(1):
        assert_draws([fast(X), forked(X), fast(X)], (1, 0), (1, 1), (1, 1))
        seed()
        assert fast(X).equal(uniforms(0, *X.shape, key=first_key(77)))


def layer(x):
    return noise(noise(x).sin())


def gradient(way, layers, *, backward_inside):
    x = y = X.clone().requires_grad_()
    with keyed(6):
        for each in layers:
            y = way(each, y)
        if backward_inside:
            y.sum().backward()
        later = layers[0](X)
    if not backward_inside:
        with keyed(7):
            y.sum().backward()
    return y, x.grad, later


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize(
    ("way", "is_shared"), [(reentrant, True), (non_reentrant, True), (restoring, True), (unpacking, False)]
)
def test_a_recomputation_has_forwards_place(way, is_shared, backward_inside, executor):
    layers = [pin(layer, executor, "philox") for _ in range(3)]
    layers = layers[:1] * 3 if is_shared else layers
    expected, before = gradient(lambda fn, x: fn(x), layers, backward_inside=True), fingerprints()
    torch.testing.assert_close(gradient(way, layers, backward_inside=backward_inside), expected)
    whole = [pin(lambda x: way(layer, x), "eager", "philox")] * 3
    torch.testing.assert_close(
        gradient(lambda fn, x: fn(x), whole, backward_inside=backward_inside), expected
    )
    assert fingerprints() == before


def test_a_recomputation_that_cannot_be_placed_is_refused():
    fast = pin(layer, "eager", "philox")
    with pytest.raises(PinError, match="which call this is"):
        gradient(restoring, [lambda x: fast(fast(x))], backward_inside=False)


def test_a_check_inside_a_block_is_not_keyed():
    with keyed(0):
        assert rngparity.check(
            noise, X, executors=["aot_eager+pin_philox"], properties=["replay", "eager"]
        ).ok
        assert_draws([pin(noise, "eager", "philox")(X)], (0, 0))
