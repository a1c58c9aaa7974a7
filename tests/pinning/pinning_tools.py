"""Running a program from a seed, and comparing all that it leaves behind."""

from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

import rngparity
from rngparity.simulator import philox

SEED = 20


def needing(*names, slow=()):
    return [
        pytest.param(name, marks=[pytest.mark.needs(name), *[pytest.mark.slow] * (name in slow)])
        for name in (*names, *slow)
    ]


class Outcome(NamedTuple):
    outputs: list
    states: list
    gradients: list


def outcome(fn, args, grad=False, parameters=()):
    floats = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_floating_point()]
    leaves = [*(arg.requires_grad_() for arg in floats if grad), *parameters]
    for leaf in leaves:
        leaf.grad = None
    with rngparity.guard(SEED):
        outputs = tree_leaves(fn(*args))
        states = [
            torch.get_rng_state(),
            *[torch.cuda.get_rng_state(o.device) for o in outputs[:1] if o.is_cuda],
        ]
        torch.manual_seed(SEED + 1)  # backward must not care
        roots = [output for output in outputs if output.requires_grad]
        if roots:
            weights = [torch.linspace(-1, 2, root.numel()).reshape(root.shape).to(root) for root in roots]
            torch.autograd.backward(roots, weights)
    gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    return Outcome([output.detach() for output in outputs], states, gradients)


def assert_alike(actual, expected, tolerance=1e-5):
    """Another stream would move the values by far more than the tolerance."""
    torch.testing.assert_close(actual.outputs, expected.outputs, rtol=10 * tolerance, atol=tolerance)
    torch.testing.assert_close(actual.states, expected.states, rtol=0, atol=0)
    torch.testing.assert_close(actual.gradients, expected.gradients, rtol=10 * tolerance, atol=tolerance)


def standard(fn, streams):
    """What every executor must agree with."""
    return fn if streams == "eager" else rngparity.pin(fn, "eager", streams)


def first_key(seed=SEED):
    return int(torch.randint(2**62, (), generator=torch.Generator().manual_seed(seed)))


def uniforms(draw, *shape, key=None):
    """From the NumPy model of nvFuser, which shares no code with `pin`."""
    size = torch.Size(shape).numel()
    return torch.from_numpy(philox.nvfuser_uniform(key or first_key(), draw, size)).reshape(shape)


def seeded(fn, /, *args, **kwargs):
    with rngparity.guard(SEED):
        return fn(*args, **kwargs)
