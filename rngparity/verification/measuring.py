"""Measure the reference and the simulated device, each in a process of its own."""

import platform
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import packages_distributions, version

from rngparity import simulator
from rngparity.core.errors import ExecutorUnavailable, UsageError
from rngparity.verification.comparing import Device, Measurements, Verification, compare
from rngparity.verification.fresh_process import call_in_new_process


def require_gpu() -> None:
    if not call_in_new_process("torch.cuda:is_available"):
        raise UsageError("verify-gpu needs a CUDA GPU, and torch finds none on this machine")


def measure(*, simulated: bool, is_reference: bool) -> Measurements:
    function = f"{__name__}:_measure_here"
    measurements: Measurements = call_in_new_process(function, is_reference, simulated_devices=int(simulated))
    return measurements


def _measure_here(is_reference: bool) -> Measurements:
    from rngparity.backends.registry import unavailable_reason
    from rngparity.verification import card_checks, cases
    from rngparity.verification.guard_checks import run_cuda_guard_checks

    left_out: dict[str, str] = {}

    def can_run(part: str, executor: str) -> bool:
        if reason := unavailable_reason(executor):
            left_out[part] = reason
        return not reason

    compared, checked = [*cases.eager_cases()], [*card_checks.rnn_checks()]
    if can_run("Triton's streams, Inductor's pins and fused attention", "inductor+cuda"):
        compared += cases.triton_cases()
        checked += card_checks.attention_checks()
        if can_run("reduce-overhead", "cudagraphs"):
            checked += card_checks.cuda_graph_checks()
    if can_run("nvFuser", "nvfuser"):
        from rngparity.verification.fusion_cases import fusion_cases

        compared += fusion_cases()
    if simulator.is_installed():
        left_out["cuDNN's RNNs and the real attention kernels"] = "their checks ran on stand-ins"
    runs = {name: cases.run(case) for name, case in compared}
    if not is_reference:
        return Measurements(_device(), _versions(), runs)
    checks = {f"guard: {name}": failure for name, failure in run_cuda_guard_checks().items()}
    checks |= {f"check: {name}": card_checks.run(check) for name, check in checked}
    return Measurements(_device(), _versions(), runs, checks, left_out)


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

    modules, owners = ("torch", "triton", "thunder", "nvfuser_direct"), packages_distributions()
    packages = ["rngparity", *(package for module in modules for package in owners.get(module, ()))]
    installed = {name: version(name) for name in packages}
    return {"python": platform.python_version(), "cuda": str(torch.version.cuda), **installed}


def verify(*, real_gpu: bool = True) -> Verification:
    """Without `real_gpu` the simulated device stands on both sides, and the result says so."""
    if real_gpu:
        require_gpu()
    if reason := simulator.unavailable_reason():
        raise ExecutorUnavailable(reason)
    with ThreadPoolExecutor() as threads:
        reference = threads.submit(measure, simulated=not real_gpu, is_reference=True)
        simulated = threads.submit(measure, simulated=True, is_reference=False)
    return compare(reference.result(), simulated.result())
