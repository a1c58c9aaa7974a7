"""`diff` finds what a checkpoint has left out, however little it matters to the next step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from training_runs import Net, Run, batch_of, nudge, verdict

import rngparity


def in_bfloat16(model):
    return torch.autocast("cpu", torch.bfloat16)(model)


def normed():
    run = Run(in_bfloat16, activation=nn.BatchNorm1d(16, affine=False))
    run.model.register_buffer("positions", torch.arange(2.0**14).sin())
    return run


@pytest.mark.parametrize(("is_lost", "expected"), [(False, ("identical", None)), (True, ("weights", 5))])
def test_running_statistics_beside_a_large_table(tmp_path, is_lost, expected):
    whole, rest = normed().record(tmp_path / "a"), normed().train(5)
    if is_lost:
        rest.model.activation.reset_running_stats()
    assert verdict(whole, rest.record(tmp_path / "b", start=5)) == expected


def test_a_validation_pass_that_moves_the_running_statistics(tmp_path):
    at = {4: torch.no_grad()(rngparity.guard(None)(lambda run: run.model(batch_of(50)[0])))}
    assert verdict(normed().record(tmp_path / "a"), normed().record(tmp_path / "b", at=at)) == ("weights", 4)


def test_a_checkpoint_may_round_only_the_last_places_of_the_weights(tmp_path):
    whole, rest = Run(in_bfloat16).record(tmp_path / "a"), Run(in_bfloat16).train(5)
    nudge(rest)
    assert verdict(whole, rest.record(tmp_path / "rounded", start=5)) == ("rounding", None)
    rest = Run(in_bfloat16).train(5)
    rest.model.second.bias.data[0] += 2e-6
    assert verdict(whole, rest.record(tmp_path / "b", start=5)) == ("weights", 5)


class WithItsLoss(Net):
    """As Hugging Face's models are."""

    penalty = 0.01

    def forward(self, x, y):
        out = super().forward(x).float()
        return F.mse_loss(out, y) + self.penalty * out.square().mean(), out


def returning_its_loss():
    run = Run()
    run.model.__class__ = WithItsLoss
    run.loss = lambda x, y: in_bfloat16(run.model)(x, y)[0]
    return run


@pytest.mark.parametrize("penalty", [0.01, 0.0])
def test_a_term_of_a_loss_that_the_model_returns(tmp_path, penalty):
    whole, rest = returning_its_loss().record(tmp_path / "a"), returning_its_loss().train(5)
    rest.model.penalty = penalty
    difference = rngparity.diff(whole, rest.record(tmp_path / "b", start=5))
    assert (difference.ok, difference.step) == ((True, None) if penalty else (False, 5))


@pytest.mark.parametrize("noisy", [0, 1], ids=["inputs", "targets"])
def test_a_generator_that_only_makes_the_batch(tmp_path, noisy):
    def run_from(step):
        run = Run(rate=0)
        run.batch_of = lambda step: [
            t + torch.randn_like(t) * (i == noisy) for i, t in enumerate(batch_of(step))
        ]
        return run.train(step)

    whole, rest = run_from(0).record(tmp_path / "a"), run_from(4)
    torch.manual_seed(0)
    difference = rngparity.diff(whole, rest.record(tmp_path / "b", start=4))
    assert (difference.cause, difference.step) == ("generator", 4) and "not used" not in str(difference)


class Pair:
    def __init__(self):
        self.runs = Run(rate=0), Run(rate=0, seed=1)

    def train(self, steps):
        for step in steps:
            for run in self.runs:
                run.step(step)
        return self


def test_a_resume_that_has_only_the_second_of_two_models(tmp_path):
    with rngparity.record(tmp_path / "a"):
        Pair().train(range(8))
    rest = Pair().train(range(5))
    rest.runs = Run(rate=0), rest.runs[1]
    with rngparity.record(tmp_path / "b"):
        rest.train(range(5, 8))
    assert verdict(tmp_path / "a", tmp_path / "b") == ("weights", 5)


def test_a_second_optimizer_that_starts_later_is_no_resume(tmp_path):
    for name, start in ("a", 6), ("b", 3):
        pair = Pair()
        with rngparity.record(tmp_path / name):
            for step in range(8):
                for run in pair.runs[: 1 + (step >= start)]:
                    run.step(step)
    difference = rngparity.diff(tmp_path / "a", tmp_path / "b")
    assert not difference.ok and difference.compared[0] == 0 and "resume" not in str(difference)


def test_a_second_call_finds_the_first_ones_rounding_in_the_buffers(tmp_path):
    for name, wrap in ("a", in_bfloat16), ("b", lambda model: model):
        run = Run(wrap, activation=nn.BatchNorm1d(16, affine=False))
        run.loss = lambda x, y, run=run: F.mse_loss((run.forward(x) + run.forward(x.flip(1))).float(), y)
        run.record(tmp_path / name, 2)
    assert verdict(tmp_path / "a", tmp_path / "b") == ("rounding", None)
