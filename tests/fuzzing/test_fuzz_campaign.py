"""Whole campaigns, with real worker processes."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

from rngparity import cli
from rngparity.fuzzing import pool
from rngparity.fuzzing.campaign import fuzz
from rngparity.programs import Program, Step
from rngparity.strategies import programs


def planted(name):
    return f"planted_executors:{name}"


def applying(op):
    return Program([(8, 16)], [Step("uniform", (0,)), Step(op, (1,))], [2])


@pytest.mark.slow
def test_three_faults_of_one_executor_are_parted_shrunk_and_written(tmp_path):
    strategy = programs(
        ops=["uniform", "normal", "mul", "add", "tanh", "sigmoid", "inner_sum"],
        dtypes=["float32"],
        checkpoints=False,
        requires_grad=False,
    )
    results = fuzz(
        planted("three_faults"), examples=80, strategy=strategy, values_share=0, directory=tmp_path
    )
    found = {(f.symptom.kind.cause, f.symptom.case.first.steps[-1].op): f for f in results.faults}
    assert set(found) == {("dropped", "uniform"), ("miscompiled", "tanh"), ("miscompiled", "sigmoid")}
    assert len(results.faults) == 3 and not results.ok
    assert found["miscompiled", "tanh"].values == "fail"
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert {path.name for path in tmp_path.glob("*.py")} == {fault["script"] for fault in summary["faults"]}
    for fault in summary["faults"]:
        assert fault["ops"] <= 2 and fault["shrunk"] and fault["script_fails"]
        assert f"torch {summary['versions']['torch']}" in (tmp_path / fault["script"]).read_text()
        with torch.random.fork_rng(devices=[]), pytest.raises(AssertionError, match="not close"):
            runpy.run_path(str(tmp_path / fault["script"]))


def test_shares_part_the_programs_and_an_executor_that_compiles_nothing_is_no_pass(tmp_path):
    executors = [planted("honest@0.75"), planted("uncompiled@0.25")]
    results = fuzz(executors, examples=20, values_share=0.1, directory=tmp_path)
    honest, uncompiled = results.coverage.values()
    assert (honest.programs, honest.lost, uncompiled.programs, uncompiled.lost) == (15, 0, 5, 5)
    assert honest.checked_in_full > 0
    assert results.faults == [] and not results.ok
    assert "THIS SHOWED NOTHING: no program was compiled" in str(results)


@pytest.mark.slow
def test_a_campaign_outlives_a_segfault_and_a_hang(tmp_path):
    strategy = st.sampled_from([applying(op) for op in ("neg", "tanh", "sigmoid")])
    options = {"values_share": 0, "shrink": False, "timeout": 5, "workers": 2, "directory": tmp_path}
    results = fuzz(planted("fatal"), examples=6, seed=2, strategy=strategy, **options)  # it gives all three
    messages = sorted(fault.symptom.message for fault in results.faults)
    assert len(messages) == 2 and "SIGSEGV" in messages[0] and messages[1] == "timed out after 5 s"
    assert all(fault.script_fails for fault in results.faults)
    (coverage,) = results.coverage.values()
    assert coverage.programs == 6 and 2 <= coverage.refused < 6


def test_a_worker_that_dies_in_the_values_property_has_not_checked_in_full(tmp_path):
    options = {"variants": 1, "values_share": 1, "shrink": False, "directory": tmp_path}
    results = fuzz(planted("dying_with_grad"), examples=1, strategy=st.just(applying("neg")), **options)
    (coverage,) = results.coverage.values()
    assert (coverage.variants, coverage.checked_in_full) == (1, 0)


@pytest.mark.rest
def test_a_worker_that_grows_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "MEMORY_ALLOWANCE", 120 * 2**20)  # each program leaks 48 MB
    options = {"variants": 1, "values_share": 0, "directory": tmp_path}
    results = fuzz(planted("leaking"), examples=6, strategy=st.just(applying("neg")), **options)
    assert results.ok and results.workers_started == 2


@pytest.mark.rest
def test_an_interrupt_loses_no_finding_and_leaves_no_worker(tmp_path):
    command = [
        sys.executable,
        "-m",
        "rngparity.cli",
        "fuzz",
        "-e",
        planted("frozen"),
        "-t",
        "10m",
        "-o",
        tmp_path,
    ]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True) as fuzzer:
        while not list(tmp_path.glob("*fresh_frozen*.py")):
            assert fuzzer.poll() is None
            time.sleep(0.1)
        children = Path(f"/proc/{fuzzer.pid}/task").glob("*/children")
        workers = [int(pid) for file in children for pid in file.read_text().split()]
        fuzzer.send_signal(signal.SIGTERM)
        output = fuzzer.communicate(timeout=120)[0]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert fuzzer.returncode == cli.INTERRUPTED and "fresh, frozen" in output and summary["interrupted"]
    assert all((tmp_path / fault["script"]).exists() for fault in summary["faults"])
    for pid in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["-e", "indutor"], "Did you mean 'inductor'"),
        (["-e", "dynamo+pinned"], "unknown mode 'pinned'"),
        (["-e", "dynamo+explicit"], "only nvfuser_direct"),
        (["-e", "dynamo@2"], "a share is a number"),
        (["-e", "dynamo;x"], "an executor is NAME[+MODE][@SHARE]"),
        (["-e", "dynamo", "dynamo@0.5"], "each once"),
        (["-e", "no_such_module:x"], "cannot load the executor"),
        (["-e", "os:sep"], "must be an rngparity.Executor"),
        (["-e", "dynamo", "-n", "0"], "examples must be an integer of at least 1"),
        (["-e", "dynamo", "-j", "0"], "workers must be"),
        (["-e", "dynamo", "-t", "soon"], "no duration"),
        (["-e", "dynamo", "-t", "0"], "a positive number of seconds"),
        (["-e", "dynamo", "--values-share", "2"], "from 0 to 1"),
        (["-e", "dynamo", "-o", __file__], "cannot write to"),
    ],
)
def test_misuse_is_one_line_and_status_2(options, complaint, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert cli.main(["fuzz", *options]) == cli.MISUSE
    error = capsys.readouterr().err
    assert complaint in error and error.count("\n") == 1
