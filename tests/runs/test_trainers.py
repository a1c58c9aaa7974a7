"""Runs of Lightning and of Hugging Face's `Trainer`, and the page of a difference."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from training_runs import Run, nudge, setting, verdict

import rngparity


@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_lightning_example(capsys):
    pytest.importorskip("lightning")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/lightning_resume.py"), run_name="__main__")
    lost, mended = capsys.readouterr().out.split("Mended: ")
    assert "part at step 12, the first after the resume" in lost and "cause: generator" in lost
    assert mended.startswith("steps 12 to 23 are identical")


def test_hugging_faces_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")

    def recorded(name, checkpoint=None):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)
        )
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (32, 6))]
        arguments = transformers.TrainingArguments(
            tmp_path / f"{name} out",
            max_steps=6,
            save_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            use_cpu=True,
        )
        with rngparity.record(tmp_path / name):
            transformers.Trainer(model, arguments, train_dataset=rows).train(checkpoint and str(checkpoint))
        return tmp_path / name

    whole, checkpoint = recorded("whole"), tmp_path / "whole out/checkpoint-3"
    difference = rngparity.diff(whole, recorded("resumed", checkpoint))
    assert (difference.cause, difference.compared) == ("identical", (3, 5))
    assert rngparity.audit(whole).ok
    (checkpoint / "rng_state.pth").unlink()
    assert verdict(whole, recorded("unseeded", checkpoint)) == ("generator", 3)


def test_the_page_plots_both_losses_and_marks_the_step(plain, tmp_path):
    other = Run().record(tmp_path / "<img src=x>", at={1: nudge, 5: setting("gain", 2)})
    difference = rngparity.diff(plain, other)
    page = difference.to_html()
    assert "<img" not in page and "&lt;img src=x&gt;" in page and "<script" not in page
    assert difference._repr_html_() in page
    curves = {
        name: re.findall(r"([\d.]+) ([\d.]+)", path)
        for name, path in re.findall(r'curve (\w+)" d="(.*?)"', page)
    }
    assert set(curves) == {"first", "second", "outputs", "gradients", "weights", "allowed"}
    assert curves["first"][:5] == curves["second"][:5] and curves["first"][5] != curves["second"][5]
    assert re.findall(r'class="mark" d="M([\d.]+)', page) == [curves["first"][5][0]] * 2


def test_a_page_for_every_kind_of_result(plain, tmp_path):
    overflowed = Run().record(tmp_path / "a", at={0: setting("gain", float("nan"))})
    for other in plain, overflowed, Run().record(tmp_path / "b", 1), Run().record(tmp_path / "c", 0):
        difference = rngparity.diff(plain, other)
        page = difference.to_html()
        assert f"<b>{difference.cause}</b>" in page and not re.search(r'd="[^"]*(nan|inf)', page)
