"""Whatever works with a module works with its pinned form, and none of it is unpinned in silence."""

import copy
import gc
import inspect
import pickle
import warnings
import weakref
from functools import partial
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from pinning_tools import assert_alike, needing, outcome, seeded, standard, uniforms
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import rngparity
from rngparity import Executor, PinError, UsageError, pin, pin_info

pytestmark = pytest.mark.sampled

both_streams = pytest.mark.parametrize("streams", ["eager", "philox"])
executors = pytest.mark.parametrize("executor", needing("eager", "aot_eager", "thunder"))
X = torch.ones(4, 6)
MASK = 2.0 * (uniforms(0, 4, 6) < 0.5)


class Net(nn.Module):
    """Drops half."""

    def __init__(self, scale: float = 1.0):
        super().__init__()
        self.weight, self.drop = nn.Parameter(torch.tensor(scale)), nn.Dropout()

    def forward(self, x, mask=None, *, labels=None):
        return self.drop(x * self.weight)

    def encode(self, x):
        return self.drop(x * self.weight)

    def training_step(self, x, way):
        if way == "children":
            return self.drop(x), torch.rand_like(x)
        if way == "itself":
            return self(x), self(x)
        return torch.rand_like(x), self(x), torch.rand_like(x)


def counting():
    counter = CompileCounterWithBackend("aot_eager")
    return counter, Executor("counting", partial(torch.compile, backend=counter))


def test_it_looks_like_the_original():
    original, fast = Net(), pin(Net(), "eager")
    for look in repr, lambda m: str(type(m)), lambda m: (m.__module__, m.__doc__, m.forward.__name__):
        assert look(fast) == look(original)
    for part in type, lambda m: m.forward, lambda m: type(m).forward, lambda m: m.training_step:
        assert inspect.signature(part(fast)) == inspect.signature(part(original))


def test_a_new_instance_or_a_slice_is_another_model():
    fast = pin(nn.Sequential(Net(2.0), Net(3.0)).eval(), "eager")
    assert fast[:1](X).equal(2 * X) and type(fast[:1]) is nn.Sequential
    assert type(pin(Net(), "eager"))(5.0).eval()(X).equal(5 * X)


@executors
def test_forward_is_pinned_and_skips_the_hooks(executor):
    fast = pin(Net(), executor, "philox")
    fast.register_forward_hook(lambda module, args, output: output + 1)
    assert seeded(fast.forward, X).equal(MASK) and seeded(fast, X).equal(MASK + 1)


@both_streams
@executors
def test_hooks_may_come_and_go(executor, streams):
    def history(module):
        results = [module(X)]
        for owner in module, module.drop:
            with owner.register_forward_hook(lambda module, args, output: output + torch.rand_like(output)):
                results.append(module(X))
        return *results, module(X)

    torch.testing.assert_close(
        seeded(history, pin(Net(), executor, streams)), seeded(history, standard(Net(), streams))
    )


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_a_library_may_wrap_forward(executor):
    def wrap(module):
        inner = module.forward.__func__
        module.forward = MethodType(lambda self, x: inner(self, x) + 1, module)

    original = Net()
    wrap(original)
    fast, unwrapped = pin(original, executor, "philox"), seeded(original, X)
    before = fast.forward
    assert seeded(fast.forward, X).equal(MASK + 1)
    wrap(fast)
    assert seeded(fast.forward, X).equal(MASK + 2) and seeded(fast, X).equal(MASK + 2)
    fast.forward = before
    assert seeded(fast, X).equal(MASK + 1) and seeded(original, X).equal(unwrapped)


def test_forward_of_a_nested_pin_needs_no_graph_break():
    inner = pin(Net(), "eager", "philox")
    fast = pin(lambda x: inner.forward(x), rngparity.executor("aot_eager", fullgraph=True), "philox")
    assert seeded(fast, X).equal(MASK)


def test_compile_changes_the_compiler_and_keeps_the_pin():
    original, counter = Net(), CompileCounterWithBackend("aot_eager")
    fast = pin(original, "eager", "philox")
    fast.compile(backend=counter)
    assert seeded(fast, X).equal(MASK) and not seeded(original, X).equal(MASK)
    assert counter.frame_count == 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_its_pinned_methods(duplicate):
    fast = pin(Net(), "eager", "philox", methods=["encode"])
    twin = duplicate(fast)
    twin.note = "mine"
    assert seeded(twin.encode, X).equal(MASK) and not hasattr(fast, "note")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_module_that_refers_to_its_pinned_form_is_copied(duplicate):
    fast = pin(Net(), "aot_eager", "philox")
    fast.callbacks = [fast.encode.__self__]
    twin = duplicate(fast)
    twin.weight.data.fill_(3)
    assert twin.callbacks[0] is twin and seeded(twin, X).equal(3 * MASK)


def test_a_method_that_is_bound_to_another_module_uses_that_ones_weights():
    fast = pin(Net(), "eager", "philox")
    assert type(fast).forward(Net(3.0).eval(), X).equal(3 * X)
    fast.forward = MethodType(lambda self, x, inner=fast.forward.__func__: inner(self, x) + 1, fast)
    twin = copy.deepcopy(fast)
    twin.weight.data.fill_(3)
    assert seeded(twin, X).equal(3 * MASK + 1) and seeded(twin.forward, X).equal(3 * MASK + 1)


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_a_parametrization_may_be_added(executor):
    fast = pin(Net(-3.0), executor, "philox")
    nn.utils.parametrize.register_parametrization(fast, "weight", nn.Hardtanh())
    assert seeded(fast, X).equal(-MASK) and seeded(fast.forward, X).equal(-MASK)


@both_streams
def test_lazy_parameters_are_drawn_in_their_turn(streams):
    def twice(make):
        model = make(nn.Sequential(nn.Dropout(), nn.LazyLinear(4)))
        return model(X), model(X)

    expected = seeded(twice, partial(standard, streams=streams))
    torch.testing.assert_close(seeded(twice, partial(pin, executor="aot_eager", streams=streams)), expected)


@both_streams
@pytest.mark.parametrize("executor", needing("aot_eager", "thunder", "thunderfx"))
def test_autocast(executor, streams):
    def attend(x):
        return F.scaled_dot_product_attention(x * 2, x, x, dropout_p=0.3)

    x = torch.linspace(-1, 1, 256).view(2, 2, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = seeded(pin(attend, executor, streams), x), seeded(standard(attend, streams), x)
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0.03)


@executors
def test_a_dropped_model_is_freed(executor):
    fast = pin(Net(), executor, "philox")
    fast(X).sum().backward()
    fast.forward(X)
    weight = weakref.ref(fast.weight)
    del fast
    for _ in range(3):
        gc.collect()
    assert weight() is None


@pytest.mark.parametrize("executor", needing("aot_eager", "thunder", "thunderfx", slow=("inductor",)))
def test_an_exception_leaves_the_generator_where_eager_does(executor):
    def fn(x, index):
        return F.dropout(F.dropout(x).index_select(0, index))

    def state_after(fn):
        with pytest.raises((IndexError, RuntimeError), match="index"):
            fn(X, torch.tensor([99]))
        return torch.get_rng_state()

    assert seeded(state_after, pin(fn, executor)).equal(seeded(state_after, fn))


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_a_step_is_pinned_and_each_call_of_the_module_takes_its_own_key(executor):
    fast, rand = pin(Net(), executor, "philox"), pin(torch.rand_like, "eager", "philox")
    same = partial(torch.testing.assert_close, rtol=0, atol=0)
    same(seeded(fast.training_step, X, "children"), (MASK, uniforms(1, 4, 6)))
    assert len(pin_info(fast).graphs) == (executor != "eager")

    def steps(step):
        return step(), step(), torch.get_rng_state()

    same(seeded(steps, lambda: fast.training_step(X, "itself")), seeded(steps, lambda: (fast(X), fast(X))))
    same(
        seeded(steps, lambda: fast.training_step(X, "both")),
        seeded(steps, lambda: (rand(X), fast(X), rand(X))),
    )
    with rngparity.keyed(0):
        keyed = fast.training_step(X, "both")
    with rngparity.keyed(0):
        same(keyed, (rand(X), fast(X), rand(X)))


@pytest.mark.needs("thunder")
def test_thunder_says_that_it_compiles_no_step():
    with pytest.warns(UserWarning, match="only its calls of the module itself are compiled"):
        assert seeded(pin(Net(), "thunder", "philox").training_step, X, "children")[0].equal(MASK)


def test_another_method_that_draws_is_named():
    with pytest.warns(UserWarning, match=r"Net.encode is neither pinned nor compiled.*methods=\['encode'\]"):
        pin(Net(), "eager", "philox").encode(X)
    with torch.no_grad(), rngparity.keyed(0), pytest.warns(UserWarning, match="Net.encode is neither"):
        pin(Net(), "eager", "philox").encode(X)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pin(Net().eval(), "eager", "philox").encode(X)
    with pytest.raises(UsageError, match="Net has no method 'decode'"):
        pin(Net(), "eager", methods=["decode"])


@both_streams
@pytest.mark.parametrize("executor", needing("aot_eager", "inductor"))
def test_native_dropout_takes_none_for_training(executor, streams):
    def fn(x):
        return torch.native_dropout(x, 0.5, None)[0]

    expected = outcome(standard(fn, streams), (X.clone(),), grad=True)
    assert_alike(outcome(pin(fn, executor, streams), (X.clone(),), grad=True), expected)
    assert not expected.outputs[0].all()


def test_what_is_compiled_whole_is_refused_with_the_remedy():
    with pytest.raises(PinError, match="pass the original"):
        pin(torch.compile(Net(), backend="eager"))


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_eagers_numbers_or_refuses_a_philox_draw(strict):
    def exported(module):
        return torch.export.export(module, (X,), strict=strict).module()

    assert seeded(exported(pin(Net(), "aot_eager")), X).equal(seeded(Net(), X))
    assert strict or exported(pin(Net(3.0), "aot_eager", "philox").eval())(X).equal(3 * X)
    with pytest.raises(PinError, match="use strict=False" if strict else "cannot take a new key"):
        exported(pin(Net(), "aot_eager", "philox"))


@both_streams
def test_identical_blocks_share_their_graphs(streams):
    counter, executor = counting()
    blocks = [Net(1.0 + n) for n in range(12)]
    fast, plain = (
        [make(block) for block in blocks]
        for make in (partial(pin, executor=executor, streams=streams), partial(standard, streams=streams))
    )
    torch.testing.assert_close(
        *(seeded(lambda some=some: [each(X) for each in some]) for some in (fast, plain))
    )
    assert counter.frame_count == 1
    assert [len(pin_info(each).graphs) for each in fast] == [1] * 12


def test_pins_with_other_backends_or_streams_share_nothing():
    (one, first), (other, second), net = counting(), counting(), Net()
    pins = [pin(net, first, "philox"), pin(net, first, "eager"), pin(net, second, "philox")]
    assert [seeded(each, X).equal(MASK) for each in pins] == [True, False, True]
    assert (one.frame_count, other.frame_count) == (2, 1)


@pytest.mark.needs("inductor")
@both_streams
def test_the_backends_have_names(streams):
    assert f"rngparity_{streams}" in torch.compiler.list_backends()
    fast = torch.compile(Net(), backend=f"rngparity_{streams}", fullgraph=True)
    assert seeded(fast, X).equal(seeded(standard(Net(), streams), X))


def test_a_pin_tells_what_it_did():
    def fn(x):
        return F.dropout(x.sin()) + loose(x)

    loose = torch.compiler.disable(lambda x: torch.randn_like(x))
    fast = pin(fn, "aot_eager", "philox")
    assert str(pin_info(fast)) == "aot_eager, philox streams: 0 calls, nothing compiled"
    fast(X), fast(X)
    line = fn.__code__.co_firstlineno
    assert str(pin_info(fast)).splitlines() == [
        "aot_eager, philox streams: 2 calls, 3 ops in 2 graphs compiled",
        f"  dropout at {__file__}:{line + 1}",
        f"  randn_like at {__file__}:{line + 3} (not compiled)",
    ]
    with pytest.raises(UsageError, match="is not pinned"):
        pin_info(fn)
