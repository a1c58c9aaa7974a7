import importlib.util
import json
import random
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from rngparity.generators import fingerprints

spec = importlib.util.spec_from_file_location(
    "replay_overhead", Path(__file__).parents[1] / "benchmarks/replay_overhead.py"
)
benchmark = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(benchmark)


@pytest.fixture(autouse=True)
def tiny_model(monkeypatch):
    monkeypatch.setattr(benchmark, "MODEL", {"layers": 1, "width": 8, "heads": 2, "batch": 2, "tokens": 4})


def test_table_and_json_report_every_ratio(tmp_path, capsys):
    output = tmp_path / "results.json"
    benchmark.main(
        ["--pairs=6", "--backend=eager", f"--threads={torch.get_num_threads()}", f"--json={output}"]
    )
    results = {r["name"]: r for r in json.loads(output.read_text())["results"] if r["device"] == "cpu"}
    assert {name: result["target"] for name, result in results.items()} == {
        "enter and leave": 0.5,
        "rewind": 0.1,
        "eager step": 1.01,
        "eager step: guard alone": 0.01,
        "compiled step": 1.01,
        "compiled step: guard alone": 0.01,
    }
    assert results["compiled step"]["recompiles"] == 0
    table = capsys.readouterr().out
    for result in results.values():
        assert 0 < result["interval"][0] <= result["ratio"] <= result["interval"][1]
        assert f"{result['ratio']:.4f}" in table


def test_a_guard_that_forces_a_recompile_misses_the_target(monkeypatch):
    @contextmanager
    def meddling_guard(seed):
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(torch.float32)

    monkeypatch.setattr(benchmark, "guard", meddling_guard)
    result = next(benchmark.measure_step("cpu", "eager", pairs=6))
    assert (result.recompiles, result.verdict) == (1, "missed")


def test_the_baseline_restores_what_the_guard_does():
    random.random()
    before = fingerprints()
    benchmark.usual_block(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0))
    assert fingerprints() == before


# The ranks are those of a table of the sign test.
@pytest.mark.parametrize(("n", "ranks"), [(6, (1, 6)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))])
def test_median_interval(n, ranks):
    assert benchmark.median_interval(range(n, 0, -1)) == ranks


@pytest.mark.parametrize(("target", "verdict"), [(0.6, "met"), (0.35, "unclear"), (0.05, "missed")])
def test_a_verdict_needs_the_whole_interval(target, verdict):
    pairs = [(ours, 10) for ours in (1, 2, 3, 4, 5, 6)]
    assert benchmark.summarise("", "cpu", pairs, target).verdict == verdict


def test_the_sides_take_turns_to_go_first():
    calls = []
    benchmark.time_in_turns(lambda: calls.append("a"), lambda: calls.append("b"), pairs=4, calls=1)
    assert "".join(calls[2:]) == "baabbaab"


@pytest.mark.parametrize("option", ["--pairs=5", "--threads=0", "--backend=nope", "--json=no/such/file"])
def test_bad_options_are_refused_before_any_timing(option, capsys):
    with pytest.raises(SystemExit):
        benchmark.main([option])
    assert f"error: {option.partition('=')[0]}" in capsys.readouterr().err
