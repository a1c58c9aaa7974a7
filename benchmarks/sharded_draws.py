"""What becomes of dropout on a DTensor when two ranks have one seed. A fake group plays each in turn.

python benchmarks/sharded_draws.py cpu
rngparity simulate benchmarks/sharded_draws.py cuda
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import rngparity

WAYS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda fn: fn,
    "aot_eager": lambda fn: torch.compile(fn, backend="aot_eager"),
    "inductor": torch.compile,
    "inductor+pin_philox": lambda fn: rngparity.pin(fn, "inductor", "philox"),
}


def dropout(x: torch.Tensor) -> torch.Tensor:
    return F.dropout(x, 0.5)


def masks(device: str, rank: int) -> dict[tuple[str, Placement], torch.Tensor]:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    mesh, found = init_device_mesh(device, (2,)), {}
    for name, way in WAYS.items():
        for placement in Shard(0), Replicate():
            torch.compiler.reset()
            torch.manual_seed(0)
            x = DTensor.from_local(torch.ones(64, 64, device=device), mesh, [placement])
            try:
                found[name, placement] = way(dropout)(x).to_local().cpu() != 0
            except Exception as error:
                print(f"rank {rank}: {name} raises {type(error).__name__} for {placement!r}")
    dist.destroy_process_group()
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    first, second = (masks(device, rank) for rank in range(2))
    for (name, placement), mask in first.items():
        share = (mask == second[name, placement]).float().mean()
        print(f"{name:<20} {placement!r:<14} {share:.0%} of the two ranks' masks agree")
