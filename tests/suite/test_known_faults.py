"""Which problems the list excuses. The reports here are made by hand; test_suite_runs.py has real ones."""

from dataclasses import replace

import pytest
from packaging.version import Version

from rngparity import Draw, Finding, UsageError
from rngparity.checking.known_faults import FILE, known_faults, parse
from rngparity.properties import PROPERTIES
from rngparity.report.results import ExecutorReport, Outcome
from rngparity.suite.grading import judge
from rngparity.suite.programs import FIXED, REPORTED, generated
from rngparity.suite.rows import DEFAULT_ROWS, Row

LIST = """
[newest_tested]
torch = "2.16.0"
thunder = "0.2.7"
nvfuser = "0.2.36"

[faults.masks]
summary = "Other masks."
executors = ["thunder", "nvfuser_direct"]
versions = { torch = ">=2.10" }
properties = ["eager"]
cause = "algorithm"
programs = ["two_dropouts", "generated"]
op = "dropout"

[faults.mended]
summary = "A crash."
executors = ["thunder", "nvfuser_direct"]
versions = { torch = ">=2.10,<2.13" }
properties = ["any"]
cause = "crashed"
programs = ["two_dropouts", "generated"]
message = "Conflicting signature"
"""
FAULTS = parse(LIST).faults
THUNDER = Row("thunder")
EXPLICIT = Row("nvfuser_direct+explicit")
CRASH = "with grad: RuntimeError: Conflicting signature found"
CRASHED = Outcome("error", reasons=(CRASH,), crashes=(CRASH,))


def failed(cause="algorithm", op="dropout"):
    draw = Draw(0, op, (8,), None, "model.py", 1, "")
    return Outcome("fail", (Finding("thunder", "eager", cause, "not eager's", (draw,)),))


def judged(outcome, row=THUNDER, program="two_dropouts", property="eager"):
    return judge(row, program, ExecutorReport(row.name, {property: outcome}), FAULTS)


def verdict(outcome, **where):
    (only,) = judged(outcome, **where).result.verdicts.values()
    return only


def test_a_listed_fault_is_known():
    assert verdict(failed()) == verdict(CRASHED) == "known"
    assert judged(failed()).result.known == ["masks"]


@pytest.mark.parametrize(
    ("outcome", "where"),
    [
        (failed("unknown"), {}),
        (failed("reordered"), {}),
        (failed(op="rand_like"), {}),
        (failed(), {"property": "backward"}),
        (failed(), {"program": "unused_draw"}),
        (failed(), {"row": Row("aot_eager")}),
        (failed(), {"row": THUNDER.pinned("eager")}),
        (failed(), {"row": EXPLICIT, "program": "generated"}),
        (CRASHED, {"row": THUNDER.pinned("eager")}),
        (Outcome("error", reasons=("the worker process crashed",)), {"program": "generated"}),
        (Outcome("inconclusive", reasons=("Dynamo compiled no graph",)), {}),
    ],
)
def test_anything_else_is_new(outcome, where):
    assert verdict(outcome, **where) == "fail"
    assert judged(outcome, **where).new


@pytest.mark.parametrize(
    "outcome",
    [
        replace(failed(), findings=failed().findings + failed("unknown").findings),
        replace(failed(), reasons=("KeyError",), crashes=("KeyError",)),
        replace(CRASHED, crashes=(CRASH, "KeyError")),
    ],
)
def test_a_known_fault_does_not_hide_a_new_one(outcome):
    judgement = judged(outcome, program="generated")
    assert (len(judgement.known), len(judgement.new), judgement.result.verdicts) == (1, 1, {"eager": "fail"})


def test_a_generated_program_that_decides_nothing_is_neither_pass_nor_failure():
    assert verdict(Outcome("inconclusive", reasons=("rounding",)), program="generated") == "undecided"
    assert verdict(CRASHED, row=EXPLICIT, program="generated") == "undecided"


def test_a_known_fault_that_does_not_show_is_noticed():
    assert judged(Outcome("pass")).result.missed == ["masks"]
    assert judged(failed()).result.missed == judged(Outcome("pass"), program="generated").result.missed == []


@pytest.mark.parametrize(
    ("torch", "names"),
    [
        ("2.9.1", []),
        ("2.10.0+cu128", ["masks", "mended"]),
        ("2.10.0a0+git1234", ["masks", "mended"]),
        ("2.13.0.dev20260401", ["masks", "mended"]),
        ("2.13.0", ["masks"]),
        ("3.1.0", ["masks"]),
    ],
)
def test_versions(torch, names):
    assert [fault.name for fault in parse(LIST).present_in({"torch": Version(torch)})] == names


def test_a_newer_torch_than_any_tested_has_the_faults_of_the_newest():
    listed = known_faults()
    newest, later = {"torch": listed.newest_tested["torch"]}, {"torch": Version("9.0.0.dev20300101")}
    assert listed.present_in(later) == listed.present_in(newest) != listed.faults
    assert (listed.untested(newest), listed.untested(later)) == ([], ["torch"])
    closed = parse(LIST.replace('">=2.10" }', '">=2.10,<=2.16" }'))
    assert [fault.name for fault in closed.present_in(later)] == ["masks"]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"algorithm"', '"unknown"', "'masks': a fault whose cause is unknown is never a known fault"),
        ('"algorithm"', '"luck"', "there is no cause 'luck'"),
        ('["eager"]', '["any"]', "properties must hold"),
        ('"two_dropouts"', '"two_dropout"', "programs must hold"),
        ('["thunder", "nvfuser_direct"]', "[]", "executors must hold"),
        ('message = "Conflicting signature"', "", "'mended': the cause 'crashed' needs a message"),
        ('"Conflicting signature"', '"("', "unterminated"),
        ('">=2.10"', '"2.10"', "Invalid specifier"),
        ("op =", "opp =", "unexpected keyword argument 'opp'"),
    ],
)
def test_a_bad_entry_is_refused(old, new, complaint):
    with pytest.raises(UsageError, match=complaint):
        parse(LIST.replace(old, new), FIXED)


def test_the_list_names_only_programs_that_the_suite_has():
    assert parse(FILE.read_text(), [*FIXED, *REPORTED]) == known_faults()


def test_the_default_run_has_a_program_for_each_kind_of_fault():
    """Each cause that is listed at all has a witness that the default run asks of an executor that has it."""
    asked = {
        (row.base, name, property)
        for row in DEFAULT_ROWS
        if not row.promises_no_faults
        for name in row.programs or FIXED
        for property in row.properties(FIXED[name], everything=False)
    }
    asked |= {(e, name, "values") for name, r in REPORTED.items() for e in r.executors if not r.is_slow}
    faults = [fault for fault in known_faults().faults if fault.cause != "undecided"]
    witnessed = {
        fault.cause
        for fault in faults
        for executor, name, property in asked
        if executor in fault.executors and name in fault.programs and {property, "any"} & {*fault.properties}
    }
    assert witnessed == {fault.cause for fault in faults}
    assert {property for _, _, property in asked} == set(PROPERTIES)
    assert {name for _, name, _ in asked} >= set(FIXED)


def test_generated_programs_follow_from_seed_and_number():
    def source(seed, number):
        return generated.__wrapped__(seed, number).fn.program.source()

    assert source(0, 1) == source(0, 1)
    assert len({source(seed, number) for seed in (0, 1) for number in range(4)}) >= 7
