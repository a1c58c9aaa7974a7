"""What a check leaves on the simulated device between runs, as torch's own allocator counts it."""

import gc
from unittest.mock import patch

import pytest
import torch
from torch import nn

import rngparity
from rngparity.running.subject import Subject

pytestmark = pytest.mark.usefixtures("on_simulated_device")


def test_a_check_keeps_neither_weights_nor_activations_on_the_device():
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Dropout(0.3), nn.Linear(256, 256)).cuda()
    x, held, prepare = torch.randn(256, 256, device="cuda"), [], Subject._prepare

    def noting(subject, conditions):
        held.append(torch.cuda.memory_allocated())
        return prepare(subject, conditions)

    model(x).sum().backward()  # libraries take their workspaces
    model.zero_grad()
    gc.collect()
    before = torch.cuda.memory_allocated()
    properties = ["fresh", "outputs", "backward", "values"]
    with patch.object(Subject, "_prepare", noting):
        report = rngparity.check(model, x, executors=["aot_eager"], properties=properties)
    assert report.ok, report
    assert before >= 3 * x.nbytes and len(held) > 50
    assert max(held) - before < x.nbytes, [each - before for each in held]
