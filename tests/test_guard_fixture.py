import subprocess
import sys

import pytest

USERS_TESTS = """
import sys

def test_the_plugin_does_not_import_torch(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("rngparity")
    assert "torch" not in sys.modules
    import torch
    torch.manual_seed(99)

def test_seeded(rng_guard):
    import torch
    assert torch.initial_seed() == rng_guard.seed == {seed}
    first = torch.rand(3)
    rng_guard.rewind()
    assert torch.equal(torch.rand(3), first)

def test_restored():
    import torch
    assert torch.initial_seed() == 99
"""


@pytest.mark.parametrize(("options", "seed"), [([], 0), (["--rngparity-seed=5"], 5)])
def test_the_fixture_in_a_users_project(tmp_path, options, seed):
    (tmp_path / "test_user.py").write_text(USERS_TESTS.format(seed=seed))
    command = [sys.executable, "-m", "pytest", "-q", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "3 passed" in result.stdout, result.stdout + result.stderr
