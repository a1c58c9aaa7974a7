"""Measure one device in a process of its own, since a process has either real or simulated devices."""

import pickle
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from pathlib import Path

from rngparity import simulator
from rngparity.core.errors import ExecutorUnavailable, RngParityError, UsageError
from rngparity.verification.comparing import Device, Measurements, Verification, compare

TIMEOUT_SECONDS = 1200


def require_gpu() -> None:
    if _python("import torch; print(torch.cuda.is_available())").split()[-1:] != ["True"]:
        raise UsageError("verify-gpu needs a CUDA GPU, and torch finds none on this machine")


def measure(*, simulated: bool, check_guard: bool) -> Measurements:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "measurements.pickle")
        _python(
            f"from {__name__} import _measure_here; _measure_here({simulated}, {check_guard}, {str(path)!r})"
        )
        measurements: Measurements = pickle.loads(path.read_bytes())
    return measurements


def _python(code: str) -> str:
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; {code}"]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise RngParityError(f"a measuring process did not finish in {TIMEOUT_SECONDS} s") from None
    if process.returncode:
        last_words = process.stderr.strip().rpartition("\n")[2]
        raise RngParityError(f"a measuring process ended with status {process.returncode}: {last_words}")
    return process.stdout


def _measure_here(simulated: bool, check_guard: bool, path: str) -> None:
    if simulated:
        simulator.install()
    from rngparity.verification.guard_checks import run_cuda_guard_checks

    guard = run_cuda_guard_checks() if check_guard else {}
    from rngparity.verification import cases

    Path(path).write_bytes(pickle.dumps(Measurements(_device(), _versions(), cases.run_all(), guard)))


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
