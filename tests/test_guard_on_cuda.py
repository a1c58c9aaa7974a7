"""The guard against torch's real CUDA generator objects, on the simulated device."""

import json
import subprocess
import sys

import pytest

from rngparity import simulator

REASON = simulator.unavailable_reason()
pytestmark = pytest.mark.skipif(REASON is not None, reason=str(REASON))

ALL_CHECKS = """
import json, torch
from rngparity.verification.guard_checks import run_cuda_guard_checks

torch.cuda.init()  # the checks must not depend on the caller's state
print(json.dumps(run_cuda_guard_checks()))
"""

BROKEN_GUARDS = """
import json, os, torch
from unittest.mock import patch
from rngparity.generators import cuda as cuda_generators
from rngparity.generators import guarding
from rngparity.generators.cuda import CudaBlock
from rngparity.verification.guard_checks import run_in_forks

def keep_seed_only(self):
    for generator, state in zip(torch.cuda.default_generators, self._states):
        generator.set_state(state).set_offset(0)

def seed_first_device_only(self):
    torch.cuda.default_generators[0].manual_seed(self._seed)

def start_cuda(seed):
    torch.cuda.init()
    return CudaBlock(seed)

faults = {
    "starts CUDA": (guarding, "CudaBlock", start_cuda),
    "loses the offset": (cuda_generators._Snapshot, "restore", keep_seed_only),
    "seeds one device": (CudaBlock, "_reset", seed_first_device_only),
    "ignores waiting seeds": (cuda_generators, "_detach_seeding", lambda: torch.cuda._lazy_seed_tracker),
    "stays in the queue": (CudaBlock, "_withdraw", lambda self, start: None),
    "crashes": (CudaBlock, "_reset", lambda self: os._exit(3)),
}
results = {}
for fault, check in CHECK_OF_FAULT.items():
    with patch.object(*faults[fault]):
        results[fault] = run_in_forks([check])[check]
print(json.dumps(results))
"""

CAUGHT_BY = {
    "starts CUDA": ("never_starts_cuda", "AssertionError: fingerprints"),
    "loses the offset": ("restores_seed_and_offset", "AssertionError: seed and offset after the block"),
    "seeds one device": ("restores_seed_and_offset", "AssertionError: seed and offset in the block"),
    "ignores waiting seeds": ("late_start_overrides_and_restores_an_earlier_seed", "AssertionError: numbers"),
    "stays in the queue": ("start_after_the_block_keeps_an_earlier_seed", "AssertionError: seed and offset"),
    "crashes": ("late_start_is_seeded", "died with exit status 3"),
}


def run_on_two_devices(folder, source):
    script = folder / "script.py"
    script.write_text(source)
    command = [sys.executable, "-m", "rngparity.simulator", "--devices=2", str(script)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def test_every_cuda_check_passes(tmp_path):
    results = run_on_two_devices(tmp_path, ALL_CHECKS)
    assert {"never_starts_cuda", "late_start_is_seeded"} <= results.keys()
    assert results == dict.fromkeys(results)


def test_the_checks_catch_broken_guards(tmp_path):
    checks = {fault: check for fault, (check, _) in CAUGHT_BY.items()}
    results = run_on_two_devices(tmp_path, f"CHECK_OF_FAULT = {checks!r}\n{BROKEN_GUARDS}")
    for fault, (_, message) in CAUGHT_BY.items():
        assert message in (results[fault] or "it passed"), fault
