"""Programs written against release 0.1.0 keep working, and the files that they stored keep opening.

The files beside this one were written by that release (commit eb31af7). Never write them again.
"""

import importlib
import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rngparity

HERE = Path(__file__).parent
INTERFACE = json.loads((HERE / "interface.json").read_text())
X = torch.linspace(1, 2, 96).view(8, 12)


def two_views(x):
    return x + 0.1 * torch.randn_like(x), x * torch.rand_like(x)


def many_draws(x):
    mask = torch.ones_like(x)
    return (
        torch.rand(7),
        torch.randint(-5, 100, (7,)),
        torch.dropout(mask, 0.3, True),
        torch.randperm(9),
        torch.randn(7),
    )


def resolved(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def output_of(model):
    with rngparity.guard(seed=4):
        return model(X).detach()


def keys(value, path=""):
    if isinstance(value, list):
        return set().union(*(keys(inner, path) for inner in value))
    if isinstance(value, dict):
        return set().union(
            *({f"{path}/{key}"} | keys(inner, f"{path}/{key}") for key, inner in value.items())
        )
    return set()


@pytest.mark.parametrize(("path", "released"), INTERFACE["arguments"].items())
def test_a_function_keeps_its_arguments_in_their_order(path, released):
    assert [name for name in inspect.signature(resolved(path)).parameters if name in released] == released


@pytest.mark.parametrize(
    ("path", "public"),
    [
        ("backends.executor.Executor", "Executor"),
        ("backends.registry.available_executors", "available_executors"),
        ("backends.registry.executor", None),
        ("backends.nvfuser_segments.Segment", None),
        ("backends.nvfuser_segments.SegmentsUnreadable", None),
        ("checking.assert_parity", "assert_parity"),
        ("checking.check", "check"),
        ("checking.draws", "draws"),
        ("cli.main", None),
        ("errors.ExecutorUnavailable", "ExecutorUnavailable"),
        ("errors.ParityError", "ParityError"),
        ("errors.ProgramError", "ProgramError"),
        ("errors.RngParityError", "RngParityError"),
        ("errors.UsageError", "UsageError"),
        ("fuzzing.campaign.fuzz", None),
        ("generators.Guard", None),
        ("generators.guard", "guard"),
        ("pinning.api.pin", "pin"),
        ("pinning.refusals.PinError", "PinError"),
        ("plugin.rng_guard", None),
        ("portable.uniform_like", "uniform_like"),
        ("programs.Input", None),
        ("programs.fusion.lower", None),
        ("programs.ops.OPS", None),
        ("reporting.findings.Finding", "Finding"),
        ("reporting.report.Outcome", None),
        ("reporting.report.Report", "Report"),
        ("simulator.SimulatorError", None),
        ("simulator.UnmodelledDrawWarning", None),
        ("tracing.draw.Draw", "Draw"),
    ],
)
def test_a_name_is_still_found_in_the_module_that_defined_it(path, public):
    found = resolved(f"rngparity.{path}")
    assert found is getattr(rngparity, public) if public else found is not None


@pytest.mark.parametrize(("command", "released"), INTERFACE["flags"].items())
def test_a_command_keeps_its_flags(command, released):
    words = ["pytest"] if command == "pytest" else ["rngparity.cli", command]
    text = subprocess.check_output([sys.executable, "-m", *words, "--help"], text=True)
    assert set(released) <= {word.strip("[],").partition("=")[0] for word in text.split()}


def test_the_philox_stream_is_unchanged():
    pinned = rngparity.pin(many_draws, "eager", "philox")
    with rngparity.guard(seed=11):
        calls = [[each.flatten().tolist() for each in pinned(X)] for _ in range(2)]
    torch.testing.assert_close(calls, INTERFACE["philox"], rtol=1e-5, atol=1e-5)


def test_pinned_modules_load_and_give_their_stored_outputs():
    stored = torch.load(HERE / "pinned.pt", weights_only=False)
    assert len(stored) == 2
    for model, output in stored:
        torch.testing.assert_close(output_of(model), output)


@pytest.mark.filterwarnings("ignore:nvFuser has no GPU")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=[] if path.stem == "own" else pytest.mark.needs(path.stem))
        for path in sorted((HERE / "pinned_with_executor").iterdir())
    ],
)
def test_a_module_that_was_pinned_with_an_executor_object_loads(name):
    """Such a pickle holds the executor, and through it the names of a backend's functions."""
    model = torch.load(HERE / "pinned_with_executor" / f"{name}.pt", weights_only=False)
    _, (_, philox_output) = torch.load(HERE / "pinned.pt", weights_only=False)
    torch.testing.assert_close(output_of(model), philox_output)
    assert model.noise is rngparity.uniform_like


def test_the_report_keeps_its_keys_and_the_accepted_file_its_meaning():
    report = rngparity.check(two_views, X, executors=["aot_eager"], properties=["replay", "outputs"])
    document = json.loads(report.to_json())
    assert document["schema_version"] == 1
    assert keys(json.loads((HERE / "report.json").read_text())) <= keys(document)

    accepting = report.accepting(HERE / "accepted.toml")
    assert (report.ok, accepting.ok, accepting.new_findings) == (False, True, [])
    (finding,) = accepting.findings
    assert (finding.executor, finding.property, finding.cause) == ("aot_eager", "outputs", "dropped")
    assert finding.mend and finding.message and finding.draws[0].op == "randn_like"
