import subprocess
import sys
from pathlib import Path

import pytest

from rngparity import simulator

pytestmark = pytest.mark.sampled

QUICK = "native or raw or (test_nvfuser and unused)"


@pytest.mark.needs("nvfuser")
@pytest.mark.parametrize("selection", [QUICK, pytest.param(f"not ({QUICK})", marks=pytest.mark.slow)])
def test_pinning_on_the_simulated_device(selection):
    if reason := simulator.unavailable_reason():
        pytest.skip(reason)
    tests = Path(__file__).with_name("pinned_on_device.py")
    command = [sys.executable, "-m", "rngparity.simulator", tests, "-k", selection]
    run = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr
