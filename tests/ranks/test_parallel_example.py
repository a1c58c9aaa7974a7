import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "parallel_training.py"


@pytest.mark.rest
def test_five_layouts_on_two_ranks_lie_on_one_curve_only_when_pinned(tmp_path):
    options = ["--steps", "4", "--executor", "eager", "--output", tmp_path / "losses.png"]
    run = subprocess.run([sys.executable, EXAMPLE, *options], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    unpinned, pinned = map(float, re.findall(r"at most (\S+)", run.stdout))
    assert pinned < 1e-5 and unpinned > 1e-3 and (tmp_path / "losses.png").exists()
