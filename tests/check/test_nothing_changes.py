"""Whatever happens, the caller's state is afterwards what it was."""

import copy
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter

import rngparity


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.frozen, self.norm = nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.frozen.requires_grad_(False)
        self.generator = torch.Generator().manual_seed(3)
        self.last = None

    def forward(self, x):
        x.add_(1)
        self.last = self.norm(F.dropout(self.frozen(self.linear(x)), 0.3))
        return self.last + torch.rand(6, generator=self.generator)


def snapshot(model, x):
    return copy.deepcopy(
        {
            "state": model.state_dict(),
            "grads": {name: p.grad for name, p in model.named_parameters() if p.grad is not None},
            "flags": [p.requires_grad for p in (*model.parameters(), x)]
            + [model.training, model.last is None],
            "x": x,
            "generators": [model.generator.get_state(), torch.get_rng_state(), np.random.get_state()[1]],
            "python": random.getstate()[1],
            "modes": [torch.is_grad_enabled(), torch._C._len_torch_dispatch_stack()],
        }
    )


def raising(error, on_call):
    calls = []

    def compile(fn):
        def run(*args):
            calls.append(fn(*args))
            if len(calls) == on_call:
                raise error
            return calls[-1]

        return run

    return rngparity.Executor("raising", compile)


@pytest.fixture
def unchanged():
    model, x = Stateful(), torch.randn(8, 6)
    model.linear.weight.grad = grad = torch.ones(6, 6)
    parameters, before = list(model.parameters()), snapshot(model, x)
    yield model, x
    torch.testing.assert_close(snapshot(model, x), before, rtol=0, atol=0)
    assert model.linear.weight.grad is grad
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_after_a_check(unchanged):
    report = rngparity.check(*unchanged, executors=["eager", "aot_eager"])
    assert report.ok, report


def test_after_draws(unchanged):
    assert [draw.generator for draw in rngparity.draws(*unchanged)] == ["torch", "private"]


def test_when_the_model_is_reached_through_a_closure(unchanged):
    model, x = unchanged
    assert (
        rngparity.check(lambda x: model(x).sum(), x, executors=["eager"]).status("eager", "replay") == "pass"
    )


def test_after_a_crash(unchanged):
    report = rngparity.check(*unchanged, executors=[raising(RuntimeError("late"), 2)])
    assert report.status("raising", "replay") == "error"


@pytest.mark.parametrize("on_call", [1, 9, 30])
def test_after_an_interrupt(unchanged, on_call):
    with pytest.raises(KeyboardInterrupt):
        rngparity.check(*unchanged, executors=[raising(KeyboardInterrupt(), on_call)])


def test_after_an_interrupt_in_the_first_eager_run(unchanged):
    model, x = unchanged

    def interrupted(x):
        model(x)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rngparity.check(interrupted, x, executors=["eager"])


def test_a_pending_backward_pass_still_runs():
    model, x = Stateful(), torch.randn(8, 6)
    loss = model(x.clone()).square().sum()
    expected = torch.autograd.grad(loss, model.linear.weight, retain_graph=True)
    rngparity.check(model, x, executors=["eager"])
    torch.testing.assert_close(torch.autograd.grad(loss, model.linear.weight), expected, rtol=0, atol=0)


def test_the_callers_compile_cache_is_neither_reset_nor_used_up():
    def inner(x):
        y = F.dropout(x, 0.5)
        torch._dynamo.graph_break()
        return y * torch.rand_like(y)

    def fn(x):
        return inner(x) + 1

    counter, x = CompileCounter(), torch.ones(8, 12)
    compiled = torch.compile(fn, backend=counter, dynamic=False)
    compiled(x)
    graphs = counter.frame_count
    for _ in range(2):
        assert rngparity.check(fn, x, executors=["dynamo", "aot_eager"], properties=["outputs"]).ok
    compiled(x)
    assert counter.frame_count == graphs
    compiled(torch.ones(3))
    assert counter.frame_count == 2 * graphs


def test_a_used_up_recompile_limit_is_no_obstacle():
    def fn(x):
        return F.dropout(x, 0.5)

    for _ in range(torch._dynamo.config.recompile_limit + 1):
        torch.compile(fn, backend=lambda graph, _: graph.forward)(torch.ones(4))
    assert rngparity.check(fn, torch.ones(8, 12), executors=["dynamo"], properties=["replay"]).ok


@pytest.mark.parametrize(
    "setting",
    [lambda: torch.compiler.set_stance("force_eager"), lambda: torch._dynamo.config.patch(disable=True)],
    ids=["stance", "disabled"],
)
def test_a_silent_fall_back_to_eager_is_never_a_pass(setting):
    with setting():
        report = rngparity.check(lambda x: F.dropout(x, 0.5), torch.ones(8, 12), executors=["aot_eager"])
    assert {o.status for o in report.executors["aot_eager"].outcomes.values()} == {"inconclusive", "skipped"}


def test_a_backend_error_that_dynamo_suppresses_is_never_a_pass():
    def refuse(graph, inputs):
        raise NotImplementedError

    with (
        torch._dynamo.config.patch(suppress_errors=True),
        torch._inductor.config.patch(
            pre_grad_custom_pass=lambda graph: refuse(graph, ()), fx_graph_cache=False
        ),
    ):
        report = rngparity.check(F.dropout, torch.ones(8, 12), executors=["inductor"], properties=["replay"])
    assert report.status("inductor", "replay") == "inconclusive"


def test_checks_in_several_threads_do_not_disturb_each_other():
    def noisy(x):
        first = torch.rand_like(x)
        time.sleep(0.002)  # so that the other thread runs
        return first * torch.rand_like(x)

    def verdict(seed):
        honest = rngparity.Executor("honest", lambda fn: lambda x: fn(x), matches_eager=True)
        return rngparity.check(
            noisy, torch.ones(8), executors=[honest], properties=["replay", "eager"], seed=seed
        )

    before = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(verdict, range(4)))
    assert [report.findings for report in reports if not report.ok] == []
    assert torch.get_rng_state().equal(before)
