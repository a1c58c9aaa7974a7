"""`rngparity verify-gpu`, with the simulated device on both sides, and with planted differences."""

import json
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from rngparity import cli, simulator
from rngparity.core.errors import RngParityError
from rngparity.verification import measuring
from rngparity.verification.comparing import compare

UNIFORM, NORMAL, LARGE = "eager: rand (3, 5)", "eager: randn (3, 5)", "eager: rand (1100, 1001)"
SUMS = "nvfuser_direct: two reductions, implicit offsets"


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    """One whole run: its exit status, its JSON, and what the reference and the simulated side measured."""
    if reason := simulator.unavailable_reason():
        pytest.skip(reason)
    if not (find_spec("nvfuser_direct") and find_spec("thunder")):
        pytest.skip("nvFuser or Thunder is not installed")
    output, measure, sides = tmp_path_factory.mktemp("verify") / "result.json", measuring.measure, {}

    def measure_and_keep(**options):
        sides[options["check_guard"]] = measure(**options)
        return sides[options["check_guard"]]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measuring, "measure", measure_and_keep)
        status = cli.main(["verify-gpu", "--no-gpu", "--output", str(output)])
    return status, json.loads(output.read_text()), sides[True], sides[False]


def with_run(side, name, **changes):
    return replace(side, runs=side.runs | {name: replace(side.runs[name], **changes)})


def with_values(side, name, change):
    first, *others = side.runs[name].outputs
    return with_run(side, name, outputs=(replace(first, values=change(first.values)), *others))


def unusual(verification):
    return {result.name: result for result in verification.results if result.status != "pass"}


def test_two_simulated_devices_agree_and_are_labelled(rehearsal):
    status, written, *_ = rehearsal
    assert {result["status"] for result in written["results"]} == {"pass"}
    assert (status, written["ok"], written["real_gpu"]) == (0, True, False)
    assert written["reference"]["name"] == simulator.DEVICE_NAME
    assert {"python", "cuda", "torch", "rngparity", "lightning-thunder"} < written["versions"].keys()
    results = {result["name"]: result for result in written["results"]}
    assert {name.partition(":")[0] for name in results} == {"eager", "nvfuser_direct", "nvfuser", "guard"}
    assert len(results[SUMS]["reference_segments"]) == len(results[SUMS]["simulated_segments"]) == 2


def test_the_cases_include_streams_that_change(rehearsal):
    runs = rehearsal[2].runs
    without, with_grad = (runs[f"nvfuser: scaled noise, requires_grad={grad}"] for grad in (False, True))
    assert not np.allclose(without.outputs[0].values, with_grad.outputs[0].values, atol=0.1)


@pytest.mark.parametrize(
    ("name", "plant", "message"),
    [
        (UNIFORM, lambda side: with_values(side, UNIFORM, lambda x: np.nextafter(x, 2)), "15 of 15 elements"),
        (NORMAL, lambda side: with_values(side, NORMAL, lambda x: x + 2e-4), "by more than 0.0001"),
        (NORMAL, lambda side: with_values(side, NORMAL, lambda x: x * np.nan), "and nan"),
        (UNIFORM, lambda side: with_values(side, UNIFORM, np.ravel), "float32[3, 5] and float32[15]"),
        (UNIFORM, lambda side: with_run(side, UNIFORM, outputs=()), "output counts: 2 and 0"),
        (UNIFORM, lambda side: with_run(side, UNIFORM, offset=12), "offsets afterwards: 8 and 12"),
        (SUMS, lambda side: with_run(side, SUMS, segments=("reduction",)), "segment counts: 2 and 1"),
        (SUMS, lambda side: with_run(side, SUMS, error="planted"), "on the simulated device: planted"),
        (
            SUMS,
            lambda side: with_run(side, SUMS, outputs=side.runs[SUMS.replace(",", ", reordered,")].outputs),
            "output 0: float32[32] and float32[48]",
        ),
        (
            SUMS,
            lambda side: replace(side, runs={name: run for name, run in side.runs.items() if name != SUMS}),
            "did not run",
        ),
    ],
)
def test_a_planted_difference_is_reported(rehearsal, name, plant, message):
    *_, reference, simulated = rehearsal
    verification = compare(reference, plant(simulated))
    assert not verification.ok
    assert list(unusual(verification)) == [name]
    assert message in str(verification)


def test_normals_may_differ_by_rounding(rehearsal):
    *_, reference, simulated = rehearsal
    assert compare(reference, with_values(simulated, NORMAL, lambda x: x + 1e-5)).ok


def test_large_draws_are_skipped_on_a_card_of_another_size(rehearsal):
    *_, reference, simulated = rehearsal
    a100 = replace(reference, device=replace(reference.device, max_threads=108 * 2048))
    verification = compare(a100, with_values(simulated, LARGE, np.flip))
    assert verification.ok
    assert unusual(verification)[LARGE].status == "skipped"
    assert all("(1100, 1001)" in name for name in unusual(verification))


def test_comparing_nothing_is_not_ok(rehearsal):
    nothing = replace(rehearsal[3], runs={})
    assert not compare(nothing, nothing).ok


def test_a_failed_guard_check_is_status_1(rehearsal, monkeypatch, tmp_path, capsys):
    *_, reference, simulated = rehearsal
    broken = replace(reference, guard=reference.guard | {"rewinds": "planted"})
    monkeypatch.setattr(measuring, "measure", lambda check_guard, **_: broken if check_guard else simulated)
    monkeypatch.chdir(tmp_path)
    assert cli.main(["verify-gpu", "--no-gpu"]) == 1
    out = capsys.readouterr().out
    assert "no GPU took part" in out
    assert "fail  guard: rewinds\n    planted" in out
    assert json.loads((tmp_path / "verify-gpu.json").read_text())["ok"] is False


def test_without_a_gpu_it_says_so_and_writes_nothing(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cli.main(["verify-gpu", "--output", str(tmp_path / "result.json")]) == 2
    assert "needs a CUDA GPU" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_dead_process_is_an_error(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(RngParityError, match=r"ended with status 1: .*the simulated CUDA device needs"):
        measuring.measure(simulated=True, check_guard=False)
