"""A program that its user has compiled or pinned is checked as it is, and bypassed by other executors."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import rngparity
from rngparity.backends.registry import default_names

pytestmark = pytest.mark.sampled

X = torch.linspace(1, 2, 256).view(16, 16)


def check(fn, *properties, executors=("as_compiled",), **options):
    return rngparity.check(fn, X, executors=executors, properties=properties, try_mends=False, **options)


def freezing(graph, _):
    def run(*args):
        with torch.random.fork_rng():
            torch.manual_seed(7)
            return graph(*args)

    return run


class Block(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5)


class BrokenBlock(nn.Module):
    def forward(self, x):
        x = F.dropout(x, 0.25)
        torch._dynamo.graph_break()
        return F.dropout(x, 0.25)


def in_place(backend, block=Block):
    model = nn.Sequential(block(), block())
    for each in model:
        each.compile(backend=backend)
    return model


def decorated(backend):
    inner = torch.compile(lambda x: F.dropout(x, 0.5), backend=backend)
    return lambda x: inner(x) + 1


SPELLINGS = {
    "in place": in_place,
    "graph break": lambda backend: in_place(backend, BrokenBlock),
    "wrapped blocks": lambda backend: nn.Sequential(nn.Tanh(), torch.compile(Block(), backend=backend)),
    "whole": lambda backend: torch.compile(nn.Sequential(nn.Tanh(), nn.Dropout()), backend=backend),
    "decorated": decorated,
}


@pytest.fixture(autouse=True)
def empty_caches():
    torch._dynamo.reset()


@pytest.mark.parametrize("make", SPELLINGS.values(), ids=SPELLINGS)
def test_a_fault_shows_as_compiled_only_and_the_model_stays_compiled(make):
    model = make(freezing)
    model(X)
    report = check(model, "fresh", executors=["as_compiled", "eager", "dynamo"])
    assert [report.status(name, "fresh") for name in report.executors] == ["fail", "pass", "pass"]
    assert "(torch.compile with freezing) was bypassed under eager, dynamo." in report.notes[0]
    assert model(X).equal(model(X))


def test_an_honest_model_passes_and_keeps_its_cache():
    graphs = []
    model = in_place(lambda graph, _: graphs.append(graph) or graph)
    model(X)
    report = check(model, "replay", "outputs", "distribution", "backward", "values")
    assert report.ok and not report.notes, report
    compiled = len(graphs)
    model(X)
    assert len(graphs) == compiled
    model(torch.ones(3))
    assert len(graphs) == compiled + 1


def test_it_is_held_to_eager_if_its_backend_is():
    def unused_draw(x):
        torch.rand_like(x)
        return x * torch.rand_like(x)

    (finding,) = check(torch.compile(unused_draw, backend="aot_eager"), "eager").findings
    assert finding.cause == "dropped"
    assert check(decorated(freezing), "eager").status("as_compiled", "eager") == "skipped"


@pytest.mark.parametrize(
    "make",
    [
        Block,
        lambda: rngparity.pin(Block(), "eager"),
        lambda: lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (F.dropout(x),)),
    ],
    ids=["plain", "pinned to eager", "cond"],
)
def test_with_nothing_compiled_it_is_inconclusive(make):
    assert check(make(), "replay", "fresh", "independence").statuses_that_count == {"inconclusive"}


def test_with_compilation_switched_off_it_is_inconclusive():
    with torch.compiler.set_stance("force_eager"):
        assert check(in_place("eager"), "replay").status("as_compiled", "replay") == "inconclusive"


def test_a_checkpoint_recomputes_a_part_as_forward_ran_it():
    block = rngparity.pin(Block(), "dynamo", "philox")

    def fn(x):
        return checkpoint(lambda x: block(x).sin(), x, use_reentrant=False)

    report = check(fn, "backward", executors=["eager", "as_compiled"])
    assert report.ok, report


@pytest.mark.parametrize("streams", ["eager", "philox"])
def test_pinned_blocks(streams):
    model = nn.Sequential(*(rngparity.pin(Block(), "aot_eager", streams) for _ in range(2)))
    with rngparity.guard(0):
        before = model(X)
    report = check(model, "eager", "values", executors=["as_compiled", "dynamo"])
    assert report.statuses_that_count == {"pass"}, report
    assert "(rngparity.pin with aot_eager) was bypassed under dynamo." in report.notes[0]
    with rngparity.guard(0):
        assert model(X).equal(before)


def test_a_pin_that_has_other_numbers_fails():
    def backend(graph, _):
        return lambda *args: [out.flip(0) for out in graph(*args)]

    flipping = rngparity.Executor("flipping", lambda fn: torch.compile(fn, backend=backend))
    assert check(rngparity.pin(Block(), flipping, "philox"), "eager").status("as_compiled", "eager") == "fail"


@pytest.mark.parametrize("streams", ["eager", "philox"])
def test_draws_sees_through_a_pin(streams):
    model = nn.Sequential(Block(), Block())
    assert rngparity.draws(rngparity.pin(model, "aot_eager", streams), X) == rngparity.draws(model, X) != []


@pytest.mark.needs("thunder")
def test_thunder():
    import thunder

    def fn(x):
        return F.dropout(x, 0.5) * random.random()

    jitted = thunder.jit(fn, executors=[])
    assert rngparity.draws(jitted, X) == rngparity.draws(fn, X)
    report = check(lambda x: jitted(x), "fresh", executors=["as_compiled", "eager"])
    assert [report.status(name, "fresh") for name in report.executors] == ["fail", "pass"]
    assert check(rngparity.pin(Block(), "thunder"), "eager", "values").ok


def test_a_part_that_pickling_drops_is_never_a_pass():
    report = check(in_place(freezing), "fresh", timeout=120)
    assert report.status("as_compiled", "fresh") == "inconclusive" and "without a timeout" in str(report)


def test_it_runs_only_when_named_and_cannot_be_pinned():
    assert "as_compiled" not in (*default_names(), *rngparity.available_executors())
    with pytest.raises(rngparity.UsageError, match="cannot be pinned"):
        check(in_place("eager"), "replay", pin="philox")
    with pytest.raises(rngparity.UsageError, match="cannot be pinned"):
        rngparity.pin(Block(), "as_compiled")


def test_a_part_that_only_backward_calls_is_checked_and_stays_compiled():
    @torch.compile(backend=lambda module, _: lambda *args: [2 * out for out in module(*args)])
    def doubled_slope(x, grad):
        return grad * x.cos()

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.compile(lambda x: x.sin(), backend="eager")(x)

        @staticmethod
        def backward(ctx, grad):
            return doubled_slope(*ctx.saved_tensors, grad)

    x = torch.linspace(0, 1, 96).view(8, 12)
    report = rngparity.check(
        lambda x: torch.nn.functional.dropout(Sine.apply(x)),
        x,
        executors=["as_compiled"],
        properties=["backward"],
    )
    assert report.status("as_compiled", "backward") == "fail"
    assert doubled_slope(x, x).equal(2 * x * x.cos())
