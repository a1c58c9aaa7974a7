"""Random small networks for planted_faults.py. The verdict was not tuned on them."""

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FeedForward(nn.Module):
    def __init__(self, width: int, choose: random.Random) -> None:
        super().__init__()
        activation = choose.choice([nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Softplus, nn.LeakyReLU, nn.Mish])
        self.layers = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, width),
            activation(),
            nn.Dropout(0.2),
            nn.Linear(width, width),
            nn.Dropout(0.2),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


class Attention(nn.Module):
    """The gradient of the keys' bias is zero but for rounding."""

    def __init__(self, width: int, choose: random.Random) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        scores = self.query(x) @ self.key(x).transpose(1, 2) * x.shape[-1] ** -0.5
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return x + scores.masked_fill(future, -torch.inf).softmax(-1) @ self.value(x)


class Convolution(nn.Module):
    """It has ties, running statistics, and a bias whose gradient the norm may cancel."""

    def __init__(self, width: int, choose: random.Random) -> None:
        super().__init__()
        norm = nn.BatchNorm1d(width) if choose.random() < 0.5 else nn.GroupNorm(2, width)
        self.layers = nn.Sequential(nn.Conv1d(width, width, 3, padding=1), norm, nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        features = self.layers(x.transpose(1, 2))
        return F.max_pool2d(features, (1, 3), 1, (0, 1)).transpose(1, 2)


class Gated(nn.Module):
    """Its norm is computed in float32 whatever the model's dtype."""

    def __init__(self, width: int, choose: random.Random) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        single = x.float()
        normed = (single * (single.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)
        gate, value = self.up(normed).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Experts(nn.Module):
    """A close call of the router changes the output by much."""

    def __init__(self, width: int, choose: random.Random) -> None:
        super().__init__()
        self.router, self.gains = nn.Linear(width, 4), nn.Parameter(torch.randn(4, width))

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.router(x).softmax(-1).topk(2)
        return x + x.tanh() * (weights.unsqueeze(-1) * F.embedding(chosen, self.gains)).sum(-2)


class RunningMean(nn.Module):
    """A gain near zero makes its gradients tiny."""

    def __init__(self, width: int, choose: random.Random) -> None:
        super().__init__()
        self.gate, self.gain = nn.Linear(width, width), choose.choice([1.0, 1e-3, 1e-6])

    def forward(self, x: Tensor) -> Tensor:
        weights = self.gate(x).sigmoid()
        return x + self.gain * (weights * x).cumsum(1) / weights.cumsum(1)


BLOCKS = (FeedForward, Attention, Convolution, Gated, Experts, RunningMean)
HEADS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    lambda logits, _: logits,
    lambda logits, _: logits.mean(1).log_softmax(-1),
    lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
)


class Network(nn.Module):
    def __init__(self, blocks: list[nn.Module], width: int, head: int) -> None:
        super().__init__()
        self.blocks, self.classes, self.head = nn.Sequential(*blocks), nn.Linear(width, 7), head

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return HEADS[self.head](self.classes(self.blocks(x)), labels)


def network(seed: int, dtype: torch.dtype, *, with_masks: bool) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """One or two blocks, and their inputs. `with_masks` makes sure of two dropouts of one shape."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    width, batch, length = choose.choice([8, 16, 24, 48]), choose.randint(2, 6), choose.randint(3, 12)
    kinds = choose.sample(BLOCKS, choose.randint(1, 2))
    if with_masks and FeedForward not in kinds:
        kinds[0] = FeedForward
    model = Network([kind(width, choose) for kind in kinds], width, choose.randrange(len(HEADS)))
    x = torch.randn(batch, length, width) * choose.choice([0.1, 1, 4]) + choose.choice([0, 0, 3])
    return model.to(dtype), (x.to(dtype), torch.randint(7, (batch, length)))
