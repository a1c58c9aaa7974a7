"""Train one small transformer with dropout in five parallel layouts, pinned and not, and plot the losses.

Every run has the same weights and batches. It starts two CPU processes, with gloo on loopback.
Needs matplotlib.
"""

import argparse
import os
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pinned_training import Curves, plot, widest_gap
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import rngparity

SYMBOLS, TOKENS, WIDTH, HEAD_WIDTH, BATCH, DROPOUT, RANKS = 16, 16, 32, 8, 8, 0.2, 2
LAYOUTS = ("one process", "accumulation", "DDP", "FSDP2", "tensor parallelism")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(6))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        q, k, v = (
            each(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        heads = F.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT, is_causal=True)
        x = x + F.dropout(self.out(heads.transpose(1, 2).flatten(2)), DROPOUT)
        return x + self.down(F.dropout(F.gelu(self.up(self.mlp_norm(x))), DROPOUT))


def laid_out(model: nn.Sequential, layout: str, is_pinned: bool) -> nn.Module:
    mesh = init_device_mesh("cpu", (RANKS,))
    for block in model[1:-1]:
        if layout == "FSDP2":
            fully_shard(block, mesh=mesh)
        elif layout == "tensor parallelism":
            # Only a DTensor tells a pin which shard it is.
            plan = {name: ColwiseParallel(use_local_output=not is_pinned) for name in ("q", "k", "v", "up")}
            parallelize_module(block, mesh, plan | {"out": RowwiseParallel(), "down": RowwiseParallel()})
    if layout == "FSDP2":
        return fully_shard(model, mesh=mesh)
    return DistributedDataParallel(model) if layout == "DDP" else model


def own_rows(layout: str) -> list[tuple[int, int]]:
    """The micro-batches that this rank runs in a step."""
    if layout in ("DDP", "FSDP2"):
        return [(dist.get_rank() * BATCH // RANKS, (dist.get_rank() + 1) * BATCH // RANKS)]
    size = 2 if layout == "accumulation" else BATCH
    return [(start, start + size) for start in range(0, BATCH, size)]


def train(layout: str, executor: str | None, steps: int) -> list[float]:
    """The task is to continue counting, in strides of 1 to 3. With no executor, nothing is pinned."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(SYMBOLS, WIDTH), Block(), Block(), nn.Linear(WIDTH, SYMBOLS))
    starts, strides = torch.randint(SYMBOLS, (steps, BATCH, 1)), torch.randint(1, 4, (steps, BATCH, 1))
    batches = (starts + strides * torch.arange(TOKENS + 1)) % SYMBOLS
    model, parts = laid_out(model, layout, executor is not None), own_rows(layout)
    if executor is not None:
        model = rngparity.pin(model, executor, streams="philox")
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False), torch.zeros(steps)
    for step, batch in enumerate(batches):
        for start, stop in parts:
            with rngparity.keyed(0, step, rows=(start, stop, BATCH)) if executor else nullcontext():
                logits = model(batch[start:stop, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), batch[start:stop, 1:].flatten()) / len(parts)
            loss.backward()
            losses[step] += loss.item()
        optimizer.step()
        optimizer.zero_grad()
    dist.all_reduce(losses)
    return (losses / RANKS).tolist()


def run_rank(rank: int, folder: Path, options: argparse.Namespace) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / "store"), RANKS), rank=rank, world_size=RANKS
    )
    panels = {
        title: {layout: train(layout, executor, options.steps) for layout in LAYOUTS}
        for title, executor in (("unpinned", None), (f"pinned, under {options.executor}", options.executor))
    }
    if rank == 0:
        torch.save(panels, folder / "losses.pt")
    dist.barrier()
    dist.destroy_process_group()


def main(argv: Sequence[str] | None = None) -> dict[str, Curves]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--executor", default="aot_eager")
    parser.add_argument("--output", type=Path, default=Path("parallel_training.png"))
    options = parser.parse_args(argv)
    if options.steps < 1 or not options.output.parent.is_dir():
        parser.error("--steps must be at least 1, and --output must lie in a directory that exists")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder), options), RANKS)
        panels: dict[str, Curves] = torch.load(Path(folder) / "losses.pt")
    for title, curves in panels.items():
        print(f"{title}: the losses differ by at most {widest_gap(curves):.1e}")
    plot(panels, options.output)
    return panels


if __name__ == "__main__":
    main()
