"""Pins under DDP, FSDP2 and tensor parallelism, each against one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import rngparity
from rngparity import PinError, pin, pin_info

pytestmark = [pytest.mark.sampled, pytest.mark.usefixtures("four_ranks")]
both_streams = pytest.mark.parametrize("streams", ["eager", "philox"])
executors = pytest.mark.parametrize("executor", ["eager", "aot_eager"])


@functools.cache
def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def step(model, x, seed=0):
    torch.manual_seed(seed)
    y = model(x)
    after = torch.rand(2)
    whole(y).sin().sum().backward()
    return whole(y), [whole(each.grad) for each in model.parameters()], after


def averaged(results):
    y, gradients, after = results
    for gradient in gradients:
        dist.all_reduce(gradient)
    return y, [gradient / dist.get_world_size() for gradient in gradients], after


def standard(model, streams):
    return copy.deepcopy(model) if streams == "eager" else pin(copy.deepcopy(model), "eager", streams)


class Layer(nn.Linear):
    def forward(self, x):
        return F.dropout(F.linear(x, self.weight, self.bias))


class Stack(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(Layer(width, width) for _ in range(3))

    def forward(self, x):
        x = self.layers[0](x)
        return self.layers[2](checkpoint(self.layers[1], x, use_reentrant=False))


@both_streams
@pytest.mark.parametrize("is_outside", [False, True])
def test_ddp_with_several_buckets(is_outside, streams):
    model, x, rank = Stack(600), torch.randn(2, 600), dist.get_rank()
    expected = averaged(step(standard(model, streams), x, rank))
    pinned = pin(
        DistributedDataParallel(model, bucket_cap_mb=1) if is_outside else model, "aot_eager", streams
    )
    wrapped = pinned if is_outside else DistributedDataParallel(pinned, bucket_cap_mb=1)
    torch.testing.assert_close(step(wrapped, x, rank), expected)
    assert len(pin_info(pinned).graphs) > 1 and len(pin_info(pinned).draws) == 3


def test_the_philox_backend_refuses_to_be_split():
    model = DistributedDataParallel(Stack(600), bucket_cap_mb=1)
    model.module.compile(backend=rngparity.pin_backend("aot_eager", "philox"), fullgraph=True)
    with pytest.raises(Exception, match="DDPOptimizer splits the graph"):
        model(torch.randn(2, 600))


@both_streams
@pytest.mark.parametrize("is_outside", [False, True])
def test_fsdp2(is_outside, streams):
    model, x, rank = Stack(6), torch.randn(2, 6), dist.get_rank()
    expected, mesh = averaged(step(standard(model, streams), x, rank)), init_device_mesh("cpu", (4,))
    for layer in model.layers:
        fully_shard(layer, mesh=mesh)
    fast = (
        pin(fully_shard(model, mesh=mesh), "aot_eager", streams)
        if is_outside
        else fully_shard(pin(model, "aot_eager", streams), mesh=mesh)
    )
    fast.set_requires_gradient_sync(True)
    torch.testing.assert_close(step(fast, x, rank), expected)
    assert pin_info(fast).graphs


def every_draw(x):
    exact = (
        torch.rand_like(x),
        F.dropout(x, 0.3),
        torch.empty_like(x).bernoulli_(0.4),
        torch.native_dropout(x, 0.5, True)[0],
    )
    return (
        *exact,
        torch.randn_like(x),
        torch.empty_like(x).uniform_(-1, 2),
        torch.randint_like(x, 2**40, dtype=torch.int64),
    )


LAYOUTS = {
    "two dimensions": [Shard(0), Shard(2)],
    "one dimension twice": [Shard(1), Shard(1)],
    "an empty shard": [Shard(0), Shard(0)],
    "replicated": [Replicate(), Shard(1)],
}


@pytest.mark.parametrize(
    ("executor", "layout"),
    [*(("eager", name) for name in LAYOUTS), ("aot_eager", "an empty shard"), ("inductor", "two dimensions")],
)
def test_a_draw_on_a_dtensor_is_that_of_the_whole(executor, layout):
    x = torch.rand(2, 7, 5) + 1
    with rngparity.keyed(3):
        shards = pin(every_draw, executor, "philox")(distribute_tensor(x, square(), LAYOUTS[layout]))
    with rngparity.keyed(3):
        expected = pin(every_draw, "eager", "philox")(x)
    assert all(list(each.placements) == LAYOUTS[layout] for each in shards)
    torch.testing.assert_close([whole(each) for each in shards], list(expected))


def test_eagers_streams_give_each_rank_its_own_numbers():
    def draws(fn):
        torch.manual_seed(dist.get_rank())
        return [each.to_local() for each in fn(x)], torch.rand(2)

    x = distribute_tensor(torch.rand(2, 7, 5), square(), LAYOUTS["two dimensions"])
    torch.testing.assert_close(draws(pin(every_draw, "aot_eager")), draws(every_draw))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)

    def attend(self, x):
        heads = self.up(x).unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3, is_causal=True)
        return self.down(F.dropout(mixed.transpose(1, 2).flatten(2), 0.2))

    def forward(self, x):
        return F.dropout(checkpoint(self.attend, F.dropout(self.norm(x), 0.2), use_reentrant=False), 0.2)


@executors
def test_tensor_and_sequence_parallelism_have_the_numbers_of_one_process(executor):
    model, x, mesh = Block(), torch.randn(3, 6, 8), square()["tensor"]
    expected = step(standard(model, "philox"), x)
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "down": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    fast = pin(parallelize_module(model, mesh, plan), executor, "philox")
    torch.testing.assert_close(
        step(fast, distribute_tensor(x, mesh, [Shard(1)])), expected, rtol=1e-4, atol=1e-4
    )


@executors
def test_weights_that_fsdp2_and_tensor_parallelism_shard_are_initialised_as_whole_ones(executor):
    def initialised(layer):
        with rngparity.keyed(5), torch.no_grad():
            pin(lambda: (layer.weight.normal_(0, 0.02), nn.init.uniform_(layer.bias)), executor, "philox")()
        return [whole(each) for each in layer.parameters()]

    sharded = parallelize_module(nn.Linear(3, 12), square()["tensor"], ColwiseParallel())
    torch.testing.assert_close(
        initialised(fully_shard(sharded, mesh=square()["data"])), initialised(nn.Linear(3, 12))
    )


@executors
def test_ranks_that_disagree_about_the_key_all_raise(executor):
    fast, x = (
        pin(lambda x: F.dropout(x), executor, "philox"),
        distribute_tensor(torch.ones(4, 4), square(), [Shard(0), Shard(1)]),
    )
    with rngparity.keyed(int(dist.get_rank() == 3)), pytest.raises(PinError, match="have different keys"):
        fast(x)
    if dist.get_rank() == 0:  # a call that draws on no DTensor waits for nobody
        assert fast(torch.ones(64)).count_nonzero() < 64


@executors
def test_ranks_that_disagree_about_the_rows_of_one_dtensor_all_raise(executor):
    fast, rank = pin(lambda x: F.dropout(x), executor, "philox"), dist.get_rank()
    x = distribute_tensor(torch.ones(2, 4), square(), [Replicate(), Shard(1)])
    with (
        rngparity.keyed(0, rows=(2 * rank, 2 * rank + 2, 8)),
        pytest.raises(PinError, match="different rows"),
    ):
        fast(x)


def test_what_cannot_be_placed_is_refused():
    partial = DTensor.from_local(torch.full((4,), 0.2), square()["data"], [Partial()])
    with pytest.raises(PinError, match="holds partial results"):
        pin(torch.bernoulli, "eager", "philox")(partial)
