"""`check(pin=...)`, and the advice in findings."""

import known_cases
import pytest
import torch
from pinning_tools import needing

import rngparity
from rngparity import Executor, check

pytestmark = pytest.mark.sampled

both_streams = pytest.mark.parametrize("streams", ["eager", "philox"])


def program(x):
    torch.rand_like(x)
    return torch.nn.functional.dropout(x, 0.5) * torch.rand_like(x)


@both_streams
@pytest.mark.parametrize(
    "executor", needing("aot_eager", "thunder", slow=("inductor", "thunderfx", "nvfuser"))
)
def test_every_property_passes_when_pinned(executor, streams):
    report = check(program, known_cases.grid(), executors=["eager", executor], pin=streams)
    assert report.ok, report
    for name in "requires_grad", "eager", "independence", "backward", "distribution":
        assert report.status(executor, name) == "pass", report


def test_a_finding_names_its_mend():
    (finding, *_) = check(program, known_cases.grid(), executors=["aot_eager"], properties=["eager"]).findings
    assert 'rngparity.pin(fn, executor="aot_eager")' in finding.message


def test_no_mend_is_promised_for_numpys_draws():
    report = check(
        known_cases.python_seed_inside, known_cases.grid(), executors=["dynamo"], properties=["eager"]
    )
    assert all("rngparity.pin" not in finding.message for finding in report.findings)


@both_streams
def test_a_pinned_run_that_compiled_nothing_is_no_pass(streams):
    uncompiled = torch.compiler.disable(program)
    report = check(
        lambda x: uncompiled(x),
        known_cases.grid(),
        executors=["aot_eager"],
        properties=["replay"],
        pin=streams,
    )
    assert report.status("aot_eager", "replay") == "inconclusive"


@both_streams
def test_a_pinned_executor_that_strays_is_caught(streams):
    def straying(module, _):
        return lambda *args: [
            value.flip(-1) if value.is_floating_point() else value for value in module(*args)
        ]

    executor = Executor("straying", lambda fn: torch.compile(fn, backend=straying))
    report = check(program, known_cases.grid(), executors=[executor], properties=["eager"], pin=streams)
    assert report.status("straying", "eager") == "fail"
    assert all("rngparity.pin" not in finding.message for finding in report.findings)


def test_bad_streams():
    with pytest.raises(rngparity.UsageError, match="'eager' or 'philox'"):
        check(program, known_cases.grid(), executors=["aot_eager"], pin=True)
