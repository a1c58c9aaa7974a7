"""Ways to run one program that must not change its streams."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from types import FunctionType
from typing import Any

import torch

from rngparity.running.leaves import Path, follow
from rngparity.tracing.draw import Exposure
from rngparity.tracing.recording import Recording


class Grad(Enum):
    OFF = "without grad"
    ON = "with grad"
    NO_GRAD = "under no_grad"


@dataclass(frozen=True)
class Variant:
    """Each is compiled once.

    Attributes:
        outputs: The outputs to return, in order; None leaves the program's result as it is.
        recompiled: The same program, compiled a second time.
    """

    grad: Grad
    outputs: tuple[str, ...] | None = None
    exposure: Exposure | None = None
    recompiled: bool = False

    def __str__(self) -> str:
        parts = [self.grad.value]
        if self.outputs is not None:
            parts.append(f"returning {', '.join(self.outputs)}")
        if self.exposure is not None:
            draws = {"live": ["the draws"], "all": ["every draw"], "last": ["the last draw"], "none": []}
            extras = draws[self.exposure.draws] + ["intermediates"] * self.exposure.intermediates
            parts.append(f"also returning {' and '.join(extras)}")
        return ", ".join(parts + ["recompiled"] * self.recompiled)


def live_draws(recording: Recording, variant: Variant) -> frozenset[int]:
    """The draws that reach what the variant returns or writes."""
    dropped = [] if variant.outputs is None else [n for n in recording.sources if n.startswith("output")]
    return recording.live(
        name for name in recording.sources if name in (variant.outputs or ()) or name not in dropped
    )


def wrap(fn: Callable[..., Any], paths: Sequence[Path] | None) -> Callable[..., Any]:
    """A new function, or module, that calls `fn` and returns the outputs at `paths`.

    Its code object is its own, because Dynamo keeps what it compiles on the code object.
    """

    def select(result: Any) -> Any:
        return result if paths is None else tuple([follow(result, path) for path in paths])

    def program(*args: Any, **kwargs: Any) -> Any:
        return select(fn(*args, **kwargs))

    class Program(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = fn

        def forward(self, /, *args: Any, **kwargs: Any) -> Any:
            return select(self.model(*args, **kwargs))

    entry: Any = Program.forward if isinstance(fn, torch.nn.Module) else program
    assert isinstance(entry, FunctionType)
    entry.__code__ = entry.__code__.replace()
    return Program() if isinstance(fn, torch.nn.Module) else program
