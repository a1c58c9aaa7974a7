"""Executors that need no compiler: some only round otherwise than eager, and some are wrong."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rngparity

aten = torch.ops.aten


def ramp(*shape, dtype=torch.float32):
    return torch.linspace(-1.3, 2.1, torch.Size(shape).numel(), dtype=torch.float64).reshape(shape).to(dtype)


def noise(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def running(other):
    """Runs `other` in the place of the program."""
    return rngparity.Executor("other", lambda fn: other)


def editing(edit, name="edited", **options):
    """Passes the program's result, and its arguments, through `edit`."""
    return rngparity.Executor(name, lambda fn: lambda *args: edit(fn(*args), *args), **options)


def with_gradient_times(tensor, factor):
    if tensor.requires_grad:
        tensor = tensor.view_as(tensor)
        tensor.register_hook(lambda gradient: gradient * factor)
    return tensor


class _Replacing(TorchDispatchMode):
    def __init__(self, replacements):
        super().__init__()
        self.replacements = replacements

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.replacements.get(op, op)(*args, **(kwargs or {}))


def replacing(replacements, name="replacing"):
    """Runs other code for some ATen ops of the forward pass."""

    def compile(fn):
        def call(*args):
            with _Replacing(replacements):
                return fn(*args)

        return call

    return rngparity.Executor(name, compile)


honest = replacing(
    {
        aten.mm.default: lambda a, b: a.flip(1) @ b.flip(0),
        aten.addmm.default: lambda bias, a, b: a.flip(1) @ b.flip(0) + bias,
        aten.sum.default: lambda x, **kwargs: x.flatten().flip(0).cumsum(0)[-1].clone(),
        aten.tanh.default: lambda x: x.sinh() / x.cosh(),
    },
    "honest",
)


def values(fn, args, executor, **options):
    """The outcome of `values` alone."""
    report = rngparity.check(
        fn, args, executors=[executor], properties=["values"], try_mends=False, **options
    )
    return report.outcome(executor, "values")


def said(outcome):
    return "\n".join([*(finding.message for finding in outcome.findings), *outcome.reasons])


def grades(outcome):
    return {row.name: row.grade for row in outcome.accuracies}
