"""What `pytest rngparity` asks of the guard: that it holds this torch's CUDA generators."""

import pytest
import torch

from rngparity import simulator
from rngparity.backends.requirements import has_gpu
from rngparity.suite.results import SuiteResult
from rngparity.verification.guard_checks import run_cuda_guard_checks

pytestmark = pytest.mark.filterwarnings("ignore")


def test_guard_on_cuda(request: pytest.FixtureRequest) -> None:
    if has_gpu():
        device, failures = torch.cuda.get_device_name(), run_cuda_guard_checks()
    elif reason := simulator.unavailable_reason():
        pytest.skip(f"there is no GPU, and the simulated device cannot run: {reason}")
    else:
        device, failures = simulator.DEVICE_NAME, run_cuda_guard_checks(simulated_devices=2)
    failed = [f"{name}: {failure}" for name, failure in failures.items() if failure]
    note = f"guard ({device}): {len(failures) - len(failed)} of {len(failures)} CUDA checks pass"
    SuiteResult(note=note).attach_to(request.node)
    if failed:
        pytest.fail("\n\n".join(failed), pytrace=False)
