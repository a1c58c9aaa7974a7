"""The suite's programs: a fixed one for each kind of fault, controls, generated ones and reported ones."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

import hypothesis
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rngparity.checking.known_faults import GENERATED
from rngparity.core.portable import uniform_like
from rngparity.generators import guard
from rngparity.programs import Program, Step
from rngparity.properties import PROPERTIES
from rngparity.strategies import basic_programs

Fn = TypeVar("Fn", bound=Callable[..., Any])
BOTH_PINS = ("eager", "philox")


def ramp(low: float = 1, high: float = 2, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.linspace(low, high, 8 * 12).reshape(8, 12).to(dtype).clone()


@dataclass(frozen=True)
class SuiteProgram:
    """A program with all that it takes to check it.

    Attributes:
        args: As `check` takes them. It leaves them as they are.
        asks: The properties that its kind of fault breaks. The default run checks no others.
        pins: The kinds of pinned streams that must make it right. None mends a fault outside torch's draws.
        functorch: Settings of `torch._functorch.config` to compile it under.
        not_under: The executors, or single rows, that must not be given it, and why.
    """

    name: str
    fn: Callable[..., Any]
    args: Any
    asks: tuple[str, ...]
    pins: tuple[str, ...] = BOTH_PINS
    functorch: Mapping[str, Any] = field(default_factory=dict)
    not_under: Mapping[str, str] = field(default_factory=dict)


FIXED: dict[str, SuiteProgram] = {}


def fixed(*asks: str, args: Any = None, **details: Any) -> Callable[[Fn], Fn]:
    def add(fn: Fn) -> Fn:
        FIXED[fn.__name__] = SuiteProgram(fn.__name__, fn, ramp() if args is None else args, asks, **details)
        return fn

    return add


# Controls: with one draw, there is nothing to drop, merge or reorder.


@fixed("outputs")
def control_shared_draw(x: Tensor) -> tuple[Tensor, Tensor]:
    noise = torch.rand_like(x)
    return x + noise, x * noise


@fixed("distribution")
def control_integers(x: Tensor) -> Tensor:
    return x + torch.randint(-2, 3, x.shape)


# Reordered: the program of lightning-thunder#371 in its three spellings, and two masks that can swap.


@fixed("requires_grad")
def scaled_noise(a: Tensor) -> Tensor:
    b, c, d = (uniform_like(a, device=a.device, dtype=a.dtype) for _ in range(3))
    return (a * b + c) * d


@fixed(*(name for name in PROPERTIES if name not in ("outputs", "segmentation")))
def scaled_noise_rand_like(a: Tensor) -> Tensor:
    """It is asked all that the generated programs are not, so that every cell of the table is filled."""
    b, c, d = (torch.rand_like(a) for _ in range(3))
    return (a * b + c) * d


@fixed("requires_grad", "eager")
def scaled_noise_swapped(a: Tensor) -> Tensor:
    b, c, d = (uniform_like(a, device=a.device, dtype=a.dtype) for _ in range(3))
    return d * (a * b + c)


@fixed("requires_grad", "eager")
def two_dropouts(x: Tensor) -> Tensor:
    first, second = F.dropout(x, 0.25), F.dropout(x + 1, 0.5)
    return second * (first + 1)


# Dropped.


@fixed("eager", "outputs")
def unused_draw(x: Tensor) -> Tensor:
    torch.rand_like(x)
    return x * torch.rand_like(x)


@fixed("eager")
def unused_last_draw(x: Tensor) -> Tensor:
    """The output is right either way. Only the caller's next draw shows it."""
    result = x * torch.rand_like(x)
    torch.rand_like(x)
    return result


@fixed("outputs")
def three_draws(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return torch.rand_like(x), torch.rand_like(x), torch.rand_like(x)


# Cut differently. No kernel holds both sums. As a `Program`, it runs as a raw fusion too.

_TWO_REDUCTIONS = Program(
    inputs=((8, 16),),
    steps=(
        Step("uniform", (0,)),
        Step("mul", (0, 1)),
        Step("inner_sum", (2,)),
        Step("uniform", (0,)),
        Step("mul", (0, 4)),
        Step("outer_sum", (5,)),
    ),
    outputs=(3, 6),
)
FIXED["two_reductions"] = SuiteProgram(
    "two_reductions", _TWO_REDUCTIONS.fn, _TWO_REDUCTIONS.args, ("outputs", "segmentation")
)


# Merged.


@fixed("independence")
def twin_normals(x: Tensor) -> tuple[Tensor, Tensor]:
    return x + torch.randn_like(x), x + torch.randn_like(x)


# Redrawn in the backward pass.


def _transposed_dropout(x: Tensor) -> Tensor:
    return F.dropout(x.transpose(0, 1).contiguous(), 0.5).transpose(0, 1) * 3


@fixed("backward")
def checkpointed_dropout(x: Tensor) -> Any:
    return checkpoint(_transposed_dropout, x, use_reentrant=False)


def _attention_block(x: Tensor) -> Tensor:
    heads = x.view(1, 2, 6, 8)
    return F.dropout(F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.25), 0.25)


@fixed("replay", "backward", args=ramp(-1, 1).sin())
def checkpointed_attention(x: Tensor) -> Any:
    return checkpoint(_attention_block, x, use_reentrant=False)


@fixed("backward", functorch={"activation_memory_budget": 0.0})
def dropout_with_no_memory_budget(x: Tensor) -> Tensor:
    return F.dropout(x * 3, 0.5)


# Another layout, or another algorithm.


@fixed("eager", args=ramp().t())
def transposed_noise(x: Tensor) -> Tensor:
    return x + torch.randn_like(x)


@fixed("eager", args=ramp(0.1, 0.9, torch.float64))
def coin_flips(p: Tensor) -> Tensor:
    return torch.bernoulli(p)


# Out of range, or too coarse.


@fixed("distribution", args=ramp(dtype=torch.bfloat16))
def bfloat16_noise(x: Tensor) -> Tensor:
    return torch.rand_like(x)


@fixed("distribution", args=ramp(dtype=torch.float64))
def float64_noise(x: Tensor) -> Tensor:
    return torch.rand_like(x)


@fixed("distribution")
def gumbel_noise(x: Tensor) -> Tensor:
    return -torch.empty_like(x).exponential_().log()


# Frozen, or taken from the wrong generator.


@fixed("fresh", pins=())
def python_scalar(x: Tensor) -> Tensor:
    return x * random.random()


@fixed("eager", pins=())
def numpy_noise(x: Tensor) -> Tensor:
    return x + torch.from_numpy(np.random.rand(8, 12)).to(x)


@fixed(
    "replay",
    args=lambda call: (torch.ones(5 + call),),
    not_under={"nvfuser": "Thunder gives nvFuser none of it"},
)
def bound_from_shape(x: Tensor) -> Tensor:
    """The second size causes a recompile, whose code then serves the first size too."""
    return torch.randint(0, x.shape[0], (64,))


# A crash.


_NO_RANDPERM = dict.fromkeys(
    ["thunder+pin_eager", "thunder_compile+pin_eager", "nvfuser+pin_eager"],
    "thunder.jit has no randperm to pin",
)


@fixed(
    "replay",
    pins=("eager",),
    not_under={"thunderfx": "it hangs once Inductor has crashed on it", **_NO_RANDPERM},
)
def shuffled_rows(x: Tensor) -> Tensor:
    return x[torch.randperm(x.shape[0])]


ASKS = ("outputs", "segmentation")


@cache
def generated(seed: int, number: int) -> SuiteProgram:
    """A generated program. It has a search of its own, so it is the same whatever else runs, and wherever."""
    found: list[Program] = []

    @hypothesis.seed(f"{seed} {number}")
    @hypothesis.settings(
        max_examples=2,  # the first is always the simplest program
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(basic_programs())
    def keep(program: Program) -> None:
        found.append(program)

    keep()
    return SuiteProgram(GENERATED, found[-1].fn, found[-1].args, ASKS)


# Four programs after public reports of a failed `assert_close`. None draws, and in three it was rounding.

ProgramAndArgs = tuple[Callable[..., Any], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Reported:
    """A program after a public bug report.

    Attributes:
        executors: Those that the report was about.
        requires: A package that it needs beside torch.
        is_slow: A check takes more than a few seconds.
    """

    make: Callable[[], ProgramAndArgs]
    executors: tuple[str, ...]
    requires: str | None = None
    is_slow: bool = False

    @property
    def missing(self) -> str | None:
        """Why it cannot be built here."""
        return f"{self.requires} is not installed" if self.requires and not find_spec(self.requires) else None

    def build(self) -> ProgramAndArgs:
        """The function and its arguments, the same each time."""
        with guard(0):
            return self.make()


class _Calling(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.model, x)


def _resnet18() -> ProgramAndArgs:
    """In train mode, summed so that the cotangent is of ones. A ReLU that flips moves every gradient."""
    import torchvision

    model = torchvision.models.resnet18(num_classes=10)
    return _Calling(model, lambda net, x: net(x).sum()), (torch.randn(2, 3, 64, 64),)


def _llama_float64() -> ProgramAndArgs:
    """Its norms, softmax and rotary embedding cast to float32, so it has float32's errors."""
    import transformers

    sizes: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 32, "use_cache": False}
    # Under Inductor 2.10, the backward of the fused attention refuses this model's float32 mask.
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "attn_implementation": "eager"}
    model = transformers.LlamaModel(transformers.LlamaConfig(**sizes))
    ids = torch.randint(1, 32, (4, 8))
    return _Calling(model.double(), lambda net, x: net(input_ids=x).last_hidden_state), (ids,)


def bmm_after_layer_norm(x: Tensor, weights: Tensor) -> Tensor:
    """Given float64 arguments it raises, because of the cast."""
    return torch.bmm(F.layer_norm(x.to(torch.float32), x.shape[-1:]), weights)


def add_through_view(a: Tensor, b: Tensor) -> Tensor:
    """Thunder gives the right output, and a zero gradient for `b`."""
    c = a * 3
    c.view(-1).add_(b.flatten())
    return c * 2


REPORTED = {
    "resnet18": Reported(_resnet18, ("thunder",), "torchvision", is_slow=True),
    "llama_float64": Reported(_llama_float64, ("thunderfx", "inductor"), "transformers", is_slow=True),
    "bmm_after_layer_norm": Reported(
        lambda: (bmm_after_layer_norm, (torch.randn(2, 48, 2048) + 1, torch.randn(2, 2048, 48))),
        ("inductor",),
    ),
    "add_through_view": Reported(
        lambda: (add_through_view, (torch.randn(3, 4), torch.randn(3, 4))), ("thunder",)
    ),
}
