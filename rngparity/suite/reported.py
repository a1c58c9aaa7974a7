"""Four programs after public reports of a failed `assert_close`. In three it was rounding.

None of them draws random numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rngparity.generators import guard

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
