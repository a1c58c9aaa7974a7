"""Pinned programs agree with eager, or with pinned eager: outputs, gradients and generator states."""

from functools import partial

import known_cases
import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from awkward_programs import PROGRAMS
from pinning_tools import assert_alike, needing, outcome, standard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import rngparity
from rngparity import Executor, pin

pytestmark = [pytest.mark.sampled, pytest.mark.filterwarnings("ignore::UserWarning")]
both_streams = pytest.mark.parametrize("streams", ["eager", "philox"])

THUNDER_JIT = ("thunder", "thunder_compile")
NOT_TORCHS = {"python_random_scalar", "python_seed_inside", "python_instance_float"}
THUNDER_JIT_REFUSES = {
    *("uniform_into_strided_view", "seed_inside", "forked_draw", "private_generator"),
    *("numpy_noise", "shuffle_rows", "vmap_modes"),
}
THUNDERFX_CANNOT_RUN = {"checkpoints", "awkward_checkpoints", "per_sample_gradients"}
CRASH_UNPINNED_TOO = {("inductor", "composites", "philox"), ("thunderfx", "rejection_samplers", "eager")}
WRITES_ITS_INPUT = {"uniform_into_strided_view", "eval_dropout_alias"}


@both_streams
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    "executor", needing("aot_eager", "thunder", slow=("dynamo", "inductor", "thunderfx", "thunder_compile"))
)
def test_awkward_program(executor, name, streams):
    program = PROGRAMS[name]
    if (executor in THUNDER_JIT and not program.thunder) or (streams == "philox" and not program.philox):
        pytest.skip("outside what this executor or stream takes")
    if executor == "thunderfx" and name in THUNDERFX_CANNOT_RUN:
        pytest.skip("with no pin too, thunderfx stalls on it, or crashes and leaves torch.func active")
    if (executor, name, streams) in CRASH_UNPINNED_TOO and torch.__version__ < "2.11":
        with pytest.raises((AssertionError, RuntimeError)):
            outcome(rngparity.executor(executor).compile(program.fn), program.inputs(), grad=True)
        pytest.skip("it crashes this executor with no pin too")
    expected = outcome(standard(program.fn, streams), program.inputs(), grad=True)
    assert_alike(outcome(pin(program.fn, executor, streams), program.inputs(), grad=True), expected)


@both_streams
@pytest.mark.parametrize("executor", needing("dynamo", "inductor", "thunderfx", "thunder_compile"))
def test_the_other_executors_in_both_grad_modes(executor, streams):
    program = PROGRAMS["unused_and_reordered"]
    pinned = pin(program.fn, executor, streams)
    for grad in False, True:
        expected = outcome(standard(program.fn, streams), program.inputs(), grad)
        assert_alike(outcome(pinned, program.inputs(), grad), expected)


def contiguous_outputs(graph, _):
    return lambda *args: list(map(torch.enable_grad()(torch.Tensor.contiguous), graph(*args)))


@pytest.mark.parametrize(
    "executor",
    [Executor("packing", partial(torch.compile, backend=contiguous_outputs)), *needing("thunderfx")],
)
def test_a_draw_after_a_graph_break_gets_eagers_layout(executor):
    def fn(x):
        y, filled = x.t().sin(), torch.empty_like(x.t())
        torch._dynamo.graph_break()
        return F.dropout(y, 0.5), filled.random_(2, 9)

    x = torch.linspace(0.1, 1, 24).view(4, 6)
    assert_alike(outcome(pin(fn, executor, "eager"), (x,), grad=True), outcome(fn, (x,), grad=True))


def normed(x):
    return F.batch_norm(x[0].transpose(1, 2), None, None, training=True)


def in_channels_last(op):
    return lambda x: op(x.contiguous(memory_format=torch.channels_last))


FAKES_STRAY = {
    "batch_norm": normed,
    "then pointwise": lambda x: normed(x).relu_() * 2,
    "checkpointed": lambda x: checkpoint(normed, x, use_reentrant=False),
    "logsigmoid": lambda x: F.logsigmoid(x.transpose(1, 2)),
    "roll": in_channels_last(lambda x: x.roll(1, 1)),
    "sort": lambda x: x.transpose(1, 2).sort(1)[0],
}


@pytest.mark.parametrize("op", FAKES_STRAY.values(), ids=FAKES_STRAY)
@pytest.mark.parametrize("executor", needing("aot_eager", "thunder", slow=("inductor",)))
def test_a_draw_gets_the_layout_of_the_real_kernel_and_not_of_its_fake(executor, op):
    def whole(x):
        return F.dropout(op(x), 0.5)

    def broken(x):
        y = op(x)
        torch._dynamo.graph_break()
        return F.dropout(y, 0.5)

    x = torch.linspace(0.1, 9, 240).sin().view(2, 4, 5, 6)
    for fn in [whole] if executor == "thunder" else [whole, broken]:
        assert_alike(outcome(pin(fn, executor, "eager"), (x,)), outcome(fn, (x,)))


def attended_by_the_math_kernel(x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3)


@pytest.mark.parametrize(
    "op",
    [
        attended_by_the_math_kernel,
        lambda x: torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x.transpose(1, 2)),
        torch.autocast("cpu")(lambda x: F.linear(normed(x), x[0, 0, :, :5])),
    ],
    ids=["sdpa_kernel", "vmap", "autocast"],
)
def test_a_layout_that_depends_on_a_context_of_the_graph(op):
    def fn(x):
        return F.dropout(op(x), 0.5)

    x = torch.linspace(0.1, 9, 240).sin().view(2, 4, 5, 6)
    assert_alike(outcome(pin(fn, "aot_eager", "eager"), (x,)), outcome(fn, (x,)), 1e-2)


def test_an_output_that_is_laid_out_anew_keeps_its_gradient():
    def fn(x):
        with torch.enable_grad():
            y = x.t().sin()
            torch._dynamo.graph_break()
            return y * 2

    packing = Executor("packing", partial(torch.compile, backend=contiguous_outputs))
    x = torch.zeros(4, 6, requires_grad=True)
    with torch.no_grad():
        result = pin(fn, packing, "eager")(x)
    assert torch.autograd.grad(result.sum(), x)[0].eq(2).all()


def test_outputs_that_share_memory_keep_doing_so_and_warn_of_another_layout():
    def fn(x):
        y = x.t().sin()
        row = y[0]
        torch._dynamo.graph_break()
        row.zero_()
        return y

    def packed_with_its_view(graph, _):
        def run(*args):
            (y,) = (each.contiguous() for each in graph(*args) if each.dim() == 2)
            return [y if each.dim() == 2 else y[0] for each in graph(*args)]

        return run

    x = torch.linspace(0.1, 1, 24).view(4, 6)
    packing = Executor("packing", partial(torch.compile, backend=packed_with_its_view))
    with pytest.warns(UserWarning, match="another layout than eager's"):
        assert pin(fn, packing, "eager")(x).equal(fn(x))


def test_the_comparison_fails_without_pinning():
    program = PROGRAMS["unused_and_reordered"]
    with pytest.raises(AssertionError, match="not close"):
        unpinned = outcome(torch.compile(program.fn, backend="aot_eager"), program.inputs(), grad=True)
        assert_alike(unpinned, outcome(program.fn, program.inputs(), grad=True))


@pytest.mark.slow
@both_streams
@pytest.mark.parametrize("case", known_cases.CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("executor", needing("dynamo", "aot_eager", "inductor", "thunderfx", *THUNDER_JIT))
def test_known_case(executor, case, streams):
    if case.name in NOT_TORCHS or (executor in THUNDER_JIT and case.name in THUNDER_JIT_REFUSES):
        pytest.skip("its fault does not lie in torch's streams")
    pinned = pin(case.fn, executor, streams)
    if case.name == "bernoulli_bad_probability":
        with pytest.raises(RuntimeError, match=r"p_in >= 0|in \[0, 1\]"):
            pinned(*case.inputs(0))
        return
    with torch._functorch.config.patch(case.functorch_config):
        for call, grad in enumerate([False, case.name not in WRITES_ITS_INPUT]):
            expected = outcome(standard(case.fn, streams), case.inputs(call), grad)
            assert_alike(outcome(pinned, case.inputs(call), grad), expected)


MODELS = [
    "mlp",
    "checkpointed",
    "encoder_layer",
    "gpt2",
    "bert",
    "vae",
    "stochastic_depth",
    "gumbel",
    "lstm",
    "rrelu",
]
THUNDER_JIT_MODELS = {"mlp", "checkpointed", "encoder_layer", "gumbel", "rrelu"}


@pytest.mark.slow
@both_streams
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("executor", needing("aot_eager", "inductor", "thunder", "thunderfx"))
def test_real_model(executor, name, streams):
    pytest.importorskip("transformers"), pytest.importorskip("torchvision")
    import real_models

    if executor == "thunder" and name not in THUNDER_JIT_MODELS:
        pytest.skip("thunder.jit cannot trace it")
    model, args = real_models.build(name)
    parameters = list(model.parameters())
    expected = outcome(standard(model, streams), args, parameters=parameters)
    assert_alike(outcome(pin(model, executor, streams), args, parameters=parameters), expected, 1e-3)


@both_streams
@pytest.mark.parametrize("executor", needing("aot_eager", "thunder", slow=("inductor", "thunderfx")))
def test_new_shapes_and_layouts(executor, streams):
    def fn(x):
        return F.dropout(x * 2, 0.4) + torch.randn_like(x), torch.randint(x.shape[0], (9,))

    pinned = pin(fn, executor, streams)
    for rows, transposed in (5, False), (7, False), (9, False), (9, True), (6, True):
        x = known_cases.ramp(6, rows).t() if transposed else known_cases.ramp(rows, 6)
        assert_alike(outcome(pinned, (x,)), outcome(standard(fn, streams), (x,)))


@pytest.mark.parametrize("executor", needing("aot_eager", "inductor", "thunder"))
def test_eagers_draws_are_bit_for_bit(executor):
    def fn(x):
        return torch.randn_like(x.t()), F.dropout(x, 0.1), torch.bernoulli(x / 2)

    actual, expected = (outcome(f, known_cases.grid()) for f in (pin(fn, executor), fn))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
