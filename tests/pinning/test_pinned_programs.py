"""Pinned programs agree with eager, or with pinned eager: outputs, gradients and generator states."""

import known_cases
import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from awkward_programs import PROGRAMS
from pinning_tools import assert_alike, needing, outcome, standard

import rngparity
from rngparity import pin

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
