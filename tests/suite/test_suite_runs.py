"""`pytest rngparity` as a user runs it, from a directory of their own."""

import json
import re
from xml.etree import ElementTree

import pytest

from rngparity import UsageError
from rngparity.properties import PROPERTIES
from rngparity.suite.campaign import run_campaign
from rngparity.suite.rows import select_rows


def cells(run, row):
    """A row of the closing table, by property."""
    header = next(line for line in run.output.splitlines() if line.split() == list(PROPERTIES))
    starts = [found.start() for found in re.finditer(r"\S+", header)]
    line = run.line(f"{row}  ")
    return {
        name: line[a:b].strip() for name, a, b in zip(PROPERTIES, starts, [*starts[1:], None], strict=True)
    }


def test_known_faults_are_expected_and_mended_by_a_pin(project):
    project.write(
        "pytest.ini", "[pytest]\npython_files = x_*\npython_functions = x_*\nfilterwarnings = error"
    )
    run = project.run(
        "pytest rngparity --rngparity-executors=aot_eager,aot_eager+pin_eager -rx "
        "-k 'unused_draw or rand_like or memory_budget'"
    ).expect(0, "4 passed", "2 xfailed", "https://github.com/pytorch/pytorch/issues/151524")
    own, pinned = cells(run, "aot_eager"), cells(run, "aot_eager+pin_eager")
    assert (own["eager"], own["backward"], own["replay"]) == ("known 1/2", "known 1/2", "pass 1/1")
    assert {cell.split()[0] for cell in pinned.values() if cell} == {"pass"}
    assert "did not show" not in run.output


@pytest.mark.rest
def test_strict_fails_on_a_known_fault_and_says_how_to_repeat_it(project):
    run = project.run(
        "pytest rngparity --rngparity-executors=aot_eager --rngparity-strict --rngparity-seed=7 -k last"
    ).expect(1, "aot_eager has a known fault", "cause: dropped", "seed 7")
    project.run(run.line("To repeat: ").removeprefix("To repeat: ")).expect(1, "1 failed", "seed 7")


BROKEN = """
    import os, torch, rngparity
    from rngparity.backends import registry

    def stuck(fn):
        def run(*args):
            with rngparity.guard(1):
                return fn(*args)
        return run

    registry.BUILT_IN["aot_eager"] = registry.BuiltIn(
        lambda label: rngparity.Executor(label, stuck, matches_eager=True)
    )
    LAZY = rngparity.Executor("lazy", lambda fn: fn, compiled=lambda: False)
    HONEST = rngparity.Executor("honest", lambda fn: fn, matches_eager=True)
"""


@pytest.mark.rest
def test_a_new_fault_turns_the_run_red_under_xdist(project):
    """`unused_draw` has a known fault of `eager` under aot_eager. This one has another cause."""
    project.write("broken.py", BROKEN)
    run = project.run(
        "pytest rngparity -p broken -n 2 --rngparity-seed=random --rngparity-examples=1 "
        "--rngparity-executors=aot_eager,broken:LAZY,broken:HONEST -k 'unused_draw or rand_like or generated'"
    ).expect(1, "aot_eager has a new fault", "cause: frozen", "says that nothing was compiled")
    assert cells(run, "aot_eager")["fresh"] == "FAIL 1/1"
    assert cells(run, "aot_eager")["eager"] == "FAIL 2/2"
    assert cells(run, "broken:LAZY")["replay"] == "FAIL 1/1"
    assert cells(run, "broken:HONEST")["outputs"] == "pass 2/2"
    assert (
        len(set(re.findall(r"seed[ =](\d+)", "\n".join(re.findall("To repeat.*|rngparity:.*", run.output)))))
        == 1
    )


def test_an_unavailable_executor_is_skipped_with_the_reason(project):
    project.write("thunder/__init__.py", "raise ImportError('made for another torch')")
    run = project.run("pytest rngparity -k 'unavailable and thunder'").expect(0, "skipped")
    assert "made for another torch" in run.line("not run: thunderfx: Thunder fails to import")
    project.run("pytest rngparity --rngparity-executors=thunder").expect(4, "'thunder' is not available")


@pytest.mark.needs("nvfuser_direct")
@pytest.mark.rest
def test_nvfusers_segments_are_recorded_and_explicit_offsets_hold(project):
    run = project.run(
        "pytest rngparity --rngparity-executors=nvfuser_direct,nvfuser_direct+explicit "
        "--rngparity-examples=0 -k 'not guard' --junitxml=out.xml"
    ).expect(0, "3 passed", "1 xfailed", "nvfuser_direct: 1 of 1 program cut differently")
    mark = " *" * ("simulated H100" in run.output)
    assert cells(run, "nvfuser_direct+explicit" + mark)["segmentation"] == "pass 1/1"
    recorded = json.loads(ElementTree.parse(project.folder / "out.xml").find(".//property").get("value"))
    assert recorded["verdicts"]["segmentation"] == "known"
    assert recorded["segments"]["without grad"].count("reduction(") == 2
    assert bool(mark) == (recorded["device"] == "simulated H100")


@pytest.mark.needs("nvfuser_direct")
@pytest.mark.rest
def test_a_cut_that_changes_a_stream_is_found_among_many_programs_and_shrunk(tmp_path):
    result, failures = run_campaign("nvfuser_direct", 6, 0, tmp_path)  # its implicit offsets do change
    assert result.verdicts == {"segmentation": "fail"} and 0 < result.recut <= result.programs
    assert "The shrunk program is in" in failures[0]
    assert list(tmp_path.glob("nvfuser_direct_*.py"))


@pytest.mark.needs("nvfuser_direct")
@pytest.mark.rest
def test_the_suite_fails_unless_some_program_was_cut_differently(project):
    project.write(
        "one_kernel.py",
        """
        from dataclasses import replace
        from rngparity.programs import Program
        from rngparity.programs import Step
        from rngparity.suite.programs import FIXED

        program = Program(((8, 16),), (Step("uniform", (0,)), Step("mul", (0, 1))), (2,))
        FIXED["two_reductions"] = replace(FIXED["two_reductions"], fn=program.fn, args=program.args)
        """,
    )
    project.run(
        "pytest rngparity -p one_kernel --rngparity-executors=nvfuser_direct+explicit "
        "--rngparity-examples=0 -k cut_differently"
    ).expect(1, "no program was cut differently between its variants")


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--rngparity-seed=1.5", "must be 'random', or an integer from -2**63 to 2**64 - 1, not '1.5'"),
        (f"--rngparity-seed={2**64}", "an integer from -2**63"),
        ("--rngparity-examples=-1", "must be an integer from 0 to 10000, not '-1'"),
        ("--rngparity-executors=,", "must name at least one executor"),
    ],
)
def test_a_bad_option_is_a_usage_error(project, option, complaint):
    assert "Traceback" not in project.run(f"pytest rngparity {option}").expect(4, complaint).output


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("inducter", "unknown executor 'inducter'. Did you mean 'inductor'?"),
        ("eager+pin_both", "unknown executor"),
        ("eager+pin_eager+pin_philox", "pinned already"),
        (
            "no_such_module:executor",
            "cannot load the executor 'no_such_module:executor': ModuleNot",
        ),
        ("math:sin", "must be an rngparity.Executor, not builtin_function_or_method"),
    ],
)
def test_a_bad_executor_is_named(name, complaint):
    with pytest.raises(UsageError, match=re.escape(complaint)):
        select_rows([name])
