import sys
from pathlib import Path

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from rngparity.errors import UsageError
from rngparity.programs import Step
from rngparity.programs.form import example_inputs
from rngparity.programs.ops import OPS
from rngparity.programs.tameness import Sample, sample_step
from rngparity.strategies import programs

sys.path.insert(0, str(Path(__file__).parent))
from given_streams import philox, run_on_streams
from survey_cuts import examples

QUICK = hypothesis.settings(
    max_examples=100,
    deadline=None,
    database=None,
    derandomize=True,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)


@pytest.fixture(scope="module")
def many():
    return examples(200)


def test_the_oracle_is_philox():
    assert philox(0, 0, [0])[0].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox(2**64 - 1, 2**64 - 1, [2**64 - 1])[0].tolist()[0] == 0x408F276D


def test_on_other_streams_than_the_samples_numbers_are_moderate_and_live_draws_visible(many):
    for seed, program in enumerate(many):
        offsets = list(range(len(program.draws)))
        outputs = run_on_streams(program, seed, offsets)
        assert [output.shape for output in outputs] == [program.shapes[value] for value in program.outputs]
        assert all(output.abs().max() < 500 for output in outputs), program
        for rank, draw in enumerate(program.draws):
            other = run_on_streams(program, seed, [*offsets[:rank], 99, *offsets[rank + 1 :]])
            change = max(((a - b).abs() / (1 + a.abs())).max() for a, b in zip(outputs, other, strict=True))
            assert change > 0.005 if draw in program.live_draws else change == 0, (program, draw)


def test_the_examples_are_varied(many):
    def share(holds):
        return sum(map(holds, many)) / len(many)

    def shares_a_draw(program):
        return any(sum(draw in step.operands for step in program.steps) > 1 for draw in program.draws)

    def broadcasts(program):
        return any(len({program.shapes[value] for value in step.operands}) > 1 for step in program.steps)

    assert {step.op for program in many for step in program.steps} == set(OPS)
    assert len({program.inputs[0] for program in many}) == 3
    assert share(lambda program: len(program.outputs) > 1) > 0.7
    assert share(lambda program: list(program.outputs) != sorted(program.outputs)) > 0.2
    assert share(lambda program: program.draws != program.live_draws) > 0.1
    assert share(shares_a_draw) > 0.1
    assert share(broadcasts) > 0.1


@QUICK
@hypothesis.given(st.data(), st.integers(2, 8), st.integers(2, 12), st.sets(st.sampled_from(list(OPS))))
def test_limits_hold_and_two_draws_are_live(data, max_draws, max_ops, ops):
    ops |= {data.draw(st.sampled_from(names)) for names in (["uniform", "normal", "dropout"], ["mul", "sub"])}
    program = data.draw(programs(max_draws=max_draws, max_ops=max_ops, ops=ops))
    assert 2 <= len(program.live_draws) <= len(program.draws) <= max_draws
    assert len(program.steps) - len(program.draws) <= max_ops
    assert {step.op for step in program.steps} <= ops


def test_generating_is_repeatable_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    first = examples(10)
    assert torch.equal(torch.get_rng_state(), state)
    with torch.random.fork_rng(devices=[]):
        torch.rand(1)
        assert examples(10) == first


@pytest.mark.parametrize(
    ("wanted", "most_steps"), [({"inner_sum", "outer_sum"}, 6), ({"normal", "boundary"}, 5)]
)
def test_it_shrinks_to_two_draws_and_what_the_fault_needs(wanted, most_steps):
    program = hypothesis.find(programs(), lambda p: wanted <= {step.op for step in p.steps}, settings=QUICK)
    assert len(program.steps) <= most_steps and len(program.draws) == 2
    assert program.inputs == ((8, 16),)


def test_a_failure_report_shows_the_source():
    @QUICK
    @hypothesis.given(programs())
    def always_fails(program):
        raise ArithmeticError

    with pytest.raises(ArithmeticError) as raised:
        always_fails()
    report = "\n".join(raised.value.__notes__)
    assert "Program(inputs=((8, 16),)" in report and "v1 = torch.rand_like(x0)" in report


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([Step("add", (0, 1)), Step("sub", (2, 1))], id="cancelled"),
        pytest.param([Step("scale", (1,), 40.0), Step("mul", (2, 2))], id="large"),
        pytest.param([Step("outer_sum", (1,)), Step("tanh", (2,))], id="saturated"),
    ],
)
def test_an_untame_step_is_recognised(steps):
    samples = [Sample(*example_inputs([(8, 16)]))]
    for step in Step("uniform", (0,)), *steps:
        samples.append(sample_step(step, samples))
    assert [sample.is_tame() for sample in samples] == [True, True, True, False]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_draws": 1}, "max_draws must be an integer of at least 2"),
        ({"max_ops": 2.5}, "max_ops must be an integer"),
        ({"ops": ["uniform", "cos"]}, r"unknown ops \['cos'\]"),
        ({"ops": ["add"]}, "must hold a draw"),
        ({"ops": ["uniform"]}, "and a binary op"),
    ],
)
def test_misuse_is_refused_at_once(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        programs(**options)
