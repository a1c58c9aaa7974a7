"""The caller's compiler settings, for a worker to take on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch._dynamo import eval_frame

_CONFIGS = (
    "torch._dynamo.config",
    "torch._inductor.config",
    "torch._functorch.config",
    "torch.compiler.config",
)


@dataclass(frozen=True)
class Settings:
    changed: dict[str, dict[str, Any]]
    stance: str
    default_dtype: torch.dtype
    autocast: dict[str, torch.dtype]
    deterministic: bool
    threads: int

    @classmethod
    def current(cls) -> "Settings":
        autocasting = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        return cls(
            {name: import_module(name)._get_dict(skip_default=True) for name in _CONFIGS},
            eval_frame._stance.stance,
            torch.get_default_dtype(),
            {kind: torch.get_autocast_dtype(kind) for kind in autocasting},
            torch.are_deterministic_algorithms_enabled(),
            torch.get_num_threads(),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        torch.set_default_dtype(self.default_dtype)  # every job sets these three, so they need no undoing
        torch.use_deterministic_algorithms(self.deterministic)
        torch.set_num_threads(self.threads)
        with ExitStack() as stack:
            for name, changes in self.changed.items():
                stack.enter_context(import_module(name).patch(changes))
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            stack.enter_context(torch.compiler.set_stance(self.stance))
            yield
