"""What users really pass. Each program is ok under a sound executor, and caught under a broken one."""

import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import rngparity

pytestmark = pytest.mark.sampled


def grid(*shape, dtype=torch.float32):
    shape = shape or (8, 12)
    return torch.linspace(1, 2, int(np.prod(shape))).reshape(shape).to(dtype)


@dataclasses.dataclass
class Result:
    loss: torch.Tensor
    extras: dict


def nested(batch, *, scale, flag=False):
    y = F.dropout(batch["x"][0], 0.2) * scale
    return Result(y.sum(), {"y": [y, None], "flag": flag, "name": "text"})


def mutating(x):
    x.mul_(torch.rand_like(x))
    return x + 1


def only_mutating(x):
    x.add_(torch.randn_like(x))


def noisy(x):
    return x * torch.rand_like(x)


def with_empty(x, empty):
    return noisy(x), noisy(empty)


def autocast_inside(x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.dropout(x @ x.t(), 0.25)


def broken_graph(x):
    y = F.dropout(x, 0.25)
    torch._dynamo.graph_break()
    return y * torch.rand_like(y)


def data_dependent(x):
    if torch.rand(()).item() < 0.5:
        return F.dropout(x, 0.25)
    return x * torch.rand_like(x) * torch.rand(12)


def checkpointed(reentrant):
    return lambda x: checkpoint(lambda t: F.dropout(t.sin(), 0.3).cos(), x, use_reentrant=reentrant)


def sampled(x):
    distributions = torch.distributions
    return distributions.Normal(x, 1.0).rsample() * distributions.Categorical(logits=x).sample()[:, None]


def attention(x):
    return F.scaled_dot_product_attention(x, x.cos(), x.sin(), dropout_p=0.3, is_causal=True)


def training_step():
    model = nn.Sequential(nn.Linear(12, 12), nn.Dropout(0.3), nn.Linear(12, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def with_buffers():
    return nn.Sequential(nn.Linear(12, 12), nn.Dropout(0.3), nn.BatchNorm1d(12))


def embedding():
    return nn.Sequential(nn.Embedding(10, 12), nn.Dropout(0.3))


PROGRAMS = {
    "nested": lambda: (nested, ({"x": [grid()]},), {"scale": grid(12), "flag": True}),
    "mutating": lambda: (mutating, grid()),
    "only mutating": lambda: (only_mutating, grid()),
    "sliced": lambda: (noisy, grid(8, 24)[:, ::2]),
    "expanded": lambda: (noisy, grid(1, 12).expand(8, 12)),
    "empty": lambda: (with_empty, (grid(), torch.ones(0, 3))),
    "scalar": lambda: (noisy, torch.tensor(2.0)),
    "no arguments": lambda: (lambda: torch.rand(8, 12) * 2, ()),
    "half": lambda: (noisy, grid(dtype=torch.float16)),
    "bfloat16": lambda: (lambda x: F.dropout(x, 0.1).softmax(-1), grid(dtype=torch.bfloat16)),
    "complex": lambda: (lambda x: x * torch.randn_like(x), grid(dtype=torch.complex64)),
    "not a leaf": lambda: (noisy, grid().requires_grad_() * 2),
    "autocast": lambda: (autocast_inside, grid()),
    "graph break": lambda: (broken_graph, grid()),
    "data-dependent": lambda: (data_dependent, grid()),
    "dynamic shapes": lambda: (noisy, lambda call: (grid(8 + call, 12),)),
    "checkpoint": lambda: (checkpointed(False), grid()),
    "reentrant checkpoint": lambda: (checkpointed(True), grid()),
    "distributions": lambda: (sampled, grid()),
    "attention": lambda: (attention, grid(2, 2, 8, 4)),
    "partial": lambda: (functools.partial(F.dropout, p=0.2), grid()),
    "method": lambda: (with_buffers().forward, grid()),
    "buffers": lambda: (with_buffers(), grid()),
    "integer inputs": lambda: (embedding(), torch.arange(8)),
    "training step": lambda: (training_step(), grid()),
}


def _rewinding(fn):
    def run(*args, **kwargs):
        with torch.random.fork_rng():
            return fn(*args, **kwargs)

    return run


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    with rngparity.guard(0):
        program = PROGRAMS[name]()
    sound = rngparity.check(*program, executors=["aot_eager"])
    if "does not support RNG ops in recompute regions" in str(sound):  # torch 2.16, without grad
        assert sound.status("aot_eager", "backward") == "pass" and not sound.findings, sound
    else:
        assert sound.ok, sound
        assert sound.status("aot_eager", "eager") == "pass"
    rewinding = rngparity.Executor("rewinding", _rewinding)
    assert rngparity.check(*program, executors=[rewinding], properties=["fresh"], try_mends=False).findings


def test_with_integer_inputs_grad_means_the_parameters():
    def compile(model):
        def run(ids):
            if any(parameter.requires_grad for parameter in model.parameters()):
                torch.rand(1)
            return model(ids)

        return run

    report = rngparity.check(embedding(), torch.arange(8), executors=[rngparity.Executor("mine", compile)])
    assert {finding.property for finding in report.findings} == {"requires_grad"}


@pytest.mark.rest
def test_hugging_face_outputs():
    hf = pytest.importorskip("transformers")
    config = hf.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=32, bos_token_id=0, eos_token_id=0)
    ids = torch.arange(16).view(2, 8)
    model, kwargs = hf.GPT2LMHeadModel(config).train(), {"input_ids": ids, "labels": ids}
    executors = [rngparity.Executor("honest", lambda f: f), rngparity.Executor("rewinding", _rewinding)]
    report = rngparity.check(
        model, (), kwargs, executors=executors, properties=["fresh", "outputs", "backward"]
    )
    assert [(f.executor, f.property) for f in report.findings] == [("rewinding", "fresh")], report
    assert report.status("honest", "backward") == report.status("honest", "outputs") == "pass"
    assert "output['loss'] repeats" in report.findings[0].message


@pytest.mark.parametrize("executor", ["aot_eager", "inductor"])
@pytest.mark.parametrize(("budget", "status"), [(1.0, "pass"), (0.0, "fail")])
def test_a_step_that_runs_backward_itself(executor, budget, status):
    weight = nn.Parameter(grid())

    def step(x):
        loss = F.dropout(weight * x, 0.5).sin().sum()
        loss.backward()
        return loss.detach()

    # With no memory to save the mask in, the partitioner draws it again.
    with torch._functorch.config.patch(activation_memory_budget=budget):
        report = rngparity.check(step, grid(), executors=[executor], properties=["backward"])
    assert report.status(executor, "backward") == status, report
    assert weight.grad is None


def test_a_recomputation_inside_a_step_is_no_further_draw():
    def step(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(checkpointed(False)(x).sum(), x)

    assert [draw.op for draw in rngparity.draws(step, grid())] == ["dropout"]
    assert rngparity.check(step, grid(), executors=["aot_eager"], properties=["backward", "eager"]).ok


def test_the_callers_autocast_applies():
    model = nn.Sequential(nn.Linear(12, 12), nn.Dropout(0.3))
    with torch.autocast("cpu", torch.bfloat16):
        report = rngparity.check(model, grid(), executors=["aot_eager"])
    assert report.ok, report
    assert report.draws[0].dtype == torch.bfloat16


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_hides_nothing(mode):
    with mode():
        report = rngparity.check(noisy, grid(), executors=["aot_eager"])
    assert report.status("aot_eager", "backward") == "pass"


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: torch.Generator().manual_seed(1), lambda g: torch.rand(12, generator=g)),
        (lambda: random.Random(1), lambda g: g.random()),
        (lambda: np.random.default_rng(1), lambda g: torch.from_numpy(g.random(12))),
        (lambda: np.random.RandomState(1), lambda g: torch.from_numpy(g.rand(12))),
        (lambda: random, lambda g: g.gauss(0, 1)),
        (lambda: np.random, lambda g: torch.from_numpy(g.rand(12))),
    ],
    ids=["torch", "Random", "default_rng", "RandomState", "random", "numpy"],
)
def test_other_generators_are_held_to_eager_under_every_executor(make, draw):
    generator = make()

    def fn(x):
        return x * draw(generator)

    def skipping(program):
        return lambda x: (draw(generator), program(x))[1]

    executors = [rngparity.Executor("honest", lambda f: f), rngparity.Executor("skipping", skipping)]
    report = rngparity.check(fn, grid(), executors=executors, properties=["replay", "fresh", "eager"])
    assert [(f.executor, f.property) for f in report.findings] == [("skipping", "eager")], report
    assert report.status("honest", "eager") == report.status("honest", "fresh") == "pass"


def test_a_function_with_no_draws_says_so():
    report = rngparity.check(with_buffers().eval(), grid(), executors=["aot_eager"])
    assert "makes no random draws. The module is in eval mode." in str(report)
    assert report.status("aot_eager", "replay") == "skipped"


def test_randomness_that_cannot_be_seeded_is_no_finding():
    report = rngparity.check(
        lambda x: noisy(x) + random.SystemRandom().random(), grid(), executors=["dynamo"]
    )
    assert not report.findings
    assert report.status("dynamo", "replay") == "inconclusive"


def test_a_program_may_ask_for_the_grad_mode():
    def fn(x):
        return (noisy(x) if x.requires_grad else x * torch.randn_like(x)), tree_leaves(x)[0] * 2

    assert not rngparity.check(fn, grid(), executors=["dynamo"]).findings
