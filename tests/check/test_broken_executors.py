"""Each property catches the executor that breaks it, and leaves the others alone."""

import broken_executors as broken
import pytest
import torch
import torch.nn.functional as F

import rngparity

pytestmark = pytest.mark.sampled

X = torch.linspace(1, 2, 96).reshape(8, 12)
STREAM_PROPERTIES = [
    "replay", "fresh", "requires_grad", "outputs", "eager", "independence", "backward", "distribution",
]  # fmt: skip


def two_draws(x):
    return x * torch.rand_like(x), x + torch.rand_like(x)


def mixed_draws(x):
    return (x * torch.rand_like(x) + torch.rand_like(x)).tanh()


def dropout(x):
    return F.dropout(x.sin(), 0.3)


def unused_first(x):
    torch.rand_like(x)
    return x * torch.rand_like(x)


def normal(x):
    return x * torch.randn_like(x)


def causes(fn, executor, **options):
    options |= {"properties": STREAM_PROPERTIES, "try_mends": False}
    report = rngparity.check(fn, X, executors=[executor], **options)
    return {finding.property: finding.cause for finding in report.findings}, report


@pytest.mark.parametrize(
    "executor", [broken.honest, broken.honest_tracer, broken.own_numbers], ids=lambda e: e.name
)
@pytest.mark.parametrize("fn", [two_draws, mixed_draws, dropout, unused_first])
def test_honest_executors_pass(fn, executor):
    _, report = causes(fn, executor)
    assert report.ok, report
    assert report.status(executor, "outputs") == report.status(executor, "backward") == "pass"
    assert "not verified" in str(report)


@pytest.mark.parametrize(
    ("executor", "fn", "expected"),
    [
        (broken.rewinding, two_draws, {"fresh": "frozen"}),
        (broken.shifted, two_draws, {"eager"}),
        (broken.trailing, two_draws, {"eager"}),
        (broken.grad_dependent, two_draws, {"requires_grad"}),
        (broken.no_grad_dependent, dropout, {"requires_grad"}),
        (broken.output_dependent, two_draws, {"outputs"}),
        (broken.output_dependent, mixed_draws, {"outputs"}),
        (broken.dropping, two_draws, {"outputs": "dropped"}),
        (broken.dropping, unused_first, {"outputs": "dropped"}),
        (broken.redrawing, dropout, {"backward": "redrawn"}),
        (broken.redrawing_from_own_seed, dropout, {"backward"}),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_only_the_broken_promise_is_reported(executor, fn, expected):
    found, report = causes(fn, executor)
    assert (found if isinstance(expected, dict) else set(found)) == expected, report
    assert not report.ok


@pytest.mark.parametrize("executor", [broken.unseeded, broken.warming_up], ids=lambda e: e.name)
def test_replay(executor):
    assert "replay" in causes(two_draws, executor)[0]


def test_require_eager_holds_every_executor_to_eagers_numbers():
    assert set(causes(two_draws, broken.own_numbers, require_eager=True)[0]) == {"eager"}


@pytest.mark.parametrize("level", ["calls", "kernels"])
@pytest.mark.parametrize("fn", [two_draws, mixed_draws])
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda own, first: own if first is None else first.clone(), "merged"),
        (lambda own, first: own if first is None else (1 - first) % 1, "unknown"),
        (
            lambda own, first: own if first is None else torch.where(own * 1024 % 1 < 0.5, first, own),
            "merged",
        ),
    ],
    ids=["copied", "mirrored", "half copied"],
)
def test_independence(edit, cause, fn, level):
    found, report = causes(fn, broken.editing(edit, level))
    assert found == {"independence": cause}, report
    assert [draw.index for draw in report.findings[0].draws] == [0, 1]


@pytest.mark.parametrize(
    ("fn", "edit", "cause"),
    [
        (two_draws, lambda own, _: own.masked_fill(own < 1e-4, 1.0), "range"),
        (normal, lambda own, _: own.masked_fill(own.abs() < 1.3e-4, torch.nan), "range"),
        (two_draws, lambda own, _: (own * 4096).floor() / 4096, "resolution"),
        (two_draws, lambda own, _: own**1.1, "algorithm"),
        (normal, lambda own, _: own * 1.1, None),
        (normal, lambda own, _: own.clamp(-3.5, 3.5), None),
    ],
    ids=["a one in 10,000", "a NaN in 10,000", "12 bits", "skewed", "wider", "no tails"],
)
def test_distribution(fn, edit, cause):
    found, report = causes(fn, broken.editing(edit))
    assert set(found) == {"distribution"}, report
    assert cause in (None, found["distribution"])


def test_one_frozen_draw_beside_a_fresh_one():
    constant = torch.rand(256 * 256)

    def edit(own, first):
        return own if first is None else constant[: own.numel()].view_as(own)

    found, report = causes(mixed_draws, broken.editing(edit))
    assert found["fresh"] == "frozen"
    assert [draw.index for draw in report.outcome("editing", "fresh").findings[0].draws] == [1]


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_single_coin_is_enough(shape):
    def coin(x):
        return x * (torch.rand_like(x) < 0.5)

    def status(executor, property):
        report = rngparity.check(
            coin, torch.ones(shape), executors=[executor], properties=[property], try_mends=False
        )
        return report.status(executor, property)

    assert status(broken.honest, "fresh") == status(broken.honest, "requires_grad") == "pass"
    assert status(broken.rewinding, "fresh") == status(broken.grad_dependent, "requires_grad") == "fail"


def test_a_fault_in_a_faint_draw_is_not_taken_for_rounding():
    def faint(x):
        return x + 1e-5 * torch.rand_like(x)

    assert "requires_grad" in causes(faint, broken.grad_dependent)[0]


def test_an_executor_that_says_it_compiled_nothing_never_passes():
    lazy = rngparity.Executor("lazy", lambda fn: fn, compiled=lambda: False)
    _, report = causes(two_draws, lazy)
    assert not report.ok
    assert {report.status(lazy, name) for name in STREAM_PROPERTIES} <= {"inconclusive", "skipped"}


def test_a_crash_is_that_executors_error_and_the_others_still_run():
    def explode(fn):
        raise NotImplementedError("no such op")

    report = rngparity.check(two_draws, X, executors=[rngparity.Executor("bad", explode), broken.honest])
    assert (report.status("bad", "replay"), report.status("honest", "replay")) == ("error", "pass")
    assert "NotImplementedError: no such op" in str(report)
    assert not report.ok
