"""A tiny training run that tests can change at any step."""

import torch
import torch.nn.functional as F
from torch import nn

import rngparity

STEPS = 8


def batch_of(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(8, 12, generator=generator), torch.randn(8, 4, generator=generator)


class Net(nn.Module):
    def __init__(self, rate=0.2, activation=torch.tanh):
        super().__init__()
        self.first, self.second = nn.Linear(12, 16), nn.Linear(16, 4)
        self.rate, self.activation, self.gain, self.extra_draw = rate, activation, 1.0, False

    def forward(self, x):
        if self.extra_draw:
            torch.rand(2)
        return self.second(F.dropout(self.activation(self.first(x)), self.rate, self.training)) * self.gain


class Run:
    """`at` maps a step to what is done to the run just before it."""

    def __init__(self, wrap=lambda model: model, optimizer=torch.optim.AdamW, seed=0, **net):
        torch.manual_seed(seed)
        self.model = Net(**net)
        self.forward, self.optimizer = wrap(self.model), optimizer(self.model.parameters(), lr=1e-2)
        self.batch_of, self.after_backward, self.losses = batch_of, lambda: None, []

    def loss(self, x, y):
        return F.mse_loss(self.forward(x).float(), y)

    def step(self, step):
        self.optimizer.zero_grad()
        loss = self.loss(*self.batch_of(step))
        loss.backward()
        self.after_backward()
        self.optimizer.step()
        self.losses.append(loss.item())

    def train(self, steps=STEPS, start=0, at=None):
        for step in range(start, steps):
            (at or {}).get(step, lambda run: None)(self)
            self.step(step)
        return self

    def record(self, path, *args, **kwargs):
        with rngparity.record(path):
            self.train(*args, **kwargs)
        return path


def setting(name, value):
    return lambda run: setattr(run.model if hasattr(run.model, name) else run, name, value)


def nudge(run):
    """Moves every weight by one unit in its last place."""
    for parameter in run.model.parameters():
        parameter.data.copy_(parameter.nextafter(torch.tensor(9.0)))


def verdict(a, b):
    difference = rngparity.diff(a, b)
    return difference.cause, difference.step
