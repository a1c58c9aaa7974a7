"""`get_state` and `set_state`."""

import io
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import rngparity
from rngparity import UsageError, get_state, set_state, simulator
from rngparity.generators import fingerprints

pytestmark = pytest.mark.usefixtures("rng_guard")


def private():
    bits = np.random.MT19937(1), np.random.Philox(2), np.random.SFC64(3)
    return [torch.Generator(), random.Random(), np.random.RandomState(), np.random.default_rng(), *bits]


def draw(generators):
    """One normal from each leaves a second in its cache."""
    own, python, legacy, modern, *bits = generators
    torchs = torch.randn(1).item(), torch.randn(1, generator=own).item()
    numpys = np.random.randn(), legacy.randn(), modern.random(dtype=np.float32)
    return *torchs, *numpys, random.gauss(0, 1), python.gauss(0, 1), *(each.random_raw() for each in bits)


def test_a_saved_state_gives_the_same_numbers_again():
    generators, file = private(), io.BytesIO()
    draw(generators)
    torch.save({"rng": get_state(generators)}, file)
    expected = draw(generators), draw(generators)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["rng"]
    for others in private(), private():
        set_state(state, others)
        assert (draw(others), draw(others)) == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state["torch"], "takes a result of rngparity.get_state"),
        (lambda state: state | {"version": 2}, "has version 2"),
        (lambda state: {"version": 1, "torch": state["torch"]}, "lacks python, numpy, cuda, generators"),
        (lambda state: state | {"generators": []}, "holds 0 private generators, but generators= has 1"),
        (lambda state: state | {"generators": [state["torch"]]}, r"state of generators\[0\] does not fit"),
        (lambda state: state | {"numpy": {}}, "state of numpy does not fit"),
        (lambda state: state | {"cuda": [torch.ones(3)]}, "cuda is damaged"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(damage, message):
    generators = [random.Random()]
    state = get_state(generators)
    with rngparity.guard(5):
        before = fingerprints(generators)
        with pytest.raises(UsageError, match=message):
            set_state(damage(state), generators)
        assert fingerprints(generators) == before


ON_CUDA = """
import torch, rngparity, pytest
def draw():
    return [torch.rand(2, device=f"cuda:{index}").tolist() for index in range(2)]
torch.manual_seed(-7)
early = rngparity.get_state()
torch.manual_seed(8)
rngparity.set_state(early)
assert not torch.cuda.is_initialized()
first = draw()
late = rngparity.get_state()
second = draw()
torch.manual_seed(-7)
assert draw() == first != second
rngparity.set_state(early)
assert draw() == first
draw()
with pytest.warns(UserWarning, match="of 3 CUDA devices, and there are 2"):
    rngparity.set_state(late | {"cuda": [*late["cuda"], early["cuda"][0]]})
assert draw() == second
"""


def test_cudas_generators_before_and_after_it_starts(tmp_path):
    if reason := simulator.unavailable_reason():
        pytest.skip(reason)
    (script := tmp_path / "script.py").write_text(ON_CUDA)
    command = [sys.executable, "-m", "rngparity.simulator", "--devices=2", script]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
