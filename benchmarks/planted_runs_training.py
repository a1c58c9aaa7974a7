"""The training runs of planted_runs.py: small models on synthetic data, each with one fault or none."""

import copy
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rngparity

BATCH, CLASSES, SAMPLES = 16, 10, 512


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 32), nn.Linear(32, CLASSES)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, 0.1, "gelu", batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layer(self.embedding(tokens)).mean(1))


def mlp(activation: type[nn.Module]) -> nn.Module:
    hidden = [nn.Linear(64, 64), nn.LayerNorm(64), activation(), nn.Dropout(0.1)]
    return nn.Sequential(nn.Linear(24, 64), activation(), *hidden, nn.Linear(64, CLASSES))


def cnn() -> nn.Module:
    first = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)]
    return nn.Sequential(*first, *second, nn.Linear(8 * 6 * 6, CLASSES))


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[], Tensor]]] = {
    "tanh MLP": (partial(mlp, nn.Tanh), lambda: torch.randn(SAMPLES, 24)),
    "ReLU MLP": (partial(mlp, nn.ReLU), lambda: torch.randn(SAMPLES, 24)),
    "CNN": (cnn, lambda: torch.randn(SAMPLES, 3, 12, 12)),
    "transformer": (Transformer, lambda: torch.randint(50, (SAMPLES, 12))),
}
OPTIMIZERS: dict[str, Callable[[list[Any]], list[torch.optim.Optimizer]]] = {
    "SGD": lambda p: [torch.optim.SGD(p, 0.03, momentum=0.9)],
    "AdamW": lambda p: [torch.optim.AdamW(p, 2e-3)],
    "RMSprop": lambda p: [torch.optim.RMSprop(p, 1e-3)],
    "SGD and Adam": lambda p: [torch.optim.SGD(p[:2], 0.03, momentum=0.9), torch.optim.Adam(p[2:], 1e-3)],
}
FAULTS = {
    "a parameter is moved": "weights",
    "the learning rate changes": "weights",
    "a resume loses the optimizer's state": "weights",
    "a draw between steps": "generator",
    "a reseed": "generator",
    "a resume loses the generator's state": "generator",
    "one sample is another": "data",
    "the batch is in another order": "data",
    "an extra draw in forward": "streams",
    "the outputs are scaled": "values",
    "the gradients are scaled": "values",
    "noise in one gradient": "values",
}
HONEST_RESUME = "a resume loses nothing"


@dataclass(frozen=True)
class Setup:
    """What both runs of a pair have in common."""

    model: str
    optimizer: str
    is_bfloat16: bool
    micro_batches: int
    steps: int
    seed: int


@dataclass(frozen=True)
class Event:
    """What happens to the second run at `step`. `size` is relative."""

    name: str
    step: int
    size: float


class Outer(nn.Module):
    """Holds the faults of forward, so that the model inside is compiled only once."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self.gain, self.draws = inner, 1.0, False

    def forward(self, batch: Tensor) -> Tensor:
        if self.draws:
            torch.rand(3)
        return self.inner(batch) * self.gain


class Training:
    def __init__(self, setup: Setup, executor: str | None) -> None:
        torch.manual_seed(setup.seed)
        make_model, make_inputs = MODELS[setup.model]
        self.setup, self.inputs, self.targets = setup, make_inputs(), torch.randint(CLASSES, (SAMPLES,))
        model = make_model()
        self.model = Outer(model if executor is None else rngparity.pin(model, executor, streams="eager"))
        self.parameters = list(model.parameters())
        self.optimizers = OPTIMIZERS[setup.optimizer](self.parameters)
        self.private = torch.Generator().manual_seed(setup.seed + 1)

    def run(self, path: Path, event: Event | None = None) -> None:
        """A resumed run is recorded from its resume on."""
        first = event.step if event and "resume" in event.name else 0
        with ExitStack() as stack:
            for step in range(self.setup.steps):
                fault = event if event and event.step == step else Event("", step, 0)
                self._before_step(fault)
                if step == first:
                    stack.enter_context(rngparity.record(path))
                self._step(fault)

    def _noise_like(self, tensor: Tensor, norm: Tensor) -> Tensor:
        return F.normalize(torch.randn(tensor.numel(), generator=self.private), dim=0).view_as(tensor) * norm

    def _before_step(self, event: Event) -> None:
        if event.name == "a parameter is moved":
            moved = self.parameters[0].data
            moved += self._noise_like(moved, event.size * moved.norm())
        elif event.name == "the learning rate changes":
            self.optimizers[-1].param_groups[0]["lr"] *= 1 + event.size
        elif event.name == "a draw between steps":
            torch.rand(1)
        elif event.name == "a reseed":
            torch.manual_seed(event.step)
        elif "resume" in event.name:
            states, generators = (
                copy.deepcopy([o.state_dict() for o in self.optimizers]),
                rngparity.get_state(),
            )
            self.optimizers = OPTIMIZERS[self.setup.optimizer](self.parameters)
            torch.manual_seed(self.setup.seed)
            if "optimizer" not in event.name:
                for optimizer, state in zip(self.optimizers, states, strict=True):
                    optimizer.load_state_dict(state)
            if "generator" not in event.name:
                rngparity.set_state(generators)
        self.model.draws = event.name == "an extra draw in forward"
        self.model.gain = 1 + event.size * (event.name == "the outputs are scaled")

    def _step(self, event: Event) -> None:
        self.model.zero_grad()
        for micro_batch in range(self.setup.micro_batches):
            rows = random.Random(f"{self.setup.seed} {event.step} {micro_batch}").sample(
                range(SAMPLES), BATCH + 1
            )
            if event.name == "one sample is another" and micro_batch == self.setup.micro_batches - 1:
                rows[3] = rows[BATCH]
            rows = rows[:BATCH][:: -1 if event.name == "the batch is in another order" else 1]
            with torch.autocast("cpu", torch.bfloat16, enabled=self.setup.is_bfloat16):
                loss = F.cross_entropy(self.model(self.inputs[rows]), self.targets[rows])
            (loss / self.setup.micro_batches).backward()
        gradients = [parameter.grad for parameter in self.parameters]
        if event.name == "the gradients are scaled":
            for gradient in gradients:
                gradient *= 1 + event.size
        elif event.name == "noise in one gradient":
            noisy = random.Random(self.setup.seed).choice(gradients)
            noisy += self._noise_like(noisy, event.size * nn.utils.get_total_norm(gradients))
        for optimizer in self.optimizers:
            optimizer.step()
