"""The caller's compiler settings, for a worker to take on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch._dynamo import eval_frame

from rngparity import simulator

_CONFIGS = (
    "torch._dynamo.config",
    "torch._inductor.config",
    "torch._functorch.config",
    "torch.compiler.config",
)
_OF_THE_DEVICE = {
    "compile_threads",
    "use_static_cuda_launcher",
    "use_static_triton_launcher",
    "cudnn.enabled",
}
"""The simulated device works with its own values of these only."""
# Under `torch.backends`. An older spelling comes before the newer, since setting it overwrites that.
_FLAGS = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32", "mkldnn.enabled"),
    *("cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision", "cuda.matmul.fp32_precision"),
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
)
_ATTENTIONS = ("flash", "mem_efficient", "cudnn", "math")


@dataclass(frozen=True)
class _KernelChoice:
    """The flags by which torch chooses its kernels, and their precision."""

    matmul_precision: str
    flags: dict[str, Any]
    attentions: dict[str, bool]
    attention_order: list[int]

    @classmethod
    def current(cls) -> "_KernelChoice":
        # Torch refuses to give an older spelling once a newer one contradicts it.
        precision, flags = "highest", {}
        with suppress(RuntimeError):
            precision = torch.get_float32_matmul_precision()
        for path in _FLAGS:
            with suppress(RuntimeError):
                flags[path] = attrgetter(path)(torch.backends)
        attentions = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTIONS}
        return cls(precision, flags, attentions, torch._C._get_sdp_priority_order())

    def apply(self) -> None:
        torch.set_float32_matmul_precision(self.matmul_precision)
        for path, value in _applicable(self.flags).items():
            owner, _, name = path.rpartition(".")
            setattr(attrgetter(owner)(torch.backends), name, value)
        for name, is_enabled in self.attentions.items():
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_enabled)
        torch._C._set_sdp_priority_order(self.attention_order)


def _applicable(settings: dict[str, Any]) -> dict[str, Any]:
    ignored = _OF_THE_DEVICE if simulator.is_installed() else ()
    return {name: value for name, value in settings.items() if name not in ignored}


@dataclass(frozen=True)
class Settings:
    changed: dict[str, dict[str, Any]]
    stance: str
    default_dtype: torch.dtype
    autocast: dict[str, torch.dtype]
    deterministic: bool
    threads: int
    kernels: _KernelChoice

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
            _KernelChoice.current(),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        torch.set_default_dtype(self.default_dtype)  # every job sets these four, so they need no undoing
        torch.use_deterministic_algorithms(self.deterministic)
        torch.set_num_threads(self.threads)
        self.kernels.apply()
        with ExitStack() as stack:
            for name, changes in self.changed.items():
                stack.enter_context(import_module(name).patch(_applicable(changes)))
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            stack.enter_context(torch.compiler.set_stance(self.stance))
            yield
