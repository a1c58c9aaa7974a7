"""Measure the reference and the simulated device, each in a process of its own."""

import platform
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec

from rngparity import simulator
from rngparity.core.errors import ExecutorUnavailable, UsageError
from rngparity.verification.comparing import Device, Measurements, Verification, compare
from rngparity.verification.fresh_process import call_in_new_process


def require_gpu() -> None:
    if not call_in_new_process("torch.cuda:is_available"):
        raise UsageError("verify-gpu needs a CUDA GPU, and torch finds none on this machine")


def measure(*, simulated: bool, check_guard: bool) -> Measurements:
    function = f"{__name__}:_measure_here"
    measurements: Measurements = call_in_new_process(function, check_guard, simulated_devices=int(simulated))
    return measurements


def _measure_here(check_guard: bool) -> Measurements:
    from rngparity.verification.guard_checks import run_cuda_guard_checks

    guard = run_cuda_guard_checks() if check_guard else {}
    from rngparity.verification import cases

    return Measurements(_device(), _versions(), cases.run_all(), guard)


def _device() -> Device:
    import torch

    card = torch.cuda.get_device_properties()
    return Device(
        name=card.name,
        simulated=simulator.is_installed(),
        capability=f"{card.major}.{card.minor}",
        multiprocessors=card.multi_processor_count,
        max_threads=card.multi_processor_count * (card.max_threads_per_multi_processor // 256) * 256,
    )


def _versions() -> dict[str, str]:
    import torch

    packages = ["rngparity", "torch", "lightning-thunder", *packages_distributions()["nvfuser_direct"]]
    installed = {name: version(name) for name in packages}
    return {"python": platform.python_version(), "cuda": str(torch.version.cuda), **installed}


def verify(*, real_gpu: bool = True) -> Verification:
    """Without `real_gpu` the simulated device stands on both sides, and the result says so."""
    if real_gpu:
        require_gpu()
    if reason := simulator.unavailable_reason():
        raise ExecutorUnavailable(reason)
    if not (find_spec("nvfuser_direct") and find_spec("thunder")):
        raise ExecutorUnavailable("verify-gpu needs nvFuser and Thunder: pip install 'rngparity[nvfuser]'")
    with ThreadPoolExecutor() as threads:
        reference = threads.submit(measure, simulated=not real_gpu, check_guard=True)
        simulated = threads.submit(measure, simulated=True, check_guard=False)
    return compare(reference.result(), simulated.result())
