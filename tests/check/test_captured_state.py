"""All that a program touches is seen and left as it was, or else refused."""

import collections
import dataclasses
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import rngparity

pytestmark = pytest.mark.sampled

X = torch.linspace(1, 2, 128)
STEPS = 0


def check(fn, args=X, *, properties=("replay",), executor="dynamo"):
    return rngparity.check(fn, args, executors=[executor], properties=properties, try_mends=False)


@dataclasses.dataclass
class Schedule:
    step: int = 0


class Slotted:
    __slots__ = ("last", "step")

    def __init__(self):
        self.step = 0


class Counting(nn.Module):
    instances_called = 0

    def __init__(self):
        super().__init__()
        self.schedule = Schedule()

    def forward(self, x):
        global STEPS
        STEPS += 1
        Counting.instances_called += 1
        self.schedule.step += 1
        return F.dropout(x) * (STEPS + Counting.instances_called + self.schedule.step)


def test_the_variables_of_a_closure_and_of_its_helpers():
    calls, log, recent, counts = 0, [], collections.deque(maxlen=2), np.zeros(2)

    def count():
        nonlocal calls
        calls += 1

    def fn(x):
        count()
        log.append(calls)
        recent.append(calls)
        counts[0] += 1
        return F.dropout(x) * (calls + len(log) + len(recent) + counts[0])

    assert check(fn, executor="eager").status("eager", "replay") == "pass"
    assert (calls, log, list(recent), counts.tolist()) == (0, [], [], [0, 0])


def test_globals_class_attributes_and_a_modules_objects():
    model = Counting()
    assert check(model).ok
    assert (STEPS, Counting.instances_called, model.schedule.step) == (0, 0, 0)


@pytest.mark.parametrize("kind", [Schedule, Slotted])
def test_an_argument_that_holds_no_tensor(kind):
    def fn(x, state):
        state.step += 1
        state.last = x
        return F.dropout(x) * state.step

    state = kind()
    assert check(fn, (X, state), executor="eager").status("eager", "replay") == "pass"
    assert state.step == 0 and not hasattr(state, "last")


@pytest.mark.parametrize(("stride", "expected"), [(1, "inconclusive"), (0, "pass")])
def test_a_seed_that_comes_from_a_variable_is_never_taken_for_a_constant(stride, expected):
    step = 0

    def fn(x):
        nonlocal step
        step += 1
        torch.manual_seed(step * stride)
        return F.dropout(x)

    assert check(fn, properties=["fresh"], executor="eager").status("eager", "fresh") == expected
    assert step == 0


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize(
    "hold", [lambda tensor: lambda: tensor, weakref.ref], ids=["closure", "out of reach"]
)
def test_a_tensor_with_a_history_keeps_it(hold):
    w = torch.randn(128, requires_grad=True)
    v = w.exp()
    get, node = hold(v), v.grad_fn
    report = check(lambda x: F.dropout(x * get()), properties=["backward"], executor="aot_eager")
    assert report.ok, report
    assert w.grad is None and v.grad_fn is node
    v.sum().backward()
    assert w.grad.equal(v.detach())


def test_the_gradient_of_a_tensor_with_a_history_is_judged():
    v = torch.randn(128, requires_grad=True).exp()
    is_wrong = iter(())

    def fn(x):
        return F.dropout(x * (Doubling.apply(v) if next(is_wrong, False) else v))

    def wrong(fn):
        def run(x):
            nonlocal is_wrong
            is_wrong = iter([True])
            return fn(x)

        return run

    assert check(fn, properties=["backward", "values"], executor=rngparity.Executor("wrong", wrong)).findings


def test_a_training_step_does_not_reach_the_callers_graph():
    w = torch.randn(128, requires_grad=True)
    v = w.exp()

    def step(x, get):
        loss = F.dropout(x * get()).sum()
        loss.backward()
        return loss.detach()

    assert len(rngparity.draws(lambda x: step(x, lambda: v), X)) == 1
    hidden = weakref.ref(v)
    with pytest.raises(rngparity.ProgramError, match="grad history"):
        rngparity.draws(lambda x: step(x, hidden), X)
    assert w.grad is None
    v.sum().backward()


def test_a_history_that_cannot_be_cut_is_refused():
    v = torch.randn(128, requires_grad=True).exp()
    v.retain_grad()
    with pytest.raises(rngparity.ProgramError, match="retains its gradient"):
        check(lambda x: F.dropout(x * v))


def test_a_sparse_tensor_is_restored():
    table = torch.eye(4).to_sparse()
    rngparity.draws(lambda x: F.dropout(x) * table.mul_(2).to_dense().sum(), X)
    assert table.to_dense().equal(torch.eye(4))


@pytest.mark.parametrize(
    ("hide", "holder"),
    [(lambda t: {t}, "set"), (lambda t: lambda: t, "function"), (lambda t: (t for _ in "a"), "generator")],
)
def test_an_output_that_cannot_be_reached_is_refused(hide, holder):
    with pytest.raises(rngparity.ProgramError, match=f"inside a {holder}"):
        check(lambda x: (x * 2, hide(F.dropout(x))))


@pytest.mark.parametrize("device", ["mps", "xpu", "meta"])
def test_an_argument_on_another_device_is_refused(device):
    mode = FakeTensorMode()
    tensor = mode.fake_tensor_converter.from_meta_and_device(
        mode, torch.empty(4, device="meta"), torch.device(device, 0)
    )
    with pytest.raises(rngparity.UsageError, match=f"device '{device}'"):
        check(lambda batch: F.dropout(batch["x"]), ({"x": tensor},))


def test_a_buffer_on_another_device_is_refused():
    class Elsewhere(torch.Tensor):
        device = torch.device("xpu")

    model = nn.Dropout()
    model.register_buffer("scale", torch.ones(1).as_subclass(Elsewhere))
    with pytest.raises(rngparity.UsageError, match="device 'xpu'"):
        check(model)


@pytest.mark.parametrize(
    ("executor", "wrap"),
    [
        ("aot_eager", lambda model: model),
        ("aot_eager", lambda model: lambda x: model(x)),
        ("aot_eager+pin_philox", lambda model: model),
        ("as_compiled", lambda model: torch.compile(model, backend="aot_eager")),
    ],
)
def test_a_checked_model_is_freed(executor, wrap):
    model = nn.Sequential(nn.Linear(128, 128), nn.Dropout())
    weight = weakref.ref(model[0].weight)
    report = check(wrap(model), properties=["replay", "backward"], executor=executor)
    del model
    for _ in range(3):
        gc.collect()
    assert report.ok and weight() is None


def test_the_first_check_of_a_process_leaves_pythons_generator():
    script = """
import random, torch, rngparity
before = random.getstate()
rngparity.check(torch.nn.Dropout(), torch.ones(8), executors=["dynamo"], properties=["replay"])
assert random.getstate() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_what_only_backward_or_a_rare_path_writes_is_restored():
    amax, hits, weight = torch.zeros(()), torch.zeros(()), torch.ones(12, requires_grad=True)

    def fn(x):
        x = x.sin()
        if x.requires_grad:
            x.register_hook(lambda grad: amax.add_(grad.abs().max()).new_ones(()) * grad)
        if torch.rand(()) > 0.6:
            hits.add_(1)
            x = x * weight
        return torch.nn.functional.dropout(x)

    rngparity.check(fn, torch.ones(8, 12), executors=["eager"], properties=["fresh", "backward"])
    assert (amax, hits, weight.grad) == (0, 0, None)


def test_hooks_and_what_they_reach_are_restored():
    class Model(torch.nn.Linear):
        def forward(self, x):
            Model.calls = 1
            if self.bias.requires_grad:
                self.bias.register_hook(lambda grad: grad)
            return torch.nn.functional.dropout(super().forward(x))

    model = Model(12, 12)
    optimizer, before = torch.optim.Adam([model.weight]), model.weight.detach().clone()
    model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    rngparity.check(model, torch.ones(8, 12), executors=["eager"], properties=["backward"])
    assert not optimizer.state and model.weight.equal(before)
    assert not model.bias._backward_hooks and not hasattr(Model, "calls")


def assert_a_wrong_constant_shows(fn, args):
    def wrong_constant(module, _):
        for node in module.graph.nodes:
            node.args = tuple(7.0 if arg == 0.1 else arg for arg in node.args)
        module.recompile()
        return module

    wrong = rngparity.Executor(
        "wrong", lambda fn: torch.compile(fn, backend=wrong_constant), matches_eager=True
    )
    options = {"executors": ["dynamo", wrong], "properties": ["values"], "try_mends": False}
    report = rngparity.check(fn, args, **options)
    assert (report.status("dynamo", "values"), report.status("wrong", "values")) == ("pass", "fail")


@pytest.mark.parametrize("place", ["buffer", "argument"])
def test_a_tensor_that_is_stored_by_assignment_is_an_output(place):
    class Averaging(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(8, 12))

        def forward(self, batch):
            if place == "buffer":
                self.mean = 0.9 * self.mean + 0.1 * batch["x"]
            else:
                batch["scaled"] = 0.1 * batch["x"]
            return torch.nn.functional.dropout(batch["x"])

    assert_a_wrong_constant_shows(Averaging(), ({"x": torch.linspace(1, 2, 96).view(8, 12)},))


LAST = None


@dataclasses.dataclass
class Entry:
    loss: torch.Tensor


@pytest.mark.parametrize(
    "place", ["list", "deque", "closure", "global", "slot", "class", "number", "tuple", "record", "object"]
)
def test_a_tensor_that_is_kept_anywhere_else_is_an_output(place):
    class Holder:
        __slots__ = ("loss",)

    losses, recent, by_layer, last, holder = [], collections.deque([X], maxlen=1), {}, None, Holder()

    def fn(x):
        global LAST
        nonlocal last
        loss = 0.1 * x
        if place == "list":
            losses.append(loss)
        elif place == "deque":
            recent.append(loss)
        elif place == "closure":
            last = loss
        elif place == "global":
            LAST = loss
        elif place == "slot":
            holder.loss = loss
        elif place == "class":
            Holder.shared = loss
        elif place == "number":
            by_layer[3] = loss
        elif place == "tuple":
            last = (x, loss)
        elif place == "record":
            losses.append({"loss": loss})
        else:
            losses.append(Entry(loss))
        return F.dropout(x)

    assert_a_wrong_constant_shows(fn, X)
    assert (losses, by_layer, last, LAST) == ([], {}, None, None)


def test_a_draw_that_is_only_appended_is_judged():
    noises = []

    def fn(x):
        noises.append(torch.rand_like(x))
        return x.sin()

    def constant_noise(module, _):
        for node in module.graph.find_nodes(op="call_function", target=torch.rand_like):
            node.target = torch.ones_like
        module.recompile()
        return module

    stale = rngparity.Executor("stale", lambda fn: torch.compile(fn, backend=constant_noise))
    assert check(fn, properties=["fresh"], executor="aot_eager").ok
    assert "stored noises[-1]" in str(check(fn, properties=["fresh"], executor=stale))


def test_a_function_with_no_values_is_inconclusive_and_a_set_is_a_value():
    def nothing(x):
        torch.nn.functional.dropout(x)

    frozen = rngparity.Executor("frozen", lambda fn: lambda x: {1, 2, 3})
    options = {"executors": [frozen], "properties": ["fresh"], "try_mends": False}
    assert rngparity.check(nothing, torch.ones(4), **options).status("frozen", "fresh") == "inconclusive"
    report = rngparity.check(lambda x: set(torch.randperm(50)[:3].tolist()), torch.ones(4), **options)
    assert report.status("frozen", "fresh") == "fail"


def test_a_captured_wrapper_subclass_is_saved_without_a_crash():
    from torch.testing._internal.two_tensor import TwoTensor

    model = torch.nn.Dropout()
    model.register_buffer("pair", TwoTensor(torch.ones(4), torch.zeros(4)))
    assert rngparity.check(model, torch.ones(64), executors=["aot_eager"], properties=["replay"]).ok
    assert model.pair.a.tolist() == [1] * 4


def test_an_append_that_is_lost_is_missing_and_not_frozen():
    noises = []

    def fn(x):
        noises.append(torch.rand_like(x))
        return F.dropout(x)

    def forgetful(fn):
        return lambda *args, **kwargs: (fn(*args, **kwargs), noises.clear())[0]

    executor = rngparity.Executor("forgetful", forgetful, matches_eager=True)
    report = check(fn, properties=["fresh", "values"], executor=executor)
    assert report.status("forgetful", "fresh") == "inconclusive"
    assert [finding.property for finding in report.findings] == ["values"]
    assert str(report).count("stored noises[-1] is missing, so") == 1
