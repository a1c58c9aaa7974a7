"""One key for each outermost call, and offset k for draw k."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo.testing
from awkward_programs import block
from known_cases import forked_draw, grid, private_generator, seed_inside
from pinning_tools import SEED, assert_alike, first_key, needing, outcome, seeded, standard, uniforms
from torch.utils.checkpoint import checkpoint

import rngparity
from rngparity import pin

X = torch.ones(3, 5)


def noise(x):
    return x * torch.rand_like(x)


def assert_draws(results, numbers):
    torch.testing.assert_close(list(results), [uniforms(k, *X.shape) for k in numbers], rtol=0, atol=0)


@pytest.mark.parametrize("executor", needing("eager", "aot_eager", "thunder"))
@pytest.mark.parametrize("fn", [noise, torch.neg, lambda x: noise(noise(x))])
def test_a_call_takes_one_key_whatever_it_draws(executor, fn):
    after_one_key = seeded(lambda: (torch.randint(2**62, ()), torch.get_rng_state())[1])
    assert torch.equal(outcome(pin(fn, executor, "philox"), (X,)).states[0], after_one_key)


@pytest.mark.parametrize("executor", needing("eager", "aot_eager", "thunder", slow=("inductor",)))
def test_every_set_of_outputs_in_both_grad_modes(executor):
    b, c, d = (uniforms(k, *X.shape) for k in range(3))
    expected = {"b": b, "d": d, "result": d * (X * b + c)}
    for size, grad in itertools.product((1, 2, 3), (False, True)):
        for names in itertools.combinations(expected, size):

            def fn(a, names=names):
                b, c, d = (rngparity.uniform_like(a) for _ in range(3))
                values = {"b": b, "d": d, "result": d * (a * b + c)}
                return [values[name] for name in names]

            outputs = outcome(pin(fn, executor, "philox"), (X.clone(),), grad).outputs
            torch.testing.assert_close(outputs, [expected[name] for name in names])


@pytest.mark.needs("inductor")
@pytest.mark.parametrize("streams", ["eager", "philox"])
def test_an_added_output_is_not_overwritten_by_a_cached_backward(streams):
    def program(x, returns_noise):
        noise = torch.rand_like(x).exp()
        return (x * noise, noise)[: 1 + returns_noise]

    pinned = pin(program, "inductor", streams)
    for returns_noise in False, True:
        expected = outcome(standard(program, streams), (X.clone(), returns_noise), grad=True)
        assert_alike(outcome(pinned, (X.clone(), returns_noise), grad=True), expected)


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_the_count_goes_on_across_graph_breaks_and_uncompiled_code(executor):
    loose = torch.compiler.disable(noise)

    def fn(x):
        first = noise(x)
        torch._dynamo.graph_break()
        noise(x)
        return first, loose(x), noise(x)

    assert_draws(seeded(pin(fn, executor, "philox"), X), [0, 2, 3])


@pytest.mark.parametrize("outer", needing("eager", "aot_eager", "thunder"))
@pytest.mark.parametrize("inner", needing("eager", "aot_eager", "thunder"))
def test_nested_pins_share_one_count(outer, inner):
    nested = pin(noise, inner, "philox")
    fn = pin(lambda x: (noise(x), nested(x), nested(x), noise(x)), outer, "philox")
    assert_draws(seeded(fn, X), range(4))
    assert_draws([seeded(nested, X)], [0])


def test_a_nested_pin_needs_no_graph_break():
    nested = pin(torch.nn.Dropout(0.5), "eager", "philox")
    whole = rngparity.executor("aot_eager", fullgraph=True)
    _, kept = seeded(pin(lambda x: (noise(x), nested(x)), whole, "philox"), X)
    assert torch.equal(kept != 0, uniforms(1, *X.shape) < 0.5)


def test_a_plain_compile_around_a_pin_leaves_it_pinned():
    pinned = pin(noise, "aot_eager", "philox")
    assert_draws([seeded(torch.compile(lambda x: pinned(x + 0) + 0, backend="aot_eager"), X)], [0])


@pytest.mark.needs("inductor")
def test_a_plain_compile_inside_a_pin_is_pinned_too():
    compiled = torch.compile(noise)
    for executor in "eager", "aot_eager":
        assert_draws(seeded(pin(lambda x: (noise(x), compiled(x)), executor, "philox"), X), [0, 1])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("executor", needing("eager", "aot_eager", "thunder"))
@pytest.mark.parametrize("streams", ["eager", "philox"])
def test_a_checkpoint_around_a_pin(streams, executor, reentrant):
    pinned = pin(block, executor, streams)
    checkpointed = outcome(lambda x: checkpoint(pinned, x, use_reentrant=reentrant), grid(), grad=True)
    assert_alike(checkpointed, outcome(pinned, grid(), grad=True))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inner", [block, pin(block, "aot_eager", "philox")])
def test_a_checkpoint_inside_a_pin_changes_nothing(inner, reentrant):
    def fn(x):
        return noise(checkpoint(inner, noise(x), use_reentrant=reentrant))

    expected = outcome(pin(lambda x: noise(block(noise(x))), "eager", "philox"), grid(), grad=True)
    assert_alike(outcome(pin(fn, "eager", "philox"), grid(), grad=True), expected)


def test_a_whole_training_step_may_be_pinned():
    def step(x, checkpointed):
        y = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
        return torch.autograd.grad(y.sum(), x)[0], torch.rand(3)

    results = [
        seeded(pin(step, "eager", "philox"), X.clone().requires_grad_(), flag) for flag in (False, True)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_the_program_may_seed_and_rewind_the_generator(executor):
    reseeding = pin(seed_inside, executor, "philox")
    for _ in range(2):
        assert torch.equal(reseeding(X), uniforms(0, *X.shape, key=first_key(77)))
    assert torch.initial_seed() == 77
    assert_draws(seeded(pin(forked_draw, executor, "philox"), X), [0, 0])


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_a_private_generator_keeps_its_own_numbers(executor):
    results = [
        f(*grid(), torch.Generator().manual_seed(5))
        for f in (private_generator, pin(private_generator, executor, "philox"))
    ]
    assert torch.equal(*results)


def test_an_exception_leaves_the_generator_after_the_key():
    def fn(x):
        noise(x)
        raise KeyError("mine")

    with rngparity.guard(SEED):
        with pytest.raises(KeyError, match="mine"):
            pin(fn, "eager", "philox")(X)
        after = torch.rand(3)
    assert torch.equal(after, seeded(lambda: (torch.randint(2**62, ()), torch.rand(3))[1]))


def test_threads_get_keys_of_their_own():
    pinned = pin(lambda: torch.stack([torch.rand(4), torch.rand(4)]), "eager", "philox")
    with rngparity.guard(SEED), ThreadPoolExecutor(4) as pool:
        together = sorted(result.tolist() for result in pool.map(lambda _: pinned(), range(200)))
    assert together == seeded(lambda: sorted(pinned().tolist() for _ in range(200)))

    counter = torch._dynamo.testing.CompileCounter()
    torch.compile(lambda x: x + 1, backend=counter)(X)
    assert counter.frame_count == 1  # the threads left Dynamo as they found it


def test_inference_mode_and_layout_do_not_matter():
    pinned = pin(lambda x: torch.nn.functional.dropout(x, 0.5), "eager", "philox")
    with torch.inference_mode():
        result = seeded(pinned, X.t().contiguous().t())
    assert torch.equal(result, 2.0 * (uniforms(0, *X.shape) < 0.5))
