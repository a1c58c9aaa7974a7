import subprocess
import sys
from pathlib import Path

import pytest

from rngparity import simulator


def test_lowering_and_segments_on_the_simulated_device():
    if reason := simulator.unavailable_reason():
        pytest.skip(reason)
    checks = Path(__file__).with_name("checks_on_device.py")
    run = subprocess.run(
        [sys.executable, "-m", "rngparity.simulator", checks], capture_output=True, text=True, timeout=900
    )
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr


def test_the_segment_reader_imports_without_nvfuser():
    code = "import sys, rngparity.backends.nvfuser_segments, rngparity.strategies; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "rngparity.strategies" in modules.split()
    assert "nvfuser_direct" not in modules.split()
