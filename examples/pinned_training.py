"""Train a small transformer with dropout under three executors, pinned and not, and plot the losses.

Every run starts from the same weights, batches and seed. Needs matplotlib, and Thunder for thunderfx.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

import rngparity

SYMBOLS, TOKENS, WIDTH, HEADS, BATCH, DROPOUT = 16, 16, 32, 2, 8, 0.2

Curves = dict[str, list[float]]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).view(BATCH, TOKENS, 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind()
        heads = F.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT * self.training, is_causal=True)
        x = x + self.dropout(self.out(heads.transpose(1, 2).reshape(x.shape)))
        return x + self.dropout(self.mlp(x))


def train(prepare: Callable[[nn.Module], Any], steps: int) -> list[float]:
    """The task is to continue counting, in strides of 1 to 3."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(SYMBOLS, WIDTH), Block(), Block(), nn.Linear(WIDTH, SYMBOLS))
    starts, strides = torch.randint(SYMBOLS, (steps, BATCH, 1)), torch.randint(1, 4, (steps, BATCH, 1))
    batches = (starts + strides * torch.arange(TOKENS + 1)) % SYMBOLS
    forward, optimizer = prepare(model), torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for batch in batches:
        loss = F.cross_entropy(forward(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def widest_gap(curves: Curves) -> float:
    return max(max(losses) - min(losses) for losses in zip(*curves.values(), strict=True))


def plot(panels: dict[str, Curves], path: Path) -> None:
    figure = Figure(figsize=(4.2 * len(panels), 5.5), layout="constrained")
    columns = figure.subplots(
        2, len(panels), sharex=True, sharey="row", squeeze=False, height_ratios=[2, 1]
    ).T
    for (top, bottom), (title, curves) in zip(columns, panels.items(), strict=True):
        first, reference = next(iter(curves.items()))
        styles = cycle([("-", 4.5), ("--", 2.5), (":", 1.5), ("-.", 1.2), ("-", 0.6)])
        for (name, losses), (style, width) in zip(curves.items(), styles, strict=False):
            top.plot(losses, style, linewidth=width, label=name)
            bottom.plot([a - b for a, b in zip(losses, reference, strict=True)], style, linewidth=width)
        top.set_title(f"{title}\nwidest gap {widest_gap(curves):.1e}")
        bottom.set_xlabel("step")
    columns[0][0].set_ylabel("loss")
    columns[0][0].legend()
    columns[0][1].set_ylabel(f"less {first}'s")
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> dict[str, Curves]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--executors", nargs="+", help="default: eager, inductor and thunderfx, if available")
    parser.add_argument("--output", type=Path, default=Path("pinned_training.png"))
    options = parser.parse_args(argv)
    if options.steps < 1 or not options.output.parent.is_dir():
        parser.error("--steps must be at least 1, and --output must lie in a directory that exists")
    names = options.executors
    if names is None:
        wanted = ["eager", "inductor", "thunderfx"]
        names = [name for name in wanted if name in rngparity.available_executors()]
        for name in sorted({*wanted} - {*names}):
            print(f"{name} is not available here, and is left out")
    try:
        executors = [rngparity.executor(name) for name in names]
    except rngparity.UsageError as error:
        parser.error(str(error))

    panels = {}
    for streams in None, "eager", "philox":
        title = f'pinned, streams="{streams}"' if streams else "not pinned"
        panels[title] = {
            each.name: train(
                partial(rngparity.pin, executor=each, streams=streams) if streams else each.compile,
                options.steps,
            )
            for each in executors
        }
        print(f"{title:26} widest gap between the losses: {widest_gap(panels[title]):.1e}", flush=True)
    plot(panels, options.output)
    print(f"wrote {options.output}")
    return panels


if __name__ == "__main__":
    main()
