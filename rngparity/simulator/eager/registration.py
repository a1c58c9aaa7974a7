"""Replace ATen's CUDA kernels in the dispatcher.

Kernels, unlike a dispatch mode, are invisible to Dynamo and to users' modes, and serve every thread:
the backward pass, and nvFuser's calls to ATen from C++.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from rngparity.simulator.eager import draws
from rngparity.simulator.eager.fused_attention import STAND_INS
from rngparity.simulator.eager.host import run_on_host
from rngparity.simulator.eager.substitutes import SUBSTITUTES
from rngparity.simulator.errors import SimulatorError

# These only allocate, copy or describe memory, which the stand-in runtime can do.
_NATIVE = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "_nested_view_from_buffer",
    "_reshape_alias",
    "_use_cudnn_ctc_loss",
    "as_strided",
    "empty",
    "empty_strided",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}
# These have one kernel for all devices, which launches CUDA code without dispatching again.
_COMPOSITE = ("_convolution", "convolution")
_KERNELS: dict[str, Callable[..., Any]] = draws.MODELS | STAND_INS | SUBSTITUTES
_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)

_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def register_host_kernels() -> None:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in sorted(names.union(_COMPOSITE, _KERNELS)):
            if name.partition(".")[0] not in _NATIVE:
                _library.impl(name, functools.partial(_run, name), "CUDA")

    torch.backends.cudnn.enabled = False  # its convolutions and RNNs have no stand-ins
    # NVML would count the machine's real GPUs. On -1, torch asks the runtime instead.
    torch.cuda._device_count_nvml = lambda: -1


@torch._disable_dynamo  # at a graph break Dynamo would trace the kernel's Python
def _run(name: str, /, *args: Any, **kwargs: Any) -> Any:
    # The caller's modes and autocast have had their say; they must not see the host's ops.
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return _kernel(name)(*args, **kwargs)


@functools.cache
def _kernel(name: str) -> Callable[..., Any]:
    if name in _KERNELS:
        return _KERNELS[name]
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    if torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        if any(argument.name == "generator" for argument in op._schema.arguments):
            return functools.partial(draws.run_unmodelled, op)
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return functools.partial(run_on_host, op)
    raise SimulatorError(f"the simulated device has no model of the CUDA kernel of aten::{name}")
