"""Random programs with one to five draws, for planted_streams.py."""

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Step = Callable[[Tensor], Tensor]


def _draw(rng: random.Random, width: int, dtype: torch.dtype) -> Step:
    rate = rng.choice([0.02, 0.1, 0.1, 0.25, 0.5, 0.8])
    heads = 2 if width % 2 == 0 else 1

    def attention(x: Tensor) -> Tensor:
        q = x.reshape(1, -1, heads, width // heads)[:, :96].transpose(1, 2)
        attended = F.scaled_dot_product_attention(q, q, q, dropout_p=rate, is_causal=True)
        return x + attended.mean((0, 2)).flatten()

    steps: list[Step] = [
        lambda x: F.dropout(x, rate),
        lambda x: x + F.dropout(x.sin(), rate),
        lambda x: x * (0.5 + torch.rand_like(x)),
        lambda x: x + torch.empty_like(x).uniform_(-2, 3),
        lambda x: x + 0.5 * torch.randn_like(x),
        lambda x: x + torch.randn(x.shape, dtype=dtype),
        lambda x: x + torch.empty_like(x).exponential_(2.0),
        lambda x: x + torch.bernoulli(x.detach().sigmoid().clamp(0.1, 0.9)),
        lambda x: x + torch.randint(0, 10, x.shape) / 8,
        attention,
    ]
    return rng.choice(steps)


class Program(nn.Module):
    """Draws with layers between them. It may return a loss alone."""

    def __init__(self, rng: random.Random, dtypes: list[torch.dtype]) -> None:
        super().__init__()
        dtype, width = rng.choice(dtypes), rng.choice([5, 16, 24, 33, 64, 100])
        shape = (*(rng.choice([2, 3, 4, 7, 8, 12, 16]) for _ in range(rng.randint(1, 2))), width)
        self.draws = [_draw(rng, width, dtype) for _ in range(rng.choice([1, 2, 2, 3, 5]))]
        with torch.random.fork_rng():
            torch.manual_seed(rng.getrandbits(32))
            choices = [lambda: nn.Linear(width, width), nn.Tanh, nn.GELU, nn.ReLU, nn.Identity]
            self.layers = nn.ModuleList(rng.choice(choices)() for _ in self.draws).to(dtype)
            self.input = torch.randn(shape).to(dtype)
        self.is_loss = dtype is not torch.bfloat16 and rng.random() < 0.2

    def forward(self, x: Tensor) -> Tensor:
        for layer, draw in zip(self.layers, self.draws, strict=True):
            x = draw(layer(x)).to(x.dtype)
        return x.square().mean() if self.is_loss else x
