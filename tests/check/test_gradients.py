"""The gradient is judged whatever backward draws, and the side that is wrong is blamed."""

import random
from functools import partial

import broken_executors as broken
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.utils.checkpoint import checkpoint

import rngparity

pytestmark = pytest.mark.sampled

X = torch.linspace(0.2, 1.2, 32).reshape(4, 8)


def check(fn, executor, properties=("backward", "values"), x=X):
    torch._dynamo.reset()
    return rngparity.check(fn, (x,), executors=[executor], properties=list(properties), try_mends=False)


def found(report):
    return [(finding.property, finding.cause) for finding in report.findings]


def scaling_gradients(factor):
    def run(fn, x):
        out = fn(x)
        return out.detach() + factor * (out - out.detach())

    return broken.around("scaling_gradients", run)


def running(other):
    """An executor that runs `other` in the place of the program."""
    return broken.around("running", lambda _, x: other(x))


honest, doubling = broken.around("honest", lambda fn, x: fn(x)), scaling_gradients(2)


def block(x):
    return F.dropout(x.sin(), 0.5).tanh()


def with_backward(forward, backward):
    """`backward` takes the cotangent and forward's input."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return lambda x: Custom.apply(x)


def gradient_of(fn, grad, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(fn(x), x, grad)[0]


def rerunning(fn):
    return with_backward(fn, partial(gradient_of, fn))


def noisy(noise):
    identity = with_backward(torch.clone, lambda grad, _: grad + noise(grad))
    return lambda x: block(identity(x))


def round_at_random(x):
    return (x * 4 + torch.rand_like(x)).floor() / 4


# ---- Noise that backward means to add ----


@pytest.mark.parametrize(
    "fn",
    [
        noisy(torch.randn_like),
        noisy(lambda grad: random.random()),
        noisy(lambda grad: F.dropout(grad, 0.5)),
        with_backward(round_at_random, lambda grad, _: round_at_random(grad)),
        lambda x: F.dropout(
            with_backward(torch.sin, lambda g, x: g * x.cos() * (torch.rand_like(g) < 0.5))(x)
        ),
    ],
    ids=["normal", "python", "dropout as in forward", "one helper for both passes", "a mask of its own"],
)
def test_noise_is_no_fault_and_hides_no_doubled_gradient(fn):
    assert check(fn, "eager").status("eager", "backward") == "pass"
    assert check(fn, honest).ok
    assert check(fn, doubling).status(doubling, "backward") == "fail"


def test_a_small_error_shows_under_noise_that_is_eagers():
    report = check(noisy(torch.randn_like), scaling_gradients(1.001))
    assert found(report) == [("backward", "miscompiled")]


def test_values_judges_the_gradient_where_only_backward_draws():
    fn = with_backward(torch.sin, lambda grad, x: grad * x.cos() + torch.randn_like(grad))
    assert check(fn, honest).ok
    assert found(check(fn, doubling)) == [("values", "miscompiled")]


def test_other_noise_is_inconclusive_unless_the_error_is_gross():
    def mirrored(grad):
        return torch.randn(8, 4).t() / 4

    fn = noisy(lambda grad: torch.randn_like(grad) / 4)
    executor = running(noisy(mirrored))
    assert check(fn, executor, ["backward"]).status(executor, "backward") == "inconclusive"
    executor = running(noisy(lambda grad: 2 * grad + mirrored(grad)))
    assert check(fn, executor, ["backward"]).status(executor, "backward") == "fail"


# ---- Reruns with other numbers ----


def unrestored(x, reentrant=False):
    for _ in range(2):
        x = checkpoint(block, x + 1, use_reentrant=reentrant, preserve_rng_state=False)
    return x


def uncheckpointed(x):
    return block(block(x + 1) + 1)


DROPOUT = nn.Dropout()
TORCHS_OWN = {
    "a module": DROPOUT,
    "its forward": DROPOUT.forward,
    "a stack": nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh(), nn.Dropout(), nn.Linear(8, 8)),
    "a function": F.dropout,
    "a builtin": partial(torch.dropout, p=0.5, train=True),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", TORCHS_OWN)
def test_a_checkpoint_of_code_with_no_line_of_the_programs(name, reentrant):
    def report(restores):
        options = {"use_reentrant": reentrant, "preserve_rng_state": restores}
        return check(lambda x: checkpoint(TORCHS_OWN[name], x + 1, **options), "eager", ["backward"])

    assert report(True).status("eager", "backward") == "pass"
    assert found(report(False)) == [("backward", "redrawn")]


def from_a_fixed_seed(grad, x):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1234)
        return gradient_of(block, grad, x)


def restoring_the_last_state(x):
    states = []

    def forward(x):
        states.append(torch.get_rng_state())
        return block(x)

    def backward(grad, x):
        torch.set_rng_state(states[-1])
        return gradient_of(block, grad, x)

    layer = with_backward(forward, backward)
    return layer(layer(x) + 1)


OWN_GENERATOR = torch.Generator()

REDRAWING = {
    "hand-written": rerunning(block),
    "unrestored": unrestored,
    "reentrant": partial(unrestored, reentrant=True),
    "fixed seed": with_backward(block, from_a_fixed_seed),
    "another block's state": restoring_the_last_state,
    "python": lambda x: checkpoint(lambda x: (x * random.random()).sin(), x, use_reentrant=True),
    "own generator": lambda x: checkpoint(
        lambda x: (x * torch.rand(4, 8, generator=OWN_GENERATOR)).sin(), x, use_reentrant=False
    ),
    "mask on another line": with_backward(
        lambda x: x * (torch.rand_like(x) < 0.5),
        lambda grad, _: grad * (torch.rand_like(grad) < 0.5),
    ),
    "dropout remade from uniforms": with_backward(
        lambda x: F.dropout(x, 0.25), lambda grad, _: grad * (torch.rand(32).view(4, 8) > 0.25) / 0.75
    ),
    "uniforms remade as a dropout": with_backward(
        lambda x: x * (torch.rand_like(x) > 0.25) / 0.75, lambda grad, _: F.dropout(grad, 0.25)
    ),
    "normals remade in place": with_backward(
        lambda x: x * torch.randn(4, 8), lambda grad, _: grad * torch.empty_like(grad).normal_()
    ),
}


@pytest.mark.parametrize("name", REDRAWING)
def test_a_rerun_with_other_numbers_is_the_programs_fault(name):
    (finding,) = check(REDRAWING[name], "eager").findings
    assert (finding.property, finding.cause) == ("backward", "redrawn")
    assert "the fault is the program's" in finding.details[0]
    assert finding.draws[0].index == 0


remade = with_backward(F.dropout, lambda grad, _: 2 * grad * (torch.rand_like(grad) > 0.5))
UNDECIDABLE = {
    "numpy": with_backward(
        F.dropout, lambda grad, _: 2 * grad * torch.from_numpy(np.random.rand(4, 8) < 0.5)
    ),
    "straight through": lambda x: remade(x + (x.round() - x).detach()),
    "in a step": lambda x: gradient_of(remade, x, x),
}


@pytest.mark.parametrize("name", UNDECIDABLE)
def test_a_mask_that_may_have_been_remade_is_inconclusive(name):
    assert check(UNDECIDABLE[name], "eager", ["backward"]).status("eager", "backward") == "inconclusive"


def test_one_lucky_slope_does_not_clear_a_remade_mask():
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(1))
    assert found(check(lambda x: remade(x).sin(), "eager", ["backward"], x)) == [("backward", "redrawn")]


def test_a_rerun_on_another_seeds_path_or_with_later_inputs_does_not_pass():
    def layer_drop(x):
        return x.cos() if torch.rand(()) < 0.3 else unrestored(x)

    def by_length(x):
        return unrestored(x) if len(x) > 4 else block(x)

    options = {"executors": ["eager"], "properties": ["backward"], "try_mends": False}
    assert found(rngparity.check(layer_drop, X, seed=3, **options)) == [("backward", "redrawn")]
    report = rngparity.check(by_length, lambda call: (X.repeat(1 + call, 1),), **options)
    assert report.status("eager", "backward") == "inconclusive" and "inputs of call 1" in str(report)


def test_accepting_the_programs_fault_does_not_hide_the_executors(tmp_path):
    path = tmp_path / "accepted.toml"
    for executor in honest, doubling:
        entry = f'executor = "{executor.name}"\nproperty = "backward"\ncause = "redrawn"\nreason = "known"'
        path.write_text(f"[[accepted]]\n{entry}")
        options = {"executors": [executor], "properties": ["backward"], "accepted": path, "try_mends": False}
        assert rngparity.check(unrestored, X, **options).ok == (executor is honest)


def test_only_the_draw_that_is_rerun_is_named():
    (finding,) = check(lambda x: rerunning(block)(block(x) + 1), "eager").findings
    assert [draw.index for draw in finding.draws] == [1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_restores_the_state_passes(reentrant):
    def fn(x):
        for _ in range(2):
            x = checkpoint(noisy(torch.randn_like), x + 1, use_reentrant=reentrant)
        return x

    assert check(fn, "eager").status("eager", "backward") == "pass"


def test_an_executor_that_is_right_where_eager_is_wrong_is_not_blamed():
    report = check(unrestored, running(uncheckpointed))
    assert report.ok and "the gradient is right, but eager's is not" in str(report)
    wrong = running(lambda x: uncheckpointed(2 * x - x.detach()))
    assert found(check(unrestored, wrong)) == [("backward", "unknown")]


def test_a_rerun_that_rewinds_misses_a_forward_with_numbers_of_its_own():
    def program(forward):
        def fn(x):
            state = torch.get_rng_state()

            def backward(grad, x):
                with torch.random.fork_rng(devices=[]):
                    torch.set_rng_state(state)
                    return gradient_of(with_unused_draw, grad, x)

            return with_backward(forward, backward)(x)

        return fn

    def with_unused_draw(x):
        torch.rand(3)
        return block(x)

    fn, dropping_it = program(with_unused_draw), running(program(block))
    assert check(fn, honest).ok
    assert found(check(fn, dropping_it, ["backward"])) == [("backward", "redrawn")]


def test_a_training_step_that_redraws_is_found():
    def step(fn, x):
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(fn(x).sum(), x)[0]

    assert check(partial(step, uncheckpointed), "eager").status("eager", "backward") == "pass"
    assert found(check(partial(step, unrestored), "eager")) == [("backward", "redrawn")]


def test_a_rerun_out_of_sight_is_inconclusive():
    generator = np.random.default_rng(0)
    fn = rerunning(lambda x: (x * generator.random()).sin())
    assert check(fn, "eager").status("eager", "backward") == "inconclusive"


# ---- Control flow ----

WEIGHT = nn.Parameter(torch.linspace(0.5, 1, 8))


def weighted(x):
    return block(x * WEIGHT)


CONTROL_FLOW = {
    "cond": lambda x: torch.cond(x.sum() > 0, weighted, lambda x: x.cos(), (x,)),
    "while_loop": lambda x: torch.while_loop(
        lambda i, h: i < 2, lambda i, h: (i + 1, weighted(h + 1)), (torch.tensor(0), x)
    )[1],
    "scan": lambda x: scan(lambda carry, row: (carry + 1, weighted(row)), torch.zeros(()), x)[1],
    "map": lambda x: map_rows(weighted, x),
}


def drops_what_forward_dropped(fn):
    """Plain torch: whether each element that the output lacks also lacks a gradient."""
    torch._dynamo.reset()
    x = X.clone().requires_grad_()
    out = fn(x)
    (grad,) = torch.autograd.grad(out.sum(), x)
    return not grad[out == 0].any()


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow_is_judged_as_plain_torch_shows_it(name):
    fn = CONTROL_FLOW[name]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        is_sound = drops_what_forward_dropped(torch.compile(fn, backend="aot_eager"))
    report = check(fn, "aot_eager")
    assert {draw.op for draw in report.draws} == {"dropout"}
    assert found(report) == ([] if is_sound else [("backward", "redrawn")])
    assert report.status("aot_eager", "backward") == ("pass" if is_sound else "fail")


def test_a_wrong_gradient_through_control_flow_is_found():
    def fn(x):
        return block(torch.cond(x.sum() > 0, lambda x: x * WEIGHT, lambda x: x.cos(), (x,)))

    assert check(fn, running(weighted)).ok
    assert not check(fn, running(lambda x: weighted(2 * x - x.detach()))).ok


# ---- Custom ops and sparse tensors ----


@torch.library.custom_op("gradient_tests::mask", mutates_args=())
def mask(x: torch.Tensor) -> torch.Tensor:
    return (torch.rand_like(x) < 0.5).to(x.dtype)


def masked(x):
    return (x * mask(x.detach())).tanh()


def test_a_custom_op_that_draws_is_looked_into():
    assert check(masked, honest, ["backward", "values", "distribution"]).ok
    assert check(masked, doubling, ["values"]).status(doubling, "values") == "fail"
    assert found(check(masked, broken.redrawing)) == [("backward", "redrawn")]
    assert found(check(rerunning(masked), "eager")) == [("backward", "redrawn")]


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_sparse_gradients_are_compared(p):
    model = nn.Sequential(nn.Embedding(10, 8, sparse=True), nn.Dropout(p))
    words = torch.tensor([1, 4, 4, 7])
    assert check(model, honest, x=words).ok
    assert check(model, scaling_gradients(1.01), x=words).findings


def test_a_sparse_output_has_a_gradient():
    def fn(x):
        return block(x).to_sparse()

    def doubled(x):
        return fn(2 * x - x.detach())

    assert check(fn, honest, ["backward"]).status(honest, "backward") == "pass"
    assert check(fn, running(doubled), ["backward"]).findings


def test_a_gradient_that_only_the_harness_cannot_get_is_inconclusive():
    def only_for_sums(grad, _):
        if grad.unique().numel() > 1:
            raise ValueError("the loss must be a sum")
        return grad

    def never(grad, _):
        raise NotImplementedError

    for backward, status in (only_for_sums, "inconclusive"), (never, "skipped"):
        fn = with_backward(block, backward)
        assert check(fn, "eager", ["backward"]).status("eager", "backward") == status
