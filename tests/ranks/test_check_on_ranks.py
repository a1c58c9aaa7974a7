"""`check` in a process group of four."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from test_pins_on_ranks import Layer, square, step
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import rngparity
from rngparity import Executor, check
from rngparity.compat.collectives import without_other_ranks

pytestmark = [pytest.mark.sampled, pytest.mark.usefixtures("four_ranks")]
COSTLY = ["backward", "values", "ranks"]  # they ask the most of a wrapper


def everywhere(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def verdicts(report):
    found = {
        name: {p: str(o.status) for p, o in each.outcomes.items()} for name, each in report.executors.items()
    }
    assert everywhere((found, report.ok)) == [(found, report.ok)] * 4
    return found


def sharded(model):
    mesh = init_device_mesh("cpu", (4,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def noisy(x):
    return F.dropout(x) + torch.rand_like(x)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded])
def test_a_data_parallel_model_passes_and_trains_on_as_before(wrap):
    model = nn.Sequential(Layer(6, 64), nn.Linear(64, 6))
    checked, untouched = wrap(copy.deepcopy(model)), wrap(model)
    x = torch.randn(2 + dist.get_rank(), 6)
    report = check(checked, x, executors=["aot_eager"], properties=COSTLY)
    assert report.ok and verdicts(report)["aot_eager"]["ranks"] == "pass", str(report)
    torch.testing.assert_close(step(checked, x), step(untouched, x), rtol=0, atol=0)
    assert (
        check(checked, x, executors=["eager"], properties=["backward"]).status("eager", "backward") == "pass"
    )
    torch.testing.assert_close(step(checked, x), step(untouched, x), rtol=0, atol=0)


@pytest.mark.rest
def test_a_tensor_parallel_model_passes_once_it_is_pinned():
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    model = parallelize_module(
        nn.Sequential(nn.Linear(8, 32), nn.Dropout(), nn.Linear(32, 8)), square()["tensor"], plan
    )
    report = check(model, torch.randn(16, 8), executors=["aot_eager+pin_philox"], properties=COSTLY)
    assert report.ok and verdicts(report)["aot_eager+pin_philox"]["ranks"] == "pass", str(report)


@pytest.mark.parametrize(("position", "expected"), [(1, "inconclusive"), (2, "pass")])
def test_a_draw_on_a_shard_that_is_a_plain_tensor_is_no_pass(position, expected):
    layers = [nn.Linear(8, 32), nn.Linear(32, 8)]
    for layer, style in zip(layers, (ColwiseParallel(), RowwiseParallel()), strict=True):
        parallelize_module(layer, square()["tensor"], style)
    layers.insert(position, nn.Dropout())
    report = check(nn.Sequential(*layers), torch.randn(16, 8), executors=["eager"], properties=["ranks"])
    assert verdicts(report) == {"eager": {"ranks": expected}}, str(report)


@pytest.mark.rest
def test_shards_with_the_same_numbers_are_found_and_mended():
    x = distribute_tensor(torch.rand(7, 30) + 1, square(), [Replicate(), Shard(0)])
    report = check(noisy, x, executors=["aot_eager"])
    assert [name for name, status in verdicts(report)["aot_eager"].items() if status == "fail"] == ["ranks"]
    (finding,) = report.findings
    assert finding.cause == "merged" and finding.draws[0].op == "dropout" and "philox" in finding.mend
    assert report.statuses_that_count == {"pass", "fail", "skipped"}, str(report)


def seeding(seed_of):
    """An executor that seeds each call anew, from a number that it draws."""

    def compile(fn):
        compiled = torch.compile(fn, backend="eager")

        def run(*args):
            torch.manual_seed(seed_of(int(torch.randint(2**40, ()))))
            return compiled(*args)

        return run

    return Executor("seeding", compile)


def test_copies_that_differ_are_found():
    x = distribute_tensor(torch.rand(7, 30) + 1, square(), [Replicate(), Replicate()])
    apart = seeding(lambda drawn: drawn + (dist.get_rank() == 2))
    report = check(noisy, x, executors=[apart, "dynamo"], properties=["ranks"], try_mends=False)
    assert verdicts(report) == {"seeding": {"ranks": "fail"}, "dynamo": {"ranks": "pass"}}, str(report)
    assert "ranks 0 and 2" in str(report.findings[0])


def test_ranks_that_are_seeded_apart_and_share_their_masks_are_found():
    def rank_blind(fn):
        compiled = torch.compile(fn, backend="eager")

        def run(*args):
            torch.manual_seed(torch.initial_seed() % (2**16 + 1))
            return compiled(*args)

        return run

    executors = [Executor("blind", rank_blind), "dynamo"]
    report = check(noisy, torch.rand(200) + 1, executors=executors, properties=["ranks"], try_mends=False)
    assert verdicts(report) == {"blind": {"ranks": "fail"}, "dynamo": {"ranks": "pass"}}, str(report)


@pytest.mark.parametrize("where", ["the compiler", "the program", "the arguments"])
def test_a_failure_on_one_rank_is_an_error_on_all(where):
    def fail(here):
        if here == where and dist.get_rank() == 1:
            raise RuntimeError("only here")

    def program(x):
        fail("the program")
        return functional.all_reduce(F.dropout(x), "sum", dist.group.WORLD) + 1

    failing = Executor("failing", lambda fn: fail("the compiler") or torch.compile(fn, backend="eager"))
    options = {"executors": [failing], "properties": ["replay", "ranks"], "try_mends": False}
    report = check(program, lambda _: fail("the arguments") or torch.ones(200), **options)
    assert verdicts(report) == {"failing": {"replay": "error", "ranks": "error"}}
    assert "on rank 1" in str(report) and "only here" in str(report)


def test_a_failure_on_every_rank_is_raised():
    with pytest.raises(rngparity.ProgramError, match="fails in eager"):
        check(lambda x: x @ x.T @ x.T, torch.ones(2, 3), executors=["dynamo"], properties=["ranks"])
    with pytest.raises(rngparity.UsageError, match="ranks 0 and 1 must give check the same"):
        check(noisy, torch.ones(2), executors=["dynamo"], properties=["ranks"], seed=dist.get_rank())
    with pytest.raises(rngparity.RngParityError, match="no_such"):
        executor = "no_such" if dist.get_rank() == 1 else "dynamo"
        check(noisy, torch.ones(2), executors=[executor], properties=["ranks"])


def test_one_rank_can_check_a_plain_model():
    if dist.get_rank() == 0:
        report = check(noisy, torch.ones(200), executors=["dynamo"], properties=["replay"])
        assert report.ok and not report.notes


def test_without_the_other_ranks_they_contribute_zeros():
    rank, world = dist.get_rank(), dist.group.WORLD
    own, zeros = torch.arange(1.0, 5), torch.zeros(4, 4)
    if rank % 2:  # nothing waits for the even ranks
        with without_other_ranks():
            summed = functional.all_reduce(own, "sum", world)
            gathered = DTensor.from_local(own[None], init_device_mesh("cpu", (4,)), [Shard(0)]).full_tensor()
            scattered = functional.reduce_scatter_tensor(own, "sum", 0, world)
            exchanged = functional.all_to_all_single(own, None, None, world)
            listed = list(torch.ones(4, 4))
            dist.all_gather(listed, own)
        zeros[rank] = own
        expected = [own, zeros, own[rank, None], own * (torch.arange(4) == rank), zeros]
        assert all(map(torch.equal, [summed, gathered, scattered, exchanged, torch.stack(listed)], expected))
    assert everywhere(rank) == [0, 1, 2, 3]
