"""`diff` names the first step that differs by more than rounding, and the cause."""

import copy
import json
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from training_runs import STEPS, Net, Run, batch_of, nudge, setting, verdict

import rngparity
from rngparity.runs.capture import cpu_sketches

SGD = partial(torch.optim.SGD, momentum=0.9)


def one_element_changed(step):
    x, y = batch_of(step)
    x[3, 5] += 0.01
    return x, y


def scaling_gradient(factor):
    return lambda run: setattr(run, "after_backward", lambda: run.model.second.weight.grad.mul_(factor))


FAULTS = {
    "one weight": ("weights", lambda run: run.model.first.weight.data[2, 3].add_(1e-3)),
    "lr": ("weights", lambda run: run.optimizer.param_groups[0].update(lr=1.001e-2)),
    "state cleared": ("weights", lambda run: run.optimizer.state.clear()),
    "one moment": ("weights", lambda run: run.optimizer.state[run.model.first.weight]["exp_avg"].zero_()),
    "a draw between steps": ("generator", lambda run: torch.rand(1)),
    "one element": ("data", setting("batch_of", one_element_changed)),
    "rows swapped": ("data", setting("batch_of", lambda step: [t.flip(0) for t in batch_of(step)])),
    "a row fewer": ("data", setting("batch_of", lambda step: [t[1:] for t in batch_of(step)])),
    "an extra draw": ("streams", setting("extra_draw", True)),
    "outputs": ("values", setting("gain", 1.001)),
    "targets": ("values", setting("batch_of", lambda step: (batch_of(step)[0], batch_of(99)[1]))),
    "gradient": ("values", scaling_gradient(1.01)),
    "overflow": ("values", setting("gain", float("inf"))),
}


@pytest.mark.parametrize("has_drifted", [False, True])
@pytest.mark.parametrize(("cause", "fault"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named(plain, tmp_path, cause, fault, has_drifted):
    faulty = Run().record(tmp_path, at={5: fault} | ({1: nudge} if has_drifted else {}))
    assert verdict(plain, faulty) == verdict(faulty, plain) == (cause, 5)
    difference = rngparity.diff(plain, faulty)
    assert not difference.ok and difference.mend
    assert (difference.command is not None) == (cause in ("streams", "values"))
    assert ("differ only by rounding" if has_drifted else "are identical") in str(difference)


def test_the_same_run_is_identical_whatever_the_generators_that_it_does_not_use(plain, tmp_path):
    random.seed(5)
    difference = rngparity.diff(plain, Run().record(tmp_path))
    assert (difference.cause, difference.step, difference.ok) == ("identical", None, True)
    assert difference.notes == ("The runs differ in the state of Python's generator. No step used that.",)


def test_another_seed_gives_other_weights(plain, tmp_path):
    assert verdict(plain, Run(seed=1).record(tmp_path)) == ("weights", 0)


def test_an_update_that_differs_is_found_in_the_last_step_too(plain, tmp_path):
    def shrink(run):
        run.optimizer.register_step_post_hook(lambda *_: run.model.second.bias.data.mul_(0.99))

    difference = rngparity.diff(plain, Run().record(tmp_path, at={STEPS - 1: shrink}))
    assert (difference.cause, difference.step) == ("values", STEPS - 1)
    assert "another update" in difference.explanation


def test_values_in_a_step_that_draws_may_be_reordered_draws(plain, tmp_path):
    at = {2: setting("gain", 2)}
    assert "reordered draws" in str(rngparity.diff(plain, Run().record(tmp_path / "a", at=at)))
    dry = Run(rate=0).record(tmp_path / "b"), Run(rate=0).record(tmp_path / "c", at=at)
    assert "reordered draws" not in str(rngparity.diff(*dry))


@pytest.mark.parametrize(
    ("name", "draw", "seed"),
    [("Python's", random.random, random.seed), ("NumPy's", np.random.rand, np.random.seed)],
)
def test_the_generator_is_named(tmp_path, name, draw, seed):
    def recorded(path, at):
        seed(0)
        run = Run(rate=0, activation=lambda x: x * draw())
        return run.record(path, at=at)

    difference = rngparity.diff(recorded(tmp_path / "a", {}), recorded(tmp_path / "b", {4: lambda _: draw()}))
    assert (difference.cause, difference.step) == ("generator", 4)
    assert difference.evidence["generators"].startswith(name)


def test_a_private_generator_can_be_watched(tmp_path):
    own = torch.Generator()
    for name, at in ("a", {}), ("b", {4: lambda _: own.manual_seed(9)}):
        own.manual_seed(0)
        with rngparity.record(tmp_path / name, generators=[own]):
            Run(rate=0, activation=lambda x: x * torch.rand(16, generator=own)).train(at=at)
    assert verdict(tmp_path / "a", tmp_path / "b") == ("generator", 4)


def test_a_draw_that_changes_no_result_is_only_a_note(tmp_path):
    a, b = (
        Run(rate=0).record(tmp_path / "a"),
        Run(rate=0).record(tmp_path / "b", at={2: setting("extra_draw", True)}),
    )
    difference = rngparity.diff(a, b)
    assert difference.cause == "identical"
    assert "From step 2, the runs took other numbers from torch's CPU generator" in str(difference)


def test_a_coin_that_agrees_by_luck_is_traced_back_to_the_state(tmp_path):
    def recorded(path, seed):
        run = Run(rate=0, activation=lambda x: x * (random.random() < 0.8))
        return run.record(path, 30, at={3: lambda _: random.seed(seed)})

    random.seed(0)
    a = recorded(tmp_path / "a", 3)
    random.seed(0)
    difference = rngparity.diff(a, recorded(tmp_path / "b", 4))
    assert (difference.cause, difference.step, difference.evidence["results"]) == ("generator", 3, "same")


@pytest.mark.parametrize("activation", [torch.tanh, torch.relu])
def test_rounding_that_grows_stays_rounding_and_a_later_jump_is_found(tmp_path, activation):
    make = partial(Run, optimizer=lambda parameters, lr: SGD(parameters, 15 * lr), activation=activation)
    a = make().record(tmp_path / "a", 150)
    b = make().record(tmp_path / "b", 150, at={1: nudge})
    difference = rngparity.diff(a, b)
    assert (difference.cause, difference.step, difference.ok) == ("rounding", None, True)
    drift = difference.comparison.drift.results["outputs"].distance
    late = int(np.flatnonzero(drift > 5 * drift[1])[-1])
    jumped = make().record(tmp_path / "c", late + 2, at={1: nudge, late: setting("gain", 1.05)})
    assert verdict(a, jumped) == ("values", late)


class AtTheKink(Run):
    """At step 3 one unit's input is a rounding error away from 0, on the side of `sign`."""

    def __init__(self, sign):
        super().__init__(optimizer=SGD, rate=0, activation=self.rectified)
        self.sign, self.is_near = sign, False
        self.model.second.weight.data[:, 5] /= 20  # as one unit of many

    def rectified(self, x):
        if self.is_near:
            x.data[2, 5] = self.sign * 1e-8
        return x.relu()


def test_a_tie_is_rounding_and_a_jump_that_no_tie_makes_is_not(tmp_path):
    def recorded(name, sign, fault=lambda run: None):
        at = {3: setting("is_near", True), 4: setting("is_near", False), 6: fault}
        return AtTheKink(sign).record(tmp_path / name, at=at | ({1: nudge} if name != "a" else {}))

    def noise_in(*names):
        def add(run):
            for name in names:
                gradient = run.model.get_parameter(name).grad
                gradient += 1e-3 * gradient.roll(1)

        return lambda run: setattr(run, "after_backward", partial(add, run))

    a = recorded("a", 1)
    tied = rngparity.diff(a, recorded("b", -1))
    assert tied.cause == "rounding" and "first at step 3, no more than they do when a tie" in str(tied)
    assert verdict(a, recorded("c", 1, noise_in("second.weight"))) == ("values", 6)
    assert verdict(a, recorded("d", 1, noise_in("first.weight", "second.weight"))) == ("values", 6)


def test_a_distance_that_decides_nothing_is_inconclusive(plain, tmp_path):
    difference = rngparity.diff(plain, Run().record(tmp_path, at={3: setting("gain", 1 + 3e-5)}))
    assert (difference.cause, difference.step, difference.ok) == ("inconclusive", 3, False)


def test_autocast_widens_the_floor_but_hides_no_other_masks(tmp_path):
    def recorded(name, at):
        run = Run(wrap=torch.autocast("cpu", torch.bfloat16), rate=0.01)
        return run.record(tmp_path / name, at=at)

    a = recorded("a", {})
    assert verdict(a, recorded("b", {1: nudge, 2: setting("gain", 1.01)})) == ("rounding", None)
    assert verdict(a, recorded("sudden", {2: setting("gain", 1.008)})) == ("inconclusive", 2)
    assert verdict(a, recorded("c", {2: setting("gain", 1.5)})) == ("values", 2)
    assert verdict(a, recorded("d", {2: setting("extra_draw", True)}))[0] in ("streams", "generator")


def resumed(path, optimizer, step, lose=None):
    first = Run(optimizer=optimizer).train(step)
    saved = copy.deepcopy((first.model.state_dict(), first.optimizer.state_dict(), rngparity.get_state()))
    run = Run(optimizer=optimizer, seed=7)
    run.model.load_state_dict(saved[0])
    if lose == "weights":
        run.model.first.bias.data.add_(1e-3)
    if lose == "all weights":  # as with strict=False and the keys of a compiled model
        run.model.load_state_dict(Run().model.state_dict())
    if lose != "optimizer":
        run.optimizer.load_state_dict(saved[1])
    if lose != "generator":
        rngparity.set_state(saved[2])
    if lose == "data":
        run.batch_of = lambda later: batch_of(later - step)
    return run.record(path, STEPS + 2, step)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, SGD], ids=["counts its steps", "does not"])
@pytest.mark.parametrize(
    ("lose", "expected"),
    [
        (None, ("identical", None)),
        ("weights", ("weights", 5)),
        ("all weights", ("weights", 5)),
        ("optimizer", ("weights", 5)),
        ("generator", ("generator", 5)),
        ("data", ("data", 5)),
    ],
)
def test_a_resumed_run_is_aligned(tmp_path, optimizer, lose, expected):
    whole, rest = Run(optimizer=optimizer).record(tmp_path / "a"), resumed(tmp_path / "b", optimizer, 5, lose)
    assert verdict(whole, rest) == verdict(rest, whole) == expected
    assert rngparity.diff(whole, rest).compared == (5, STEPS - 1)


def test_the_text_and_the_json(plain, tmp_path):
    difference = rngparity.diff(plain, resumed(tmp_path, torch.optim.AdamW, 5, "generator"))
    lines = str(difference).splitlines()
    assert lines.pop(2).startswith("  results: outputs ")
    assert lines == [
        "steps 0 to 4 led to identical weights; the runs part at step 5, the first after the resume",
        "  weights: same   data: same   generators: torch's CPU generator differs on entry",
        "  cause: generator (its state was not restored; this is not rounding)",
        "  To mend: save rngparity.get_state() with the checkpoint, or use rngparity.keyed(seed, step)",
    ]
    document = json.loads(difference.to_json())
    assert [document[key] for key in ("ok", "cause", "step", "compared")] == [False, "generator", 5, [5, 7]]


@pytest.mark.parametrize(("optimizer", "step"), [(SGD, STEPS), (torch.optim.AdamW, STEPS + 1)])
def test_records_with_no_step_in_common_are_inconclusive(tmp_path, optimizer, step):
    early, late = Run(optimizer=optimizer).record(tmp_path / "a"), resumed(tmp_path / "b", optimizer, step)
    assert verdict(early, late) == verdict(late, early) == ("inconclusive", None)


def test_a_warm_up_from_zero_is_no_resume(tmp_path):
    at = {
        step: lambda run, lr=step * 1e-9: run.optimizer.param_groups[0].update(lr=lr) for step in range(STEPS)
    }
    a = Run(optimizer=torch.optim.SGD).record(tmp_path / "a", at=at)
    b = Run(optimizer=torch.optim.SGD).record(
        tmp_path / "b", at=at | {3: lambda run: (at[3](run), torch.rand(1))}
    )
    assert verdict(a, b) == ("generator", 3)


def test_a_new_optimizer_in_one_record_goes_on_counting(plain, tmp_path):
    def reload(run):
        state, run.optimizer = run.optimizer.state_dict(), torch.optim.AdamW(run.model.parameters())
        run.optimizer.load_state_dict(state)

    assert verdict(plain, Run().record(tmp_path, at={3: reload, 6: setting("gain", 2)})) == ("values", 6)


class Accumulating(Run):
    parts = 2

    def step(self, step):
        self.optimizer.zero_grad()
        for x, y in zip(*(each.chunk(self.parts) for each in self.batch_of(step)), strict=True):
            (self.loss(x, y) / self.parts).backward()
        self.optimizer.step()


def test_accumulation(tmp_path):
    def last_row_changed(step):
        x, y = batch_of(step)
        return torch.cat([x[:-1], x[:1]]), y

    a = Accumulating(rate=0).record(tmp_path / "a")
    b = Accumulating(rate=0).record(tmp_path / "b", at={4: setting("batch_of", last_row_changed)})
    assert verdict(a, b) == ("data", 4)
    assert verdict(a, Run(rate=0).record(tmp_path / "c")) == ("rounding", None)
    assert verdict(a, Run(rate=0).record(tmp_path / "d", at={4: setting("batch_of", last_row_changed)})) == (
        "inconclusive",
        4,
    )


class Adversarial(Run):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(4, 1)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters())

    def step(self, step):
        noise, real = self.batch_of(step)
        fake = self.model(noise)
        for optimizer, loss in (
            (
                self.critic_optimizer,
                lambda: self.critic(fake.detach()).mean() - self.critic(real).tanh().mean(),
            ),
            (self.optimizer, lambda: -self.critic(fake).mean()),
        ):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        ({1: nudge}, ("rounding", None)),
        ({1: nudge, 5: setting("gain", 1.01)}, ("values", 5)),
        ({5: FAULTS["targets"][1]}, ("data", 5)),
        ({5: FAULTS["lr"][1]}, ("weights", 5)),
    ],
)
def test_two_optimizers_make_one_step(tmp_path, at, expected):
    assert (
        verdict(Adversarial().record(tmp_path / "a"), Adversarial().record(tmp_path / "b", at=at)) == expected
    )


@pytest.mark.parametrize("grad", [False, True])
def test_a_validation_pass_is_no_part_of_a_step(plain, tmp_path, grad):
    def validate(run):
        with torch.set_grad_enabled(grad):
            run.model.eval()(batch_of(50)[0])
        run.model.train()

    assert verdict(plain, Run().record(tmp_path, at={3: validate})) == ("identical", None)


def test_nor_is_the_validation_of_a_copy_that_stays_in_eval_mode(plain, tmp_path):
    average = Net().eval()
    at = {3: lambda run: average(batch_of(50)[0]).sum().item()}
    assert verdict(plain, Run().record(tmp_path, at=at)) == ("identical", None)


class TwoTowers(Run):
    """The first is trained in eval mode, as to keep its batch norms as they are."""

    def __init__(self, wrap=lambda model: model):
        super().__init__()
        self.tower, self.shift = wrap(Net().eval()), 0.0
        self.optimizer.add_param_group({"params": list(self.tower.parameters())})

    def loss(self, x, y):
        return F.mse_loss(self.tower(x.flip(0) + self.shift).tanh(), self.forward(x))


@pytest.mark.parametrize("wrap", [lambda model: model, partial(torch.compile, backend="aot_eager")])
def test_a_tower_in_eval_mode_is_a_part_of_the_step(tmp_path, wrap):
    a = TwoTowers().record(tmp_path / "a")
    assert rngparity.diff(a, TwoTowers(wrap).record(tmp_path / "b")).ok
    assert verdict(a, TwoTowers(wrap).record(tmp_path / "c", at={3: setting("shift", 0.01)})) == ("data", 3)


def test_frozen_parameters_that_differ_are_weights(tmp_path):
    for name, shift in ("a", 0), ("b", 0.1):
        run = Run(optimizer=lambda parameters, lr: SGD(list(parameters)[2:], lr))
        run.model.first.requires_grad_(False).bias.add_(shift)
        run.record(tmp_path / name)
    assert verdict(tmp_path / "a", tmp_path / "b") == ("weights", 0)


def test_results_that_differ_with_no_batch_in_sight_are_inconclusive(tmp_path):
    def recorded(name, at):
        run = Run()
        run.forward = lambda x: F.linear(x, run.model.first.weight)[:, :4] * run.model.gain
        return run.record(tmp_path / name, at=at)

    a = recorded("a", {})
    assert verdict(a, recorded("b", {})) == ("identical", None)
    assert verdict(a, recorded("c", {3: setting("gain", 2)})) == ("inconclusive", 3)


def test_a_loop_with_no_optimizer_marks_its_steps(tmp_path):
    def sampled(name, at_four=lambda: None):
        torch.manual_seed(0)
        model, x = Net(), torch.ones(8, 12)
        with rngparity.record(tmp_path / name), torch.no_grad():
            for step in range(6):
                if step == 4:
                    at_four()
                with rngparity.mark_step() as keep:
                    x = model(x).repeat(1, 3) + torch.randn_like(x)
                    keep(x)
        return tmp_path / name

    a = sampled("a")
    assert rngparity.diff(a, sampled("b")).compared == (0, 5)
    assert verdict(a, tmp_path / "b") == ("identical", None)
    assert verdict(a, sampled("c", lambda: torch.rand(1))) == ("generator", 4)


def test_marked_steps_that_hold_nothing_are_inconclusive(tmp_path):
    for name in "ab":
        with rngparity.record(tmp_path / name), rngparity.mark_step():
            pass
    assert verdict(tmp_path / "a", tmp_path / "b") == ("inconclusive", 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_term_that_is_ramped_up_is_no_rounding(tmp_path, dtype):
    def recorded(slope):
        run = Run(wrap=torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32))
        plain = run.loss
        run.loss = lambda x, y: plain(x, y) + slope * len(run.losses) * run.model.first.weight.square().sum()
        return run.record(tmp_path / str(slope), 30)

    difference = rngparity.diff(recorded(0), recorded(2e-6))
    assert (difference.ok, difference.step) == (False, 1)


@pytest.mark.parametrize(("decay", "expected"), [(1e-3, ("weights", 0)), (0, ("rounding", None))])
def test_adam_against_adamw(tmp_path, decay, expected):
    a = Run(optimizer=partial(torch.optim.Adam, weight_decay=decay)).record(tmp_path / "a")
    b = Run(optimizer=partial(torch.optim.AdamW, weight_decay=decay)).record(tmp_path / "b", at={0: nudge})
    assert verdict(a, b) == expected


def test_running_statistics_that_are_lost_are_weights(tmp_path):
    def recorded(name, at):
        return Run(activation=nn.BatchNorm1d(16)).record(tmp_path / name, at=at)

    whole = recorded("whole", {})
    assert verdict(whole, recorded("rounded", {1: nudge})) == ("rounding", None)
    lost = rngparity.diff(
        whole, recorded("lost", {5: lambda run: run.model.activation.reset_running_stats()})
    )
    assert (lost.cause, lost.step, lost.evidence["weights"]) == ("weights", 5, "the model's buffers differ")


def test_a_loss_scale_counts_only_if_it_reaches_the_gradients(plain, tmp_path):
    def scaled(run):
        loss = run.loss
        run.loss = lambda x, y: loss(x, y) * 1024

    def unscaled(run):
        scaled(run)
        run.after_backward = lambda: [each.grad.div_(1024) for each in run.model.parameters()]

    assert verdict(plain, Run().record(tmp_path / "a", at={3: unscaled})) == ("identical", None)
    assert verdict(plain, Run().record(tmp_path / "b", at={3: scaled})) == ("values", 3)


def test_twin_optimizers_that_start_late_keep_the_count(tmp_path):
    def with_critics(run):
        critics = [SGD(nn.Linear(2, 2).parameters(), 0.1) for _ in range(2)]
        step = run.optimizer.step
        run.optimizer.step = lambda: [step(), *(critic.step() for critic in critics)]

    a = Run().record(tmp_path / "a", at={2: with_critics})
    b = Run().record(tmp_path / "b", at={2: with_critics, 6: lambda _: torch.rand(1)})
    assert verdict(a, b) == ("generator", 6)


def test_a_pass_that_is_only_logged_is_no_other_batch(tmp_path):
    logged = Run(rate=0).record(tmp_path / "b", at={3: lambda run: run.model(torch.ones(2, 12))})
    assert verdict(Run(rate=0).record(tmp_path / "a"), logged) == ("identical", None)


@pytest.mark.parametrize(
    ("crash", "how"), [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: sys.exit(3), "exit status 3")]
)
def test_a_run_that_broke_off_is_not_ok(plain, tmp_path, crash, how):
    failed = tmp_path / "failed"
    with pytest.raises((ZeroDivisionError, SystemExit)):
        Run().record(failed, at={4: crash})
    assert verdict(plain, failed) == verdict(failed, plain) == ("inconclusive", 4)
    assert f"ends after 4 updates: its run failed ({how})" in str(rngparity.diff(plain, failed))
    assert verdict(failed, Run().record(tmp_path / "other", at={2: setting("gain", 2)})) == ("values", 2)
    assert rngparity.diff(failed, resumed(tmp_path / "its resume", torch.optim.AdamW, 2)).ok
    assert rngparity.diff(plain, Run().record(tmp_path / "short by design", 4)).ok


def test_a_run_that_lightning_stopped_on_a_signal_broke_off(plain, tmp_path):
    class SIGTERMException(SystemExit):
        """As Lightning's, whose exit status is 0."""

    def preempt(_):
        raise SIGTERMException

    with pytest.raises(SIGTERMException):
        Run().record(tmp_path, at={4: preempt})
    assert verdict(plain, tmp_path) == ("inconclusive", 4)


def test_float64_runs_are_held_to_float64s_rounding(tmp_path):
    def recorded(name, **at):
        run = Run()
        run.model.double()
        run.batch_of = lambda step: [each.double() for each in batch_of(step)]
        run.loss = lambda x, y: F.mse_loss(run.model(x), y)
        return run.record(tmp_path / name, at={1: at.get("one", id), 5: at.get("five", id)})

    first, last_places = recorded("first"), setting("gain", 1 + 2**-50)
    honest = rngparity.diff(first, recorded("honest", one=last_places))
    assert honest.cause == "rounding" and "Only the loss is compared to float64's precision" in str(honest)
    faulty = recorded("faulty", one=last_places, five=setting("gain", 1 + 1e-7))
    assert verdict(first, faulty) == ("inconclusive", 5)
    assert "more than float64's rounding" in str(rngparity.diff(first, faulty))
    assert rngparity.diff(first, faulty, precision=torch.float32).ok


@pytest.mark.parametrize("has_drifted", [False, True])
@pytest.mark.parametrize("what", ["outputs", "gradients"])
def test_a_rescale_is_found_below_the_floor_of_16_bits(tmp_path, what, has_drifted):
    def recorded(name, at):
        return Run(wrap=torch.autocast("cpu", torch.bfloat16), optimizer=SGD).record(tmp_path / name, at=at)

    def scale_all(run):
        for parameter in run.model.parameters():
            parameter.register_hook(lambda gradient: gradient * 1.025)

    honest = {0: setting("activation", lambda x: x.float().tanh())} if has_drifted else {}
    first, fault = recorded("first", {}), {5: setting("gain", 1.025) if what == "outputs" else scale_all}
    assert rngparity.diff(first, recorded("honest", honest)).ok
    difference = rngparity.diff(first, recorded("scaled", honest | fault))
    assert (difference.cause, difference.step) == ("values", 5)
    assert what in difference.explanation and "nearly a multiple" in difference.explanation


@pytest.mark.parametrize(("length", "expected"), [(1, ("inconclusive", 1)), (50, ("values", 1))])
def test_one_number_has_no_direction(tmp_path, length, expected):
    """It can only move along itself, here by two units in its last place."""

    def recorded(name, noise, gain):
        with rngparity.record(tmp_path / name):
            for value in 1, gain:
                with rngparity.mark_step() as keep:
                    keep(torch.full((length,), value, dtype=torch.bfloat16), torch.tensor(noise))
        return tmp_path / name

    assert verdict(recorded("a", 0.0, 1), recorded("b", 1e-9, 1 + 2**-6)) == expected


@pytest.mark.parametrize("has_c", [True, False])
def test_an_edit_of_the_gradients_is_found_beneath_the_drift(tmp_path, monkeypatch, has_c):
    if not has_c:
        monkeypatch.setattr(cpu_sketches, "library", lambda: None)

    def recorded(name, activation, edit=None, at=5):
        run = Run(wrap=torch.autocast("cpu", torch.bfloat16), optimizer=SGD, activation=activation)
        editing = setting("after_backward", lambda: edit(run.model.first.weight.grad))
        return run.record(tmp_path / name, at={at: editing} if edit else {})

    def finer(x):
        return x.float().tanh()

    def noise(gradient):
        gradient += 5e-3 * gradient.roll(1)

    first = recorded("first", torch.tanh)
    noisy = rngparity.diff(first, recorded("noisy", finer, noise))
    assert (noisy.cause, noisy.step) == ("values", 5)
    assert "only the second run changes its gradients" in noisy.explanation
    assert not noisy.comparison.drift.results["gradients"].differs.any()
    assert rngparity.diff(recorded("both", torch.tanh, noise), tmp_path / "noisy").ok
    assert rngparity.diff(first, recorded("clipped", finer, lambda gradient: gradient.mul_(0.995))).ok


def test_an_edit_that_the_other_run_makes_in_its_loss_is_no_fault(tmp_path):
    def in_loss(run):
        loss = run.loss
        run.loss = lambda x, y: (value := loss(x, y)) + (value - value.detach()) / 3

    def after_backward(run):
        run.after_backward = lambda: [each.grad.mul_(4 / 3) for each in run.model.parameters()]

    a, b = (
        Run().record(tmp_path / each.__name__, at={1: nudge, 5: each} if each is in_loss else {5: each})
        for each in (in_loss, after_backward)
    )
    assert verdict(a, b) == ("rounding", None)


def test_in_float32_a_rescale_within_the_growth_of_rounding_is_no_fault(tmp_path):
    base, noise = torch.randn(2, 50)
    sizes = [1e-6 * 4**step for step in range(5)]
    drifted = [*(base + size * noise for size in sizes), base * (1 + 6 * sizes[-1])]
    for name, outputs in ("a", [base] * len(drifted)), ("b", drifted):
        with rngparity.record(tmp_path / name):
            for output in outputs:
                with rngparity.mark_step() as keep:
                    keep(output)
    assert verdict(tmp_path / "a", tmp_path / "b") == ("rounding", None)


@pytest.mark.parametrize("has_c", [True, False])
@pytest.mark.parametrize("scale", [2.0**10, 1000.0, 2.0**-2])
def test_an_edit_is_seen_through_a_grad_scaler(tmp_path, monkeypatch, has_c, scale):
    if not has_c:
        monkeypatch.setattr(cpu_sketches, "library", lambda: None)

    def recorded(name, activation, when=None):
        run = Run(wrap=torch.autocast("cpu", torch.bfloat16), optimizer=SGD, activation=activation)
        scaler = torch.amp.GradScaler("cpu", scale, growth_interval=2)
        with rngparity.record(tmp_path / name):
            for step in range(STEPS):
                run.optimizer.zero_grad()
                scaler.scale(run.loss(*batch_of(step))).backward()
                if when == "unscaled":
                    scaler.unscale_(run.optimizer)
                if when and step == 5:
                    run.model.first.weight.grad += 5e-3 * run.model.first.weight.grad.roll(1)
                scaler.step(run.optimizer)
                scaler.update()
        return tmp_path / name

    def finer(x):
        return x.float().tanh()

    first = recorded("first", torch.tanh)
    assert rngparity.diff(first, recorded("honest", finer)).ok
    for when in "scaled", "unscaled":
        assert verdict(first, recorded(when, finer, when)) == ("values", 5)


class WithAnIdleBias(Run):
    """A norm cancels the first bias, so Adam takes it far apart on the rounding errors of its gradient."""

    def __init__(self, **options):
        super().__init__(rate=0, activation=lambda x: F.batch_norm(x, None, None, training=True), **options)


@pytest.mark.parametrize("fault", [None, "gradient", "targets"])
def test_weights_that_have_no_effect_hide_no_fault_where_the_outputs_are_unseen(tmp_path, fault):
    run = WithAnIdleBias()
    run.loss = torch.compile(run.loss, backend="eager")
    at = {1: nudge} | ({6: FAULTS[fault][1]} if fault else {})
    difference = rngparity.diff(WithAnIdleBias().record(tmp_path / "a"), run.record(tmp_path / "b", at=at))
    assert difference.comparison.drift.weights[5] > 1e-3
    assert (difference.cause, difference.step) == (("values", 6) if fault else ("rounding", None))


class WarmingUp(Run):
    """In bfloat16, with a small term of the loss whose weight is `warmth`."""

    warmth = 1

    def __init__(self):
        super().__init__(wrap=torch.autocast("cpu", torch.bfloat16))

    def loss(self, x, y):
        outputs = self.forward(x).float()
        return F.mse_loss(outputs, y) + 0.02 * self.warmth * outputs.square().mean()


def test_another_loss_after_a_resume_is_not_rounding(tmp_path):
    start = 5
    whole = WarmingUp().record(tmp_path / "a")
    assert verdict(whole, WarmingUp().train(start).record(tmp_path / "b", start=start)) == ("identical", None)
    cold = WarmingUp().train(start).record(tmp_path / "c", start=start, at={start: setting("warmth", 0)})
    assert verdict(whole, cold) == ("inconclusive", start)


def test_a_16_bit_loss_may_round_otherwise_from_the_start(tmp_path):
    narrow = Run(wrap=torch.autocast("cpu", torch.bfloat16))
    narrow.loss = lambda x, y: F.mse_loss(narrow.forward(x), y.bfloat16())
    narrow.record(tmp_path / "a")
    wide = Run(wrap=torch.autocast("cpu", torch.bfloat16)).record(tmp_path / "b")
    assert verdict(tmp_path / "a", wide) == ("rounding", None)


def test_a_resume_with_other_frozen_weights(tmp_path):
    def run_from(step):
        run = Run(optimizer=lambda parameters, lr: torch.optim.AdamW(list(parameters)[2:], lr))
        run.model.first.requires_grad_(False)
        return run.train(step)

    whole, rest = run_from(0).record(tmp_path / "a"), run_from(5)
    rest.model.first.bias.add_(0.1)
    difference = rngparity.diff(whole, rest.record(tmp_path / "b", start=5))
    assert (difference.cause, difference.step) == ("weights", 5) and "other frozen" in str(difference)


@pytest.mark.parametrize(("divisor", "expected"), [(3, ("rounding", None)), (1, ("values", 0))])
def test_an_accumulating_loop_may_divide_the_gradients_in_the_place_of_the_loss(tmp_path, divisor, expected):
    def recorded(name, of_loss, of_gradients):
        run = Run(optimizer=SGD)
        with rngparity.record(tmp_path / name):
            for step in range(4):
                run.optimizer.zero_grad()
                for part in range(3):
                    (run.loss(*batch_of(3 * step + part)) / of_loss).backward()
                torch._foreach_div_([each.grad for each in run.model.parameters()], of_gradients)
                run.optimizer.step()
        return tmp_path / name

    assert verdict(recorded("a", 3, 1), recorded("b", 1, divisor)) == expected


def test_an_optimizer_that_takes_over_more_layers_begins_a_step(tmp_path):
    def recorded(name, at):
        run = Run(optimizer=lambda parameters, lr: torch.optim.AdamW(list(parameters)[2:], lr))
        unfreeze = {3: lambda run: setattr(run, "optimizer", torch.optim.AdamW(run.model.parameters()))}
        return run.record(tmp_path / name, at=unfreeze | at)

    assert verdict(recorded("a", {}), recorded("b", {6: setting("gain", 2)})) == ("values", 6)
