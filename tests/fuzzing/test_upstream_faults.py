"""Each script that the manual lists fails by itself, and for the reason in its heading."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rngparity.fuzzing.results import versions

SCRIPTS = sorted((Path(__file__).parents[2] / "examples" / "upstream_faults").glob("*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_it_fails(script):
    source = script.read_text(encoding="utf-8")
    seen_with = re.search(r"^# (torch .*), Python", source, re.MULTILINE)[1]
    if seen_with != ", ".join(f"{package} {version}" for package, version in versions().items()):
        pytest.skip(f"it was seen with {seen_with}")
    simulator = ["-m", "rngparity.simulator"] * ("simulated H100" in source and not torch.cuda.is_available())
    run = subprocess.run([sys.executable, *simulator, script], capture_output=True, text=True)
    crash = re.match(r"# \S+ crashed \((\w+)", source)
    assert run.returncode == 1
    assert (crash[1] if crash else "AssertionError: ") in run.stderr, run.stderr
