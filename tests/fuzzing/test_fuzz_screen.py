"""The fuzzer names each planted fault, and the script for it fails only while the fault is there."""

from dataclasses import replace

import pytest
import torch

import rngparity
from rngparity.backends.registry import BUILT_IN
from rngparity.backends.stream_models import INDUCTOR_STREAMS, TORCH_STREAMS
from rngparity.core.errors import HarnessError
from rngparity.core.evidence import Segment, is_recut
from rngparity.diagnosis.schedules import Schedule, nearest_schedule
from rngparity.fuzzing.examining import examine
from rngparity.fuzzing.generating import ProgramSource, mixed_sizes
from rngparity.fuzzing.jobs import RunScript
from rngparity.fuzzing.screening import StreamDecoder
from rngparity.fuzzing.scripts import scripts, with_heading
from rngparity.fuzzing.symptoms import FaultKey, signature
from rngparity.fuzzing.targets import parse
from rngparity.programs import Input, Program, Step
from rngparity.programs.evaluation import evaluate
from rngparity.properties import PROPERTIES
from rngparity.running.reference import reference_for
from rngparity.running.trial import Trial
from rngparity.running.variants import Grad
from rngparity.strategies import programs

pytestmark = pytest.mark.sampled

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


@pytest.mark.parametrize(
    ("name", "variants", "expected"),
    [
        ("honest", [PROGRAM, FEWER, TRAINED], set()),
        ("own_numbers", [PROGRAM, FEWER, TRAINED], set()),
        ("dropping", [PROGRAM, FEWER], {("outputs", "dropped")}),
        ("dropping_unlike_eager", [FEWER], {("eager", "dropped")}),
        ("merging", [PROGRAM], {("independence", "merged")}),
        ("reordering", [PROGRAM, TRAINED], {("requires_grad", "reordered")}),
        ("row_major", [PROGRAM], {("eager", "layout")}),
        ("own_masks", [PROGRAM], {("eager", "algorithm")}),
        ("redrawing", [TRAINED], {("backward", "redrawn")}),
        ("miscompiling", [PROGRAM], {("values", "miscompiled")}),
        ("wrong_gradient", [TRAINED], {("values", "miscompiled")}),
        ("widening", [PROGRAM], {("values", "miscompiled")}),
        ("frozen", [PROGRAM], {("fresh", "frozen")}),
        ("cached_mask", [PROGRAM], {("fresh", "frozen")}),
        ("constant_mask", [PROGRAM], {("fresh", "frozen")}),
        ("unseeded", [PROGRAM.returning([1])], {("replay", "unknown")}),
    ],
)
def test_check_and_the_fuzzer_name_the_same_property_and_cause(name, variants, expected):
    target, program = planted(name), variants[0]
    symptoms = examine(target, variants, len(variants), SEED).symptoms
    assert {symptom.kind[:2] for symptom in symptoms} == expected
    properties = [promise for promise, _ in expected] or [*PROPERTIES.keys() - {"distribution"}]
    report = rngparity.check(
        program.fn,
        program.args,
        executors=[target.executor],
        properties=properties,
        seed=SEED,
        try_mends=False,
    )
    assert {(finding.property, finding.cause) for finding in report.findings} == expected


def test_one_frozen_draw_beside_fresh_ones_has_a_script():
    target = planted("constant_mask")
    (symptom,) = examine(target, [PROGRAM], 1, SEED).symptoms
    assert symptom.draws == (5,)
    assert [bool(raised_by(target, script)) for script in scripts(target, symptom, SEED)] == [False, True]


def test_one_cause_does_not_hide_another():
    symptoms = examine(planted("own_masks_and_row_major"), [PROGRAM], 1, SEED).symptoms
    assert {symptom.kind[1:] for symptom in symptoms} == {("layout", "uniform"), ("algorithm", "dropout")}


def test_a_suspicion_that_stays_undecided_is_no_verdict(monkeypatch):
    undecided = replace(PROPERTIES["fresh"], check=lambda _, result: result.doubts("too few calls"))
    monkeypatch.setitem(PROPERTIES, "fresh", undecided)
    found = examine(planted("frozen"), [PROGRAM], 1, SEED)
    assert found.symptoms == [] and not found.has_verdict(1)


def test_a_bug_in_a_property_is_not_the_executors_crash(monkeypatch):
    monkeypatch.setitem(PROPERTIES, "fresh", replace(PROPERTIES["fresh"], check=lambda *_: 1 / 0))
    with pytest.raises(HarnessError, match=r"(?s)Traceback.*ZeroDivisionError"):
        examine(planted("frozen"), [PROGRAM], 1, SEED)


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


@pytest.mark.rest
def test_honest_runs_of_generated_programs_raise_no_alarm():
    source = ProgramSource(mixed_sizes(), 0, steer_to_cuts=False)
    for number in range(60):
        program = source.program(number)
        screening = examine(planted("honest"), [program], 1, number)
        assert (screening.symptoms, screening.decoded) == ([], len(program.live_draws)), program


def test_a_search_that_finds_no_fit_ends():
    """Its few schedules are used up before its budget is."""
    program = Program(PROGRAM.inputs, PROGRAM.steps[:2], [1, 2])
    with reference_for(program.fn, [(program.args, {})], SEED, first_mode_only=True) as reference:
        recording, live = reference.recording(Grad.OFF), frozenset({0, 1})
        found = nearest_schedule(recording, live, TORCH_STREAMS, lambda schedule: len(schedule.slots), 10**6)
    assert found.merged == ((1, 0),)


def test_any_order_of_streams_is_decoded():
    source, model = ProgramSource(programs(), 1, steer_to_cuts=False), INDUCTOR_STREAMS[1].models[0]
    executor = replace(planted("honest").executor, streams=INDUCTOR_STREAMS)

    def is_decoded(program, order, seed):
        with reference_for(program.fn, [(program.args, {})], SEED, first_mode_only=True) as reference:
            trial, run = Trial(reference, executor), reference.run(Grad.OFF, SEED)
            schedule = Schedule(tuple((program.draws.index(program.live_draws[at]), model) for at in order))
            streams = StreamDecoder(trial, program, reference.run(Grad.OFF, seed)).streams(schedule)
            wide = [arg.detach().double() for arg in program.args]
            values = dict(zip(run.values, evaluate(program, wide, streams, rounding=False), strict=True))
            decoder = StreamDecoder(trial, program, replace(run, values=values))
            return decoder.fits(decoder.nearest())

    for number in range(20):
        program, generator = source.program(number), torch.Generator().manual_seed(number)
        order = torch.randperm(len(program.live_draws), generator=generator).tolist()
        assert is_decoded(program, order, SEED), program
    assert not is_decoded(program, order, SEED + 1)


@pytest.mark.parametrize("name", ["export", "eager+pin_philox", "dynamo+pin_eager"])
def test_any_name_of_an_executor_is_a_target(name):
    found = examine(parse(f"{name}@0.5"), [PROGRAM, TRAINED], 2, SEED)
    assert (found.symptoms, found.decoded) == ([], 6)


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
