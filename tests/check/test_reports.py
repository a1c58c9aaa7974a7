"""What a report says, as text, JSON and HTML."""

import io
import json
import pickle

import broken_executors as broken
import pytest
import rich.console
import torch

import rngparity

X = torch.linspace(1, 2, 96).reshape(8, 12)


def skipping(x):
    torch.rand_like(x)
    return x * torch.rand_like(x)


@pytest.fixture(scope="module")
def report():
    return rngparity.check(skipping, X, executors=["dynamo", "aot_eager"], properties=["replay", "eager"])


def test_a_finding_names_the_draws_the_cause_and_the_mend(report):
    (finding,) = report.findings
    line = skipping.__code__.co_firstlineno
    assert finding.message.splitlines() == [
        "aot_eager: the random numbers are not eager's (without grad)",
        f"  draw 0  rand_like  test_reports.py:{line + 1}  eager: stream 0  aot_eager: not made",
        f"  draw 1  rand_like  test_reports.py:{line + 2}  eager: stream 1  aot_eager: stream 0",
        "  output 0: 96 of 96 elements differ, first at (0, 0): {:.5g} and {:.5g}".format(*first_elements()),
        "  cause: dropped (an unused draw was removed); seed 0",
        '  To mend: rngparity.pin(fn, executor="aot_eager")',
    ]
    assert finding.message in str(report)


def first_elements():
    with rngparity.guard(0):
        first, second = torch.rand(2, 8, 12)
    return second[0, 0].item(), first[0, 0].item()


def test_statuses(report):
    assert (report.status("dynamo", "eager"), report.status("aot_eager", "eager")) == ("pass", "fail")
    assert not report.ok
    assert not report
    with pytest.raises(rngparity.UsageError, match="no property 'fresh'"):
        report.status("dynamo", "fresh")


def test_json(report):
    document = json.loads(report.to_json())
    assert (document["schema_version"], document["ok"]) == (1, False)
    assert document["executors"]["aot_eager"]["properties"]["eager"]["status"] == "fail"
    assert [draw["index"] for draw in document["findings"][0]["draws"]] == [0, 1]


def test_names_stay_text_in_html():
    executor = rngparity.Executor("<script>x</script>", broken.rewinding.compile)
    page = rngparity.check(skipping, X, executors=[executor], properties=["fresh"]).to_html()
    assert "&lt;script&gt;x" in page
    assert "<script>x" not in page


def test_eager_alone_is_not_ok():
    report = rngparity.check(skipping, X, executors=["eager"], properties=["replay"])
    assert (report.status("eager", "replay"), report.ok) == ("pass", False)


def test_assert_parity():
    assert rngparity.assert_parity(skipping, X, executors=["dynamo"], properties=["eager"]).ok
    with pytest.raises(AssertionError, match="cause: dropped") as caught:
        rngparity.assert_parity(skipping, X, executors=["aot_eager"], properties=["eager"])
    assert isinstance(caught.value, rngparity.ParityError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_labels_tell_two_configurations_apart():
    executors = ["dynamo", rngparity.executor("dynamo", label="dynamic", dynamic=True)]
    assert list(rngparity.check(skipping, X, executors=executors, properties=["eager"]).executors) == [
        "dynamo",
        "dynamic",
    ]


def test_draws_that_were_left_to_eager_are_named():
    def partly(x):
        return torch.compiler.disable(torch.rand_like)(x.sin()).cos()

    report = rngparity.check(partly, X, executors=["dynamo"], properties=["replay"])
    assert "left to eager: draw 0 (rand_like" in str(report)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(monkeypatch, terminal):
    screen = io.StringIO()
    console = rich.console.Console(
        file=screen, force_terminal=terminal, force_interactive=terminal, width=120
    )
    monkeypatch.setattr(rich.console, "Console", lambda **_: console)
    rngparity.check(skipping, X, executors=[broken.honest], properties=["replay"])
    assert ("honest: compiling" in screen.getvalue()) is terminal
