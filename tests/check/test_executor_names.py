"""One grammar names an executor, wherever a name is taken."""

import json

import broken_executors as broken
import pytest
import torch

import rngparity
from rngparity import cli
from rngparity.suite.rows import select_rows

X = torch.linspace(1, 2, 96).reshape(8, 12)
NAMES = ["dynamo", "dynamo+pin_philox", "broken_executors:honest", "broken_executors:honest+pin_eager"]


def unused_first(x):
    torch.rand_like(x)
    return x * torch.rand_like(x)


def test_check_reports_each_name_as_it_was_given():
    report = rngparity.assert_parity(unused_first, X, executors=NAMES, properties=["eager"])
    assert list(report.executors) == NAMES
    assert report.executors["dynamo+pin_philox"].coverage.endswith("pinned to philox streams")


def test_a_pin_in_a_name_is_for_that_executor_alone():
    names = ["broken_executors:dropping", "aot_eager+pin_eager"]
    report = rngparity.check(unused_first, X, executors=names, properties=["eager"], require_eager=True)
    assert [report.status(name, "eager") for name in names] == ["fail", "pass"]
    assert report.findings[0].executor == "broken_executors:dropping"
    assert broken.dropping.name == "dropping"


def test_the_command_and_the_suite_take_the_same_names(tmp_path):
    argv = ["check", f"{__name__}:unused_first", "-a", "X", "-p", "eager", "--json", str(tmp_path / "r.json")]
    assert cli.main([*argv, "-e", *NAMES]) == 0
    assert list(json.loads((tmp_path / "r.json").read_text())["executors"]) == NAMES
    assert [row.executor().name for row in select_rows(NAMES)] == NAMES


@pytest.mark.needs("nvfuser_direct")
def test_modes_combine():
    executor = rngparity.executor("nvfuser_direct+explicit+pin_philox")
    assert (executor.name, executor.pinned) == ("nvfuser_direct+explicit+pin_philox", "philox")


def test_pin_takes_a_name_with_the_same_streams_and_refuses_one_with_others():
    with rngparity.guard(0) as guard:
        expected = rngparity.pin(unused_first, "eager", "philox")(X)
        guard.rewind()
        assert torch.equal(rngparity.pin(unused_first, "dynamo+pin_philox", "philox")(X), expected)
    with rngparity.guard(0):
        by_name = rngparity.pin(unused_first, "dynamo+pin_philox")(X)
    with rngparity.guard(0):
        assert torch.equal(by_name, rngparity.pin(unused_first, "dynamo", "philox")(X))
    with pytest.raises(rngparity.UsageError, match="pinned to philox streams already"):
        rngparity.pin(unused_first, "dynamo+pin_philox", "eager")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dynamo+pin", "unknown mode 'pin'"),
        ("dynamo+", "unknown mode ''"),
        ("+pin_eager", r"An executor is NAME\["),
        ("dynamo pin_eager", r"An executor is NAME\["),
        ("nvfuser_direct+pin_eager+explicit", r"An executor is NAME\["),
        ("dynamo+pin_eager+pin_eager", "pinned already"),
        ("dynamo+explicit", "only nvfuser_direct has explicit offsets"),
        ("dinamo+pin_eager", "Did you mean 'dynamo'"),
        ("broken_executors:nothing", "cannot load the executor"),
    ],
)
@pytest.mark.parametrize(
    "take",
    [
        rngparity.executor,
        lambda name: rngparity.check(unused_first, X, executors=name),
        lambda name: rngparity.pin(unused_first, name),
        lambda name: select_rows([name]),
    ],
)
def test_a_bad_name_gets_one_message_everywhere(take, name, words):
    with pytest.raises(rngparity.UsageError, match=words):
        take(name)
