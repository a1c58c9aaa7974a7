"""Programs that save, restore or reseed the generator themselves."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pinning_tools import assert_alike, first_key, needing, outcome, seeded, standard, uniforms
from recomputers import non_reentrant, reentrant, reseeding, restoring, unpacking
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import rngparity
from rngparity import PinError, pin

both_streams = pytest.mark.parametrize("streams", ["eager", "philox"])
executors = pytest.mark.parametrize("executor", needing("eager", "aot_eager", slow=("inductor",)))


def inputs():
    return (torch.linspace(0.1, 0.6, 32).view(4, 8),)


def block(x):
    return F.dropout(F.dropout(x.sin(), 0.25), 0.25).tanh()


def twice(way, inner, x):
    return F.dropout(way(inner, way(inner, x * 2) + 0.5), 0.25)


@both_streams
@executors
@pytest.mark.parametrize("is_inner_pinned", [False, True])
def test_a_librarys_checkpoint_changes_nothing(is_inner_pinned, executor, streams):
    inner = pin(block, executor, streams) if is_inner_pinned else block
    plain = standard(partial(twice, lambda fn, x: fn(x), block), streams)
    actual = outcome(pin(partial(twice, restoring, inner), executor, streams), inputs(), grad=True)
    assert_alike(actual, outcome(plain, inputs(), grad=True))


@both_streams
def test_a_checkpoint_made_of_saved_tensor_hooks(streams):
    plain = standard(partial(twice, lambda fn, x: fn(x), block), streams)
    actual = outcome(pin(partial(twice, unpacking, block), "eager", streams), inputs(), grad=True)
    assert_alike(actual, outcome(plain, inputs(), grad=True))


@both_streams
@executors
def test_a_recomputation_that_reseeds(executor, streams):
    plain = standard(partial(twice, lambda fn, x: (torch.manual_seed(99), fn(x))[1], block), streams)
    actual = outcome(pin(partial(twice, reseeding, block), executor, streams), inputs(), grad=True)
    assert_alike(actual, outcome(plain, inputs(), grad=True))


@both_streams
def test_a_seed_from_the_system_is_taken_anew_in_each_call(streams):
    def fn(x):
        return x.sin(), torch.seed(), torch.rand_like(x)

    fast, (x,) = pin(fn, "aot_eager", streams), inputs()
    with rngparity.guard():
        (_, first, _), (_, second, noise) = fast(x), fast(x)
        torch.manual_seed(second)
        assert first != second and noise.equal(standard(torch.rand_like, streams)(x))
        with pytest.raises(Exception, match="Dynamo has put it inside a graph"):
            torch.compile(lambda x: (torch.seed(), x + 1)[1], backend=rngparity.pin_backend("aot_eager"))(x)


def on_a_module(x, y, hook):
    module = torch.nn.Identity()
    module.register_full_backward_hook(hook)
    return module(y)


HOOKS = {
    "tensor": lambda x, y, hook: (y.register_hook(hook), y)[1],
    "leaf": lambda x, y, hook: (x.register_post_accumulate_grad_hook(hook), y)[1],
    "node": lambda x, y, hook: (y.grad_fn.register_hook(hook), y)[1],
    "before a node": lambda x, y, hook: (y.grad_fn.register_prehook(hook), y)[1],
    "module": on_a_module,
}


@executors
@pytest.mark.parametrize("hooked", HOOKS.values(), ids=HOOKS)
def test_a_recomputation_in_a_hook(hooked, executor):
    again = []

    def fn(x):
        def recompute(*_):
            with torch.random.fork_rng():
                torch.set_rng_state(state)
                again.append(block(x))

        state = torch.get_rng_state()
        return torch.compiler.disable(hooked)(x, block(x), recompute)

    y = pin(fn, executor, "philox")(inputs()[0].requires_grad_())
    y.sum().backward()
    torch.testing.assert_close(again, [y])


@torch.compiler.disable
def in_another_thread(fn, *args, **kwargs):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(fn, *args, **kwargs).result()


@executors
def test_another_threads_draws_during_a_call_never_repeat_and_move_no_pinned_one(executor):
    def fn(x):
        first = in_another_thread(torch.rand, 8) + 1
        second = in_another_thread(torch.rand, 8) + 1
        pinned = torch.rand_like(x)
        return pinned, first, second, in_another_thread(torch.rand, 8) + 1

    fast = pin(fn, executor, "philox")
    (pinned, *others), (_, *later) = seeded(lambda x: (fast(x), fast(x)), *inputs())
    assert pinned.equal(uniforms(0, 4, 8))
    assert len(torch.cat(others + later).unique()) == 48
    assert_alike(outcome(fast, inputs()), outcome(pin(fn, "eager", "philox"), inputs()))


def test_draws_between_another_threads_pinned_calls_never_repeat():
    inner = pin(block, "eager", "philox")

    def fn(x):
        first = torch.rand_like(x)
        between = [in_another_thread(lambda: (inner(x), torch.rand(8))[1]) for _ in range(3)]
        return first, torch.rand_like(x), torch.cat(between)

    with rngparity.guard(3):
        first, second, between = pin(fn, "eager", "philox")(*inputs())
        assert torch.initial_seed() == 3
    assert len(between.unique()) == 24
    assert first.equal(uniforms(0, 4, 8, key=first_key(3))) and second.equal(
        uniforms(1, 4, 8, key=first_key(3))
    )


@executors
@pytest.mark.parametrize("draws_later", [False, True])
def test_another_threads_draw_during_a_keyed_call_is_refused(draws_later, executor):
    def fn(x, generator):
        y = block(x)
        in_another_thread(torch.rand, 3, generator=generator)
        return block(y) if draws_later else y

    fast = pin(fn, executor, "philox")
    with rngparity.guard(3), rngparity.keyed(1):
        with pytest.raises(PinError, match="such as another thread, drew from torch's CPU generator"):
            fast(*inputs(), None)
        assert torch.initial_seed() == 3
        fast(*inputs(), torch.Generator())


WAYS = {
    "plain": lambda fn, x: fn(x),
    "reentrant": reentrant,
    "non_reentrant": non_reentrant,
    "library": restoring,
}


@pytest.mark.parametrize("is_keyed", [False, True])
@pytest.mark.parametrize("pinned", ["whole", "innermost", "step"])
def test_every_nesting_of_checkpoints_has_the_gradient_of_its_output(pinned, is_keyed):
    class Model(torch.nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.25)

        def training_step(self, x, outer, inner):
            return F.dropout(
                outer(
                    lambda x: inner(self, F.dropout(x, 0.25) if pinned != "innermost" else x * 1) * 1, x * 1
                ),
                0.25,
            )

    fast = pin(Model(), "eager", "philox")
    step = {
        "whole": pin(Model().training_step, "eager", "philox"),
        "innermost": partial(Model.training_step, fast),
        "step": fast.training_step,
    }[pinned]
    outputs = []
    for outer, inner in itertools.product(WAYS, repeat=2):
        x = torch.ones(64, requires_grad=True)
        with rngparity.guard(0):
            with rngparity.keyed(1) if is_keyed else nullcontext():
                outputs.append(step(x, WAYS[outer], WAYS[inner]))
            state = torch.get_rng_state()
            outputs[-1].sum().backward()
            assert torch.get_rng_state().equal(state), (outer, inner)
        assert x.grad.allclose(outputs[-1]) and outputs[-1].equal(outputs[0]), (outer, inner)


def test_noise_that_backward_adds_stays_torchs():
    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * torch.rand_like(x))
        backward = staticmethod(lambda ctx, grad: torch.rand_like(grad))

    pinned, plain = (
        outcome(f, inputs(), grad=True) for f in (pin(Noisy.apply, "eager", "philox"), Noisy.apply)
    )
    assert pinned.gradients[0].equal(plain.gradients[0])


@both_streams
@executors
def test_selective_checkpointing(executor, streams):
    def attend(x):
        h = (x @ x.T @ x).view(1, 2, 4, 4)
        return block(F.scaled_dot_product_attention(h, h, h, dropout_p=0.2) @ h)

    def policy(ctx, op, *args, **kwargs):
        return (
            CheckpointPolicy.MUST_SAVE
            if op is torch.ops.aten.mm.default
            else CheckpointPolicy.PREFER_RECOMPUTE
        )

    def selective(x):
        return checkpoint(attend, x, use_reentrant=False, context_fn=contexts)

    contexts = partial(create_selective_checkpoint_contexts, policy)
    for grad in True, False:
        expected = outcome(standard(attend, streams), inputs(), grad)
        assert_alike(outcome(pin(selective, executor, streams), inputs(), grad), expected)


class Tracker:
    """Megatron's."""

    def __init__(self, seed):
        self.state = torch.Generator().manual_seed(seed).get_state()

    @contextmanager
    def fork(self):
        outer = torch.get_rng_state()
        torch.set_rng_state(self.state)
        try:
            yield
        finally:
            self.state = torch.get_rng_state()
            torch.set_rng_state(outer)

    def layer(self, x):
        with self.fork():
            sharded = torch.rand_like(x)
        return sharded, torch.rand_like(x)


@executors
def test_a_tracker_has_a_stream_of_its_own_that_can_be_saved(executor):
    x, tracker = torch.ones(6), Tracker(100)
    fast = pin(tracker.layer, executor, "philox")
    for step in range(3):
        sharded, shared = seeded(fast, x)
        assert sharded.equal(uniforms(step, 6, key=first_key(100))) and shared.equal(uniforms(0, 6))
    resumed = Tracker(0)
    resumed.state = tracker.state.clone()
    with resumed.fork():
        assert pin(torch.rand, executor, "philox")(6).equal(uniforms(3, 6, key=first_key(100)))
    with resumed.fork():
        torch.rand(6)  # what is not pinned may draw from it too
    later = [pin(resumed.layer, executor, "philox")(x)[0] for _ in range(2)]
    assert not any(each.equal(uniforms(k, 6, key=first_key(100))) for each in later for k in range(6))
    assert not later[0].equal(later[1])


@pytest.mark.needs("thunder")
@both_streams
@pytest.mark.parametrize("handle", [torch.get_rng_state, torch.seed])
def test_thunder_refuses_what_it_would_do_only_once(handle, streams):
    with rngparity.guard(), pytest.raises(PinError, match="once, while it traces"):
        pin(lambda x: (handle(), block(x))[1], "thunder", streams)(*inputs())


def _breaking(part, x):
    for _ in range(2):  # a graph break in a loop leaves the whole frame to eager
        torch._dynamo.graph_break()
        x = part(x + 0.5)
    return x


def freezing(graph, _):
    return rngparity.guard(7)(lambda *args: graph(*args))


@both_streams
@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
@pytest.mark.parametrize("backend", [freezing, pytest.param("inductor", marks=pytest.mark.needs("inductor"))])
def test_a_part_that_is_compiled_already_is_pinned_too(backend, executor, streams):
    part = torch.compile(block, backend=backend, fullgraph=True)
    before = seeded(part, *inputs())
    expected = outcome(standard(partial(_breaking, block), streams), inputs(), grad=True)
    assert_alike(outcome(pin(partial(_breaking, part), executor, streams), inputs(), grad=True), expected)
    assert seeded(part, *inputs()).equal(before)


@both_streams
@pytest.mark.parametrize("way", [restoring, non_reentrant])
def test_a_compiled_part_that_backward_would_recompute_is_refused(way, streams):
    part = partial(_breaking, torch.compile(block, backend=freezing))
    with pytest.raises(PinError, match="compiled already, which backward would recompute"):
        outcome(pin(lambda x: way(part, x), "aot_eager", streams), inputs(), grad=True)
