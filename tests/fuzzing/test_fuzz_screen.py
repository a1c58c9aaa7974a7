"""The fuzzer names each planted fault, and the script for it fails only while the fault is there."""

import pytest
import torch

from rngparity.backends.registry import BUILT_IN
from rngparity.core.evidence import Segment, is_recut
from rngparity.fuzzing.examining import examine
from rngparity.fuzzing.generating import ProgramSource, mixed_sizes
from rngparity.fuzzing.jobs import RunScript
from rngparity.fuzzing.scripts import scripts, with_heading
from rngparity.fuzzing.symptoms import FaultKey, signature
from rngparity.fuzzing.targets import parse
from rngparity.programs import Input, Program, Step

SEED = 7
PROGRAM = Program(
    [Input((8, 16), layout="transposed")],
    [
        Step("uniform", (0,)),
        Step("uniform", (0,)),
        Step("mul", (0, 1)),
        Step("tanh", (3,)),
        Step("dropout", (0,), 0.25),
        Step("add", (5, 2)),
        Step("inner_sum", (6,)),
    ],
    [4, 7],
)
TRAINED, FEWER = PROGRAM.requiring_grad([0]), PROGRAM.returning([7])


@pytest.fixture(autouse=True)
def generator_left_alone():
    with torch.random.fork_rng(devices=[]):
        yield


def planted(name):
    return parse(f"planted_executors:{name}")


def raised_by(target, script):
    failure = RunScript(target, script).run(lambda *_: None)
    return failure and failure.message


@pytest.mark.parametrize(
    ("name", "variants", "kinds"),
    [
        ("dropping", [PROGRAM, FEWER], [FaultKey("outputs", "dropped")]),
        ("dropping_unlike_eager", [FEWER], [FaultKey("eager", "dropped")]),
        ("merging", [PROGRAM], [FaultKey("independence", "merged", "uniform")]),
        ("reordering", [PROGRAM, TRAINED], [FaultKey("requires_grad", "reordered")]),
        ("row_major", [PROGRAM], [FaultKey("eager", "layout", "uniform")] * 2),
        ("own_masks", [PROGRAM], [FaultKey("eager", "algorithm", "dropout")]),
        ("redrawing", [TRAINED], [FaultKey("backward", "redrawn")]),
        ("miscompiling", [PROGRAM], [FaultKey("values", "miscompiled", "outputs")]),
        ("wrong_gradient", [TRAINED], [FaultKey("values", "miscompiled", "gradients")]),
        ("widening", [PROGRAM], [FaultKey("values", "miscompiled", "types")]),
        ("frozen", [PROGRAM], [FaultKey("fresh", "frozen")]),
        ("unseeded", [PROGRAM.returning([1])], [FaultKey("replay", "unknown")]),
        (
            "refusing",
            [PROGRAM],
            [FaultKey("any", "crashed", "NotImplementedError: no tanh of # raise SystemExit")],
        ),
    ],
)
def test_a_planted_fault_is_named_and_its_script_fails_because_of_it(name, variants, kinds):
    target = planted(name)
    symptoms = examine(target, variants, len(variants), SEED).symptoms
    assert [
        symptom.kind._replace(detail=symptom.kind.detail.partition(" (in ")[0]) for symptom in symptoms
    ] == kinds
    script = with_heading(next(scripts(target, symptoms[0], SEED)), symptoms[0].message)
    assert raised_by(target, script).startswith("NotImplemented" if name == "refusing" else "AssertionError")
    assert (
        raised_by(target, script.replace(f"planted_executors.{name}.", "planted_executors.honest.")) is None
    )


def test_a_merge_is_shown_without_returning_the_draws_too():
    target = planted("merging")
    (symptom,) = examine(target, [PROGRAM], 1, SEED).symptoms
    script = list(scripts(target, symptom, SEED))[-1]
    assert "s1 and s2, made of the same random numbers" in raised_by(target, script)
    assert raised_by(target, script.replace(".merging.", ".honest.")) is None


def test_a_trailing_draw_that_is_dropped_shows_in_the_generator():
    target, program = planted("dropping_unlike_eager"), Program(PROGRAM.inputs, PROGRAM.steps[:2], [1])
    (symptom,) = examine(target, [program], 1, SEED).symptoms
    assert symptom.kind == FaultKey("eager", "dropped")
    assert [bool(raised_by(target, script)) for script in scripts(target, symptom, SEED)] == [False, True]


def test_numbers_of_an_executors_own_are_no_fault():
    screening = examine(planted("own_numbers"), [PROGRAM, TRAINED], 2, SEED)
    assert screening.symptoms == [] and screening.contrasts == ["requires_grad"]


def test_code_that_was_not_compiled_gives_no_verdict():
    assert not examine(planted("uncompiled"), [PROGRAM, FEWER], 1, SEED).has_verdict(1)


def test_honest_runs_of_generated_programs_raise_no_alarm():
    source = ProgramSource(mixed_sizes(), 0, steer_to_cuts=False)
    for number in range(60):
        program = source.program(number)
        screening = examine(planted("honest"), [program], 1, number)
        assert (screening.symptoms, screening.decoded) == ([], len(program.live_draws)), program


@pytest.mark.needs("inductor")
@pytest.mark.slow
def test_inductors_own_numbers_are_decoded():
    draws = [Step("normal", (0,)), Step("bernoulli", (0,), 0.25)]
    program = Program(PROGRAM.inputs, [*PROGRAM.steps, *draws], [4, 7, 8, 9])
    screening = examine(parse("inductor"), [program], 1, SEED)
    assert (screening.symptoms, screening.decoded) == ([], 5)


def test_every_built_in_executor_has_a_script():
    unspelled = {name for name, row in BUILT_IN.items() if row.make(name).spelling is None}
    assert unspelled == {"nvfuser_direct", "export"}  # one is a fusion's own source, the other is run below
    (symptom,) = examine(planted("frozen"), [PROGRAM], 1, SEED).symptoms
    script = next(scripts(parse("export"), symptom, SEED))
    assert "rngparity.executor('export')" in script and raised_by(parse("export"), script) is None


@pytest.mark.parametrize(
    ("first", "second", "are_alike"),
    [
        ("KeyError: 'rand' (in f)", "KeyError: 'randn_1' (in f)", True),
        ("KeyError: 'rand' (in f)", "KeyError: 'rand' (in g)", False),
        ("Failed: backend='a' raised: E: bad T12 of [8, 16]", "E: bad T3 of [4]", True),
        ("ASSERT FAILED at /a/b.cpp:10, no", "ASSERT FAILED at /a/b.cpp:20, no", False),
    ],
)
def test_crashes_are_grouped_by_what_is_not_particular_to_a_program(first, second, are_alike):
    assert (signature(first) == signature(second)) == are_alike


INNER, OUTER = (Segment("reduction", 1, reductions=(kind,)) for kind in ("inner", "outer"))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([INNER, OUTER], [OUTER, INNER], True),
        ([INNER, OUTER], [INNER], True),
        ([INNER, Segment("expr_eval", 0)], [INNER], False),
        ([Segment("pointwise", 2)], [Segment("pointwise", 1)], False),
        ([Segment("pointwise", 2), INNER], [Segment("pointwise", 1), INNER], False),
        ([Segment("pointwise", 2), Segment("pointwise", 0)], [Segment("pointwise", 1)] * 2, True),
    ],
)
def test_what_counts_as_another_cut(first, second, expected):
    assert is_recut([first], [second]) == expected
