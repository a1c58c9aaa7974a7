"""`diff` of runs whose loss is scaled, and which skip the steps that overflow."""

from functools import partial

import pytest
import torch
from training_runs import STEPS, Run, batch_of, setting, verdict

import rngparity


class Scaling(Run):
    def __init__(self, fused, scale):
        super().__init__(optimizer=partial(torch.optim.AdamW, fused=fused))
        self.scaler = torch.amp.GradScaler("cpu", init_scale=scale)

    def step(self, step):
        self.optimizer.zero_grad()
        self.scaler.scale(self.loss(*self.batch_of(step))).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


def test_a_fused_optimizer_unscales_the_gradients_itself(plain, tmp_path):
    fused = Scaling(True, 64.0).record(tmp_path / "a")
    assert verdict(plain, fused) == ("rounding", None)
    assert verdict(fused, Scaling(True, 1024.0).record(tmp_path / "b")) == ("identical", None)
    assert verdict(fused, Scaling(True, 8.0).record(tmp_path / "c", at={4: setting("gain", 1.01)})) == (
        "values",
        4,
    )


OVERFLOW = {3: setting("gain", 1e38), 4: setting("gain", 1)}


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_in_one_run_is_not_blamed_on_its_data(tmp_path, fused):
    overflowing = Scaling(fused, 64.0).record(tmp_path / "b", at=OVERFLOW)
    difference = rngparity.diff(Scaling(fused, 64.0).record(tmp_path / "a"), overflowing)
    assert (difference.cause, difference.step) == ("values", 3)
    assert "skipped 0 steps in the first run and 1 in the second" in str(difference)


def test_runs_that_skip_the_same_step_agree(tmp_path):
    assert verdict(*(Scaling(False, 64.0).record(tmp_path / n, at=OVERFLOW) for n in "ab")) == (
        "identical",
        None,
    )


def test_a_batch_that_overflows_is_data(tmp_path):
    at = {
        3: setting("batch_of", lambda step: [each * 1e38 for each in batch_of(step)]),
        4: setting("batch_of", batch_of),
    }
    difference = rngparity.diff(
        Scaling(False, 64.0).record(tmp_path / "a"), Scaling(False, 64.0).record(tmp_path / "b", at=at)
    )
    assert (difference.cause, difference.step) == ("data", 3)
    assert "1 backward call in the first run, and 2 in the second" in str(difference)


def in_float16(fused=False, scale=64.0):
    run = Scaling(fused, scale)
    run.forward = torch.autocast("cpu", torch.float16)(run.model)
    return run


def test_a_resume_that_loses_the_loss_scale(tmp_path):
    whole, rest = in_float16().record(tmp_path / "a"), in_float16().train(4)
    rest.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    difference = rngparity.diff(whole, rest.record(tmp_path / "b", 12, start=4))
    assert (difference.cause, difference.step) == (
        "values",
        4,
    ) and "state_dict of the GradScaler" in difference.mend


def test_a_fused_optimizer_skips_as_an_unfused_one_does(tmp_path):
    a, b = (in_float16(fused, 2.0**20).record(tmp_path / str(fused)) for fused in (False, True))
    difference = rngparity.diff(a, b)
    assert difference.ok and 0 < difference.compared[1] < STEPS - 1


@pytest.mark.parametrize("start", [3, 7])
def test_a_run_that_skips_all_further_steps_is_not_ok(tmp_path, start):
    stalled = Scaling(False, 64.0).record(tmp_path / "b", at={start: setting("gain", float("nan"))})
    assert verdict(Scaling(False, 64.0).record(tmp_path / "a"), stalled) == ("inconclusive", start)


@pytest.mark.parametrize(("passes", "expected"), [(1, ("identical", None)), (3, ("inconclusive", 5))])
def test_nor_is_a_loop_that_skips_them_itself(plain, tmp_path, passes, expected):
    with rngparity.record(tmp_path):
        run = Run().train(5)
        for step in range(5, 5 + passes):
            run.loss(*batch_of(step))
    assert verdict(plain, tmp_path) == expected


def test_passes_with_which_both_runs_end_are_no_stall(tmp_path):
    for steps in 5, 8:
        with rngparity.record(tmp_path / str(steps)):
            run = Run().train(steps)
            for step in range(3):
                run.loss(*batch_of(step))
    assert verdict(tmp_path / "5", tmp_path / "8") == ("identical", None)


def test_a_resume_just_after_a_skipped_step(tmp_path):
    whole = Scaling(False, 64.0).record(tmp_path / "a", at=OVERFLOW)
    rest = Scaling(False, 64.0).train(4, at=OVERFLOW).record(tmp_path / "b", start=4, at=OVERFLOW)
    difference = rngparity.diff(whole, rest)
    assert difference.cause == "identical" and "other numbers" not in str(difference)


def test_a_lost_loss_scale_that_has_done_no_harm_yet_gets_a_note(tmp_path):
    whole, rest = Scaling(False, 64.0).record(tmp_path / "a"), Scaling(False, 64.0).train(4)
    rest.scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    difference = rngparity.diff(whole, rest.record(tmp_path / "b", start=4))
    assert difference.ok and "scaled by 0.125 times" in str(difference)
