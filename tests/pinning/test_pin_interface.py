"""`pin` as its users meet it: modules, arguments, executors, recompiles and errors."""

import copy
import inspect
import pickle
import random

import cloudpickle
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from awkward_programs import PROGRAMS
from known_cases import grid
from pinning_tools import assert_alike, needing, outcome, seeded, standard
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import rngparity
from rngparity import Executor, PinError, UsageError, pin
from rngparity.backends.requirements import has_gpu
from rngparity.pinning.executors import pinned

both_streams = pytest.mark.parametrize("streams", ["eager", "philox"])
program = PROGRAMS["unused_and_reordered"].fn
X = grid()[0]


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Dropout(0.4), nn.Linear(12, 3))


def assert_pinned(fn, streams):
    assert_alike(outcome(fn, grid(), grad=True), outcome(standard(program, streams), grid(), grad=True))


def test_a_pinned_module_shares_everything_with_the_original():
    original = model()
    fast = pin(original, "aot_eager")
    assert isinstance(fast, nn.Sequential) and fast[2] is original[2] and len(fast) == 4
    assert list(fast.state_dict()) == list(original.state_dict())
    assert [id(p) for p in fast.parameters()] == [id(p) for p in original.parameters()]
    assert list(nn.ModuleDict({"a": fast}).state_dict()) == [f"a.{key}" for key in original.state_dict()]
    fast.load_state_dict({key: torch.ones_like(value) for key, value in original.state_dict().items()})
    assert bool((original[0].weight == 1).all())
    fast.note = "set"
    assert original.note == "set"
    assert fast.eval() is fast and not original.training
    original.train()
    assert fast.training
    assert fast.double()(X.double()).dtype == torch.float64


@both_streams
@pytest.mark.parametrize("executor", needing("aot_eager", "thunder", slow=("inductor", "thunderfx")))
def test_a_pinned_module_trains_and_evaluates(executor, streams):
    def history(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            module(X).square().mean().backward()
            optimizer.step()
        return module.eval()(X), module.train()(X), module.state_dict()

    actual, expected = pin(model(), executor, streams), standard(model(), streams)
    torch.testing.assert_close(seeded(history, actual), seeded(history, expected), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_pinned_and_has_weights_of_its_own(duplicate):
    fast = pin(model(), "eager", "philox")
    twin = duplicate(fast)
    assert torch.equal(seeded(twin, X), seeded(fast, X))
    assert twin[0].weight is not fast[0].weight


def test_hooks_run_once():
    original, calls = model(), []
    original.register_forward_hook(lambda *_: calls.append(1))
    pin(original, "eager", "philox")(X)
    assert calls == [1]


@both_streams
@pytest.mark.parametrize("executor", needing("aot_eager", "thunder"))
def test_keywords_pytrees_and_methods(executor, streams):
    class Owner:
        def method(self, batch, /, executor=1.0, *, rate=0.5):
            """Mine."""
            return {"y": [F.dropout(batch["x"], rate) * executor], "rate": rate}

    owner = Owner()
    fast = pin(owner.method, executor, streams)
    assert (fast.__name__, fast.__doc__, inspect.signature(fast)) == (
        "method",
        "Mine.",
        inspect.signature(owner.method),
    )
    for rate in 0.25, 0.0, 0.75:
        actual, expected = (
            seeded(f, {"x": X}, executor=2.0, rate=rate) for f in (fast, standard(owner.method, streams))
        )
        torch.testing.assert_close(actual, expected)


@both_streams
def test_a_new_seed_compiles_nothing_and_the_rest_is_compiled(streams):
    counter = CompileCounterWithBackend("aot_eager")
    fast = pin(program, Executor("mine", lambda fn: torch.compile(fn, backend=counter)), streams)
    results = []
    for seed in range(12):
        torch.manual_seed(seed)
        results.append(tuple(fast(X)[0].tolist()))
    assert len(set(results)) == 12
    assert counter.frame_count == 1 and counter.op_count > 5


@both_streams
@pytest.mark.needs("thunder")
def test_the_transform(streams):
    import thunder

    jitted = thunder.jit(program, transforms=[rngparity.pin_transform(streams)])
    assert_pinned(jitted, streams)
    assert not torch.equal(*(jitted(X.clone().requires_grad_()) for _ in range(2)))
    assert thunder.cache_misses(jitted) == 1


@both_streams
def test_the_backend(streams):
    backend = rngparity.pin_backend("aot_eager", streams)
    assert_pinned(torch.compile(program, backend=backend, fullgraph=streams == "philox"), streams)


@pytest.mark.needs("inductor")
def test_the_backend_passes_options_on():
    compiled = torch.compile(program, backend=rngparity.pin_backend(), options={"no_such_option": True})
    with pytest.raises(Exception, match="no_such_option"):
        compiled(X)


def test_the_philox_backend_wants_a_whole_graph():
    with pytest.raises(Exception, match="needs fullgraph=True"):
        torch.compile(program, backend=rngparity.pin_backend("aot_eager", "philox"))(X)


def test_many_pins_of_one_function_all_compile():
    def fn(x):
        return broken(x)

    def broken(x):
        y = x * torch.rand_like(x)
        torch._dynamo.graph_break()
        return y + torch.rand_like(y)

    limit = torch._dynamo.config.recompile_limit
    for _ in range(limit + 3):
        counter = CompileCounterWithBackend("eager")
        pin(fn, Executor("mine", lambda f, backend=counter: torch.compile(f, backend=backend)))(X)
        assert counter.frame_count == 2
    assert torch._dynamo.config.recompile_limit == limit


def test_a_pin_does_not_reuse_an_unpinned_compile():
    torch.compile(program, backend="aot_eager")(*[x.requires_grad_() for x in grid()])
    assert_pinned(pin(program, "aot_eager"), "eager")


@both_streams
def test_an_executor_that_compiles_late_is_given_pinned_graphs(streams):
    def lazily(fn):
        return lambda *args: torch.compile(fn, backend="aot_eager")(*args)

    assert_pinned(pin(program, Executor("lazy", lazily), streams), streams)


@both_streams
def test_an_executor_that_traces_by_itself(streams):
    from torch.fx.experimental.proxy_tensor import make_fx

    def tracing(fn):
        traced = []

        def run(*args):
            if not traced:
                traced.append(make_fx(fn, tracing_mode="fake")(*args))
                traced[0].graph.eliminate_dead_code(lambda node: node.op != "call_function")
                traced[0].recompile()
            return traced[0](*args)

        return run

    fast = pin(program, Executor("tracer", tracing), streams)
    fast(X)
    assert_alike(outcome(fast, grid()), outcome(standard(program, streams), grid()))


def test_numpys_draws_stay_numpys():
    def fn(x):
        return x + torch.from_numpy(np.random.rand(12))

    assert_alike(outcome(pin(fn, "aot_eager"), grid()), outcome(fn, grid()))


@pytest.mark.needs("nvfuser")
@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_nvfuser_says_when_it_has_no_gpu():
    with pytest.warns(UserWarning, match="rngparity simulate"):
        assert_pinned(pin(program, "nvfuser", "philox"), "philox")


@torch.library.custom_op("rngparity_tests::untagged", mutates_args=())
def untagged(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


@torch.library.custom_op("rngparity_tests::tagged", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def tagged(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


untagged.register_fake(torch.empty_like)
tagged.register_fake(torch.empty_like)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.rand_like(grad)  # refused: in_backward


def in_backward(x):
    return NoisyGradient.apply(x)


def undefined(x):
    return torch.poisson(x)  # refused: undefined


def hidden(x):
    return untagged(x.detach())  # refused: hidden


def _branch(x):
    return x * torch.rand_like(x)  # refused: in_cond


def in_cond(x):
    return torch.cond(x.sum() > 0, _branch, torch.neg, (x.detach(),))


def pythons(x):
    return x * random.gauss(0, 1)  # refused: pythons


def reseeds(x):
    torch.manual_seed(1)  # refused: reseeds
    return x


@pytest.mark.parametrize(
    ("fn", "executor", "streams"),
    [
        pytest.param(*row, marks=pytest.mark.needs(row[1]))
        for row in [
            *((undefined, executor, "philox") for executor in ("eager", "aot_eager", "thunder", "thunderfx")),
            (hidden, "eager", "philox"),
            (hidden, "aot_eager", "philox"),
            (hidden, "aot_eager", "eager"),
            (in_backward, "aot_eager", "eager"),
            (in_cond, "aot_eager", "eager"),
            (pythons, "thunder", "eager"),
            (reseeds, "thunder", "philox"),
        ]
    ],
)
def test_a_draw_that_cannot_be_pinned_is_refused_with_its_line(fn, executor, streams):
    with open(__file__) as source:
        line = next(n for n, text in enumerate(source, 1) if text.endswith(f"# refused: {fn.__name__}\n"))
    fast = pin(fn, executor, streams)
    for _ in range(2):
        with pytest.raises(PinError, match=rf"test_pin_interface\.py:{line}: (.|\n)*# refused"):
            fast(X.clone().requires_grad_())


def test_a_tagged_custom_op_gets_eagers_numbers():
    def fn(x):
        tagged(x)
        return tagged(x) - tagged(x) * torch.rand_like(x)

    assert_alike(outcome(pin(fn, "aot_eager"), grid()), outcome(fn, grid()))


def test_streams_of_both_kinds_nest_one_way_only():
    inner = pin(program, "aot_eager", "philox")
    assert_pinned(pin(lambda x: inner(x) + 0, "aot_eager", "eager"), "philox")
    inner = pin(program, "aot_eager", "eager")
    with pytest.raises(PinError, match="inside one pinned to Philox"):
        pin(lambda x: inner(x), "eager", "philox")(X)


@pytest.mark.needs("thunder")
def test_a_plain_thunder_jit_may_not_unpin():
    import thunder

    inner = pin(program, "eager", "philox")
    with pytest.raises(PinError, match="pin_transform"):
        thunder.jit(lambda x: inner(x))(X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3,), "must be a function"),
        ((nn.Linear,), "must be a function"),
        ((lambda: (yield),), "generator or coroutine"),
        ((torch.compile(program),), "compiled already"),
        ((program, "indcutor"), "Did you mean 'inductor'"),
        ((program, "eager", "Philox"), "'eager' or 'philox', not 'Philox'"),
        ((program, "eager", ["eager"]), "'eager' or 'philox'"),
    ],
)
def test_misuse(arguments, message):
    with pytest.raises(UsageError, match=message):
        pin(*arguments)


@both_streams
def test_a_pinned_executor_keeps_its_name_and_pickles(streams):
    executor = cloudpickle.loads(cloudpickle.dumps(pinned(rngparity.executor("aot_eager", "mine"), streams)))
    assert (executor.name, executor.matches_eager) == ("mine", streams == "eager")
    assert_pinned(executor.compile(program), streams)
