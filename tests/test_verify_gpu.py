"""`rngparity verify-gpu`, with the simulated device on both sides, and with planted differences."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import rngparity
from rngparity import cli, simulator
from rngparity.backends.registry import unavailable_reason
from rngparity.core.errors import RngParityError
from rngparity.verification import card_checks, measuring
from rngparity.verification.comparing import compare

UNIFORM, NORMAL, LARGE = "eager: rand (3, 5)", "eager: randn (3, 5)", "eager: rand (1100, 1002)"
MASK, TRITON = "eager: dropout (100, 102)", "inductor: Triton's streams"
SUMS = "nvfuser_direct: two reductions, implicit offsets"


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    """One whole run: its exit status, its JSON, and what the reference and the simulated side measured."""
    if reason := simulator.unavailable_reason():
        pytest.skip(reason)
    output, measure, sides = tmp_path_factory.mktemp("verify") / "result.json", measuring.measure, {}

    def measure_and_keep(**options):
        sides[options["is_reference"]] = measure(**options)
        return sides[options["is_reference"]]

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
    return {
        result.name: result
        for result in verification.results
        if result.status != "pass" and not result.name.startswith("left out")
    }


@pytest.mark.rest
def test_two_simulated_devices_agree_and_are_labelled(rehearsal):
    status, written, *_ = rehearsal
    results = {result["name"]: result for result in written["results"]}
    for name, result in results.items():
        assert result["status"] == ("skipped" if name.startswith("left out") else "pass"), result
    assert (status, written["ok"], written["real_gpu"]) == (0, True, False)
    assert written["reference"]["name"] == simulator.DEVICE_NAME
    assert {"python", "cuda", "torch", "rngparity", "triton"} <= written["versions"].keys()
    assert {name.partition(":")[0] for name in results} >= {"eager", "inductor", "pin", "check", "guard"}
    assert results["left out: reduce-overhead"]["details"] == ["it needs a real CUDA GPU"]
    assert ("left out: nvFuser" in results) == (SUMS not in results) == bool(unavailable_reason("nvfuser"))


@pytest.mark.needs("nvfuser")
@pytest.mark.rest
def test_the_cases_include_streams_that_change(rehearsal):
    runs = rehearsal[2].runs
    assert len(runs[SUMS].segments) == 2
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
        (MASK, lambda side: with_values(side, MASK, np.flip), "of 10200 elements"),
        (TRITON, lambda side: with_run(side, TRITON, segments=("reduction",)), "segment counts: 0 and 1"),
        (TRITON, lambda side: with_run(side, TRITON, error="planted"), "on the simulated device: planted"),
        (
            TRITON,
            lambda side: replace(side, runs={name: run for name, run in side.runs.items() if name != TRITON}),
            "did not run",
        ),
    ],
)
@pytest.mark.rest
def test_a_planted_difference_is_reported(rehearsal, name, plant, message):
    *_, reference, simulated = rehearsal
    verification = compare(reference, plant(simulated))
    assert not verification.ok
    assert list(unusual(verification)) == [name]
    assert message in str(verification)


@pytest.mark.rest
def test_normals_may_differ_by_rounding(rehearsal):
    *_, reference, simulated = rehearsal
    assert compare(reference, with_values(simulated, NORMAL, lambda x: x + 1e-5)).ok


@pytest.mark.rest
def test_large_draws_are_skipped_on_a_card_of_another_size(rehearsal):
    *_, reference, simulated = rehearsal
    a100 = replace(reference, device=replace(reference.device, max_threads=108 * 2048))
    verification = compare(a100, with_values(simulated, LARGE, np.flip))
    assert verification.ok
    assert unusual(verification)[LARGE].status == "skipped"
    assert all("(1100, 1002)" in name for name in unusual(verification))


@pytest.mark.rest
def test_comparing_nothing_is_not_ok(rehearsal):
    nothing = replace(rehearsal[3], runs={})
    assert not compare(nothing, nothing).ok


@pytest.mark.rest
def test_a_failed_guard_check_is_status_1(rehearsal, monkeypatch, tmp_path, capsys):
    *_, reference, simulated = rehearsal
    broken = replace(reference, checks=reference.checks | {"guard: rewinds": "planted"})
    monkeypatch.setattr(measuring, "measure", lambda is_reference, **_: broken if is_reference else simulated)
    monkeypatch.chdir(tmp_path)
    assert cli.main(["verify-gpu", "--no-gpu"]) == 1
    out = capsys.readouterr().out
    assert "no GPU took part" in out
    assert "fail  guard: rewinds\n    planted" in out
    assert json.loads((tmp_path / "verify-gpu.json").read_text())["ok"] is False


def test_the_cards_checks_can_fail(monkeypatch):
    frozen = rngparity.Executor("frozen", rngparity.guard(0))
    monkeypatch.setattr(card_checks, "_input", lambda *_: torch.ones(2, 16, 16))
    monkeypatch.setattr(card_checks, "_Recurrent", torch.nn.Dropout)
    assert "cause: frozen" in card_checks._is_ok(card_checks._dropout, frozen, pin=None)
    assert card_checks._keeps_rnn_masks(rngparity.guard(0)) == "call 1 has other masks than in plain eager"


def test_without_a_gpu_it_says_so_and_writes_nothing(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cli.main(["verify-gpu", "--output", str(tmp_path / "result.json")]) == 2
    assert "needs a CUDA GPU" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_dead_process_is_an_error(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(RngParityError, match=r"ended with status 1: .*the simulated CUDA device needs"):
        measuring.measure(simulated=True, is_reference=False)
