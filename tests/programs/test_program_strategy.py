import sys
from pathlib import Path

import hypothesis
import pytest
import torch

from rngparity.core.errors import UsageError
from rngparity.programs import Input, Program, Step
from rngparity.programs.evaluation import eager_stream, evaluate
from rngparity.programs.inputs import LAYOUTS
from rngparity.programs.ops import DTYPES, OPS
from rngparity.programs.tameness import is_tame
from rngparity.strategies import basic_programs, programs

sys.path.insert(0, str(Path(__file__).parent))
from given_streams import examples, is_given_by, run_on_streams

QUICK = hypothesis.settings(
    max_examples=100,
    deadline=None,
    database=None,
    derandomize=True,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)


@pytest.fixture(scope="module")
def many():
    return examples(programs(), 150)


def ops_of(program):
    return {step.op for step in program.steps}


def shares_a_draw(program):
    return any(sum(draw in step.operands for step in program.steps) > 1 for draw in program.draws)


def writes_through_a_view(program):
    return any(program.numbered_steps[write].arguments[0] != program.bases[write] for write in program.writes)


FEATURES = {
    "unused_draws": lambda program: program.draws != program.live_draws,
    "shared_draws": shares_a_draw,
    "checkpoints": lambda program: any(step.checkpointed for step in program.steps),
    "graph_breaks": lambda program: any(step.after_break for step in program.steps),
    "requires_grad": lambda program: program.requires_grad,
}


def test_each_runs_forward_and_backward_with_the_types_that_it_states(many):
    for program in many:
        trained = program.requiring_grad(range(len(program.inputs)))
        with torch.random.fork_rng(devices=[]):
            outputs = trained.fn(*trained.args)
            roots = [output.double().sum() for output in outputs if output.requires_grad]
            torch.autograd.backward(roots)
        types = [(tuple(each.shape), str(each.dtype).removeprefix("torch.")) for each in outputs]
        assert types == [program.types[value][:2] for value in program.outputs]


def test_evaluation_on_eagers_streams_is_the_function(many):
    for program in many:
        steps = program.numbered_steps
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            expected = program.fn(*program.args)
            torch.default_generator.manual_seed(0)
            streams = {
                d: eager_stream(steps[d], program.types[steps[d].arguments[0]].ones()) for d in program.draws
            }
        is_narrow = any(each.dtype.endswith("16") for each in program.types)  # dropout rounds its scale first
        tolerance = 0.2 if is_narrow else 1e-4
        observed = evaluate(program, program.args, streams)
        torch.testing.assert_close(observed, expected, rtol=tolerance, atol=tolerance)


def test_on_other_streams_than_the_samples_a_changed_draw_still_shows(many):
    for seed, program in enumerate(many):
        offsets = list(range(len(program.draws)))
        outputs = run_on_streams(program, seed, offsets)
        assert all(output.abs().max() < 500 for output in outputs), program
        for rank, draw in enumerate(program.draws):
            is_unnoticed = is_given_by(program, seed, [*offsets[:rank], 99, *offsets[rank + 1 :]], outputs)
            assert is_unnoticed == (draw not in program.live), (program, draw)


def test_the_examples_are_varied(many):
    def share(holds):
        return sum(map(holds, many)) / len(many)

    inputs = [given for program in many for given in program.inputs]
    assert set().union(*map(ops_of, many)) == set(OPS)
    assert {given.dtype for given in inputs} == set(DTYPES)
    assert {given.layout for given in inputs} == set(LAYOUTS)
    assert {len(program.draws) for program in many} == set(range(2, 9))
    assert all(share(holds) > 0.1 for holds in FEATURES.values())
    assert share(lambda program: list(program.outputs) != sorted(program.outputs)) > 0.2
    assert share(lambda program: len({given.requires_grad for given in program.inputs}) == 2) > 0.05
    assert share(writes_through_a_view) > 0.03


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_can_be_turned_off(feature):
    assert not any(map(FEATURES[feature], examples(programs(**{feature: False}), 20)))


@pytest.mark.parametrize(
    ("options", "holds"),
    [
        ({"max_draws": 3, "max_ops": 4}, lambda p: len(p.draws) <= 3 and len(p.steps) - len(p.draws) <= 4),
        ({"max_outputs": 1}, lambda p: len(p.outputs) == 1),
        (
            {"ops": ["normal", "sub", "alias"]},
            lambda p: not ops_of(p) & {"uniform", "mul", "inner_sum", "add_"},
        ),
        ({"without": ["write", "dropout"]}, lambda p: not p.writes and "dropout" not in ops_of(p)),
        ({"dtypes": [torch.bfloat16]}, lambda p: {each.dtype for each in p.types} == {"bfloat16"}),
        ({"shapes": [(7, 5)]}, lambda p: p.inputs[0].shape == (7, 5)),
        ({"layouts": ["channels_last"]}, lambda p: p.inputs[0].layout == "channels_last"),
        ({"requires_grad": True}, lambda p: all(given.requires_grad for given in p.inputs)),
    ],
)
def test_a_restriction_holds_and_two_draws_are_live(options, holds):
    for program in examples(programs(**options), 12):
        assert holds(program) and len(program.live_draws) >= 2, program


def test_basic_programs_are_float32_pointwise_ops_and_reductions():
    for program in examples(basic_programs(), 30):
        assert all(given == Input(given.shape) for given in program.inputs)
        assert not any(FEATURES[name](program) for name in ("checkpoints", "graph_breaks"))
        assert {OPS[op].role for op in ops_of(program)} <= {
            "noise",
            "mask",
            "unary",
            "binary",
            "reduction",
            "boundary",
        }


def test_generating_is_repeatable_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    first = examples(programs(), 5, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    with torch.random.fork_rng(devices=[]):
        torch.rand(1)
        assert examples(programs(), 5, seed=1) == first != examples(programs(), 5, seed=2)


@pytest.mark.rest
def test_hypothesis_shrinks_to_two_draws_and_what_the_fault_needs():
    program = hypothesis.find(programs(), lambda p: {"inner_sum", "outer_sum"} <= ops_of(p), settings=QUICK)
    assert len(program.steps) <= 6 and len(program.draws) == 2
    assert program.inputs == (Input((8, 16)),)


def test_a_failure_report_shows_the_source():
    @QUICK
    @hypothesis.given(programs())
    def always_fails(program):
        raise ArithmeticError

    with pytest.raises(ArithmeticError) as raised:
        always_fails()
    report = "\n".join(raised.value.__notes__)
    assert "Program((Input((8, 16)),)" in report and "v1 = torch.rand_like(x0)" in report


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([Step("add", (0, 1)), Step("sub", (2, 1))], id="cancelled"),
        pytest.param([Step("scale", (1,), 40.0), Step("mul", (2, 2))], id="large"),
        pytest.param([Step("outer_sum", (1,)), Step("tanh", (2,))], id="saturated"),
        pytest.param([Step("scale", (1,), 0.1), Step("cast", (2,), "bfloat16")], id="lost in rounding"),
    ],
)
def test_an_untame_step_is_recognised(steps):
    program = Program([(8, 16)], [Step("uniform", (0,)), *steps], [3])
    assert [is_tame(program.returning([value])) for value in (1, 2, 3)] == [True, True, False]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_draws": 1}, "max_draws must be an integer of at least 2"),
        ({"max_ops": 2.5}, "max_ops must be an integer"),
        ({"ops": ["uniform", "cos"]}, r"unknown ops \['cos'\]"),
        ({"ops": ["add"]}, "must hold a draw"),
        ({"without": ["binary"]}, "and a binary op"),
        ({"dtypes": [torch.int32]}, r"unknown dtypes \['int32'\]"),
        ({"layouts": []}, "layouts is empty"),
        ({"shapes": (8, 16)}, "a list of shapes"),
        ({"shapes": [(2, 2)]}, "too small"),
        ({"shapes": [(8, 8)], "layouts": ["channels_last"]}, "none of the shapes"),
    ],
)
def test_misuse_is_refused_at_once(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        programs(**options)
