"""A bug of rngparity is reported as its own, with the traceback: never as a crash, and never as a skip."""

import json
import os
import pickle
from contextlib import closing
from dataclasses import replace

import broken_executors as broken
import pytest
import torch

import rngparity
from rngparity import cli
from rngparity.core.verdicts import Cause, Status
from rngparity.properties import PROPERTIES
from rngparity.running import subject
from rngparity.workers.process import Worker, WorkerLost

X = torch.linspace(1, 2, 96).reshape(8, 12)


def noisy(x):
    return x * torch.rand_like(x)


def planted_bug(*_, **__):
    raise RuntimeError("planted")


def exit_with_3(emit):
    os._exit(3)


def assert_ours(report, executor, property):
    outcome = report.outcome(executor, property)
    assert (outcome.status, outcome.crashes, report.ok) == (Status.ERROR, (), False)
    for text in outcome.harness_bugs[0], str(report), report.to_json():
        assert "a bug in rngparity" in text and "Traceback" in text and "in planted_bug" in text


@pytest.mark.parametrize(
    ("target", "executor", "property"),
    [
        ("rngparity.running.trial.outputs_of", "dynamo", "replay"),  # after the executor's call
        ("rngparity.tracing.dynamo.expose", "dynamo", "replay"),  # inside it, where Dynamo wraps errors
        ("rngparity.backends.front_ends.chosen_draws", broken.honest, "outputs"),
        ("rngparity.running.reference.Replay", "inductor", "backward"),  # beside eager's backward pass
        ("rngparity.properties.distribution.draw_kind", "dynamo", "distribution"),
    ],
)
def test_a_bug_while_an_executor_is_examined(monkeypatch, target, executor, property):
    monkeypatch.setattr(target, planted_bug)
    assert_ours(rngparity.check(noisy, X, executors=[executor], properties=[property]), executor, property)


def test_a_bug_that_shows_in_one_grad_mode_does_not_get_that_mode_skipped(monkeypatch):
    frozen = subject.frozen
    monkeypatch.setattr(
        subject, "frozen", lambda value: planted_bug() if value.requires_grad else frozen(value)
    )
    with pytest.raises(rngparity.HarnessError, match="in planted_bug"):
        rngparity.check(noisy, X, executors=["dynamo"])


def test_a_bug_of_the_recorder_is_not_the_programs_failure(monkeypatch, capsys):
    monkeypatch.setattr("rngparity.tracing.flow.Flow.sources", planted_bug)
    with pytest.raises(rngparity.HarnessError, match="in planted_bug"):
        rngparity.draws(noisy, X)
    assert cli.main(["check", f"{__name__}:noisy", "-a", "X", "-e", "dynamo"]) == 1
    assert "in planted_bug" in capsys.readouterr().err


def test_no_accepted_file_excuses_it_and_other_properties_still_run(monkeypatch, tmp_path):
    monkeypatch.setitem(PROPERTIES, "fresh", replace(PROPERTIES["fresh"], check=planted_bug))
    accepted = tmp_path / "accepted.toml"
    accepted.write_text('[[accepted]]\nexecutor="dynamo"\nproperty="any"\ncause="crashed"\nmessage="planted"')
    report = rngparity.check(noisy, X, executors=["dynamo"], properties=["fresh", "eager"], accepted=accepted)
    assert_ours(report, "dynamo", "fresh")
    assert report.status("dynamo", "eager") is Status.PASS


@pytest.mark.parametrize("error", [AssertionError, KeyError, AttributeError, SystemExit])
def test_whatever_an_executor_raises_stays_its_crash(error):
    def fail(fn, x):
        raise error("theirs")

    report = rngparity.check(noisy, X, executors=[broken.around("bad", fail)], properties=["replay"])
    outcome = report.outcome("bad", "replay")
    assert (outcome.status, outcome.harness_bugs) == (Status.ERROR, ())
    assert "theirs" in outcome.crashes[0]


@pytest.mark.parametrize(
    ("target", "slip"),
    [
        ("rngparity.pinning.common.recipes.form_of", lambda call: ()),  # too few values to unpack
        ("rngparity.pinning.common.recipes.nearest", lambda: None),  # called with too many arguments
    ],
)
def test_a_slip_inside_a_pin_is_not_the_executors_crash(monkeypatch, target, slip):
    monkeypatch.setattr(target, slip)
    report = rngparity.check(
        lambda x: torch.dropout(x, 0.5, True), X, executors=["eager+pin_philox"], properties=["replay"]
    )
    outcome = report.outcome("eager+pin_philox", "replay")
    assert outcome.crashes == () and "a bug in rngparity" in outcome.harness_bugs[0]


def test_a_worker_tells_a_bug_from_a_death_and_starts_anew_after_either():
    def call(task):
        return worker.call(pickle.dumps(task), print, None)

    with closing(Worker(simulated=False)) as worker:
        with pytest.raises(rngparity.HarnessError, match=r"(?s)Traceback.*TypeError"):
            call(len)
        with pytest.raises(WorkerLost, match="exit code 3"):
            call(exit_with_3)
        assert call(callable) is True
    assert worker.starts == 3
    with pytest.raises(WorkerLost, match="closed"):
        call(callable)


def test_verdicts_are_types_that_still_read_as_their_strings():
    report = rngparity.check(noisy, X, executors=[broken.rewinding], properties=["fresh"])
    status, cause = report.status("rewinding", "fresh"), report.findings[0].cause
    assert status is Status.FAIL and cause is Cause.FROZEN
    assert (f"{status:>5}", str(cause), repr([cause]), json.dumps(cause)) == (
        " fail", "frozen", "['frozen']", '"frozen"',
    )  # fmt: skip
    assert {"fail": 1}[status] == 1 and pickle.loads(pickle.dumps(cause)) is cause
