"""The catalogue of random ops, held against torch's own registry, so that a new one is noticed."""

import inspect

import torch
import torch.nn.functional as F

from rngparity.tracing.catalogue import CALLS, KERNELS, NEVER_DRAW, canonical


def aten_ops():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        if namespace == "aten":
            packet, _, overload = rest.partition(".")
            yield packet, getattr(getattr(torch.ops.aten, packet), overload or "default")


def is_random(op):
    takes_generator = any("Generator" in str(argument.type) for argument in op._schema.arguments)
    return takes_generator or torch.Tag.nondeterministic_seeded in op.tags


def is_composite(op):
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def test_every_random_kernel_is_catalogued():
    kernels = {canonical(name) for name, op in aten_ops() if is_random(op) and not is_composite(op)}
    assert len(kernels) > 25
    assert kernels - KERNELS.keys() - NEVER_DRAW == set()


def test_every_random_composite_is_catalogued():
    composites = {canonical(name) for name, op in aten_ops() if is_random(op) and is_composite(op)}
    assert "dropout" in composites
    assert composites - CALLS.keys() - NEVER_DRAW == set()


def test_every_op_that_takes_a_generator_is_intercepted():
    untagged = {
        canonical(name)
        for name, op in aten_ops()
        if is_random(op) and torch.Tag.nondeterministic_seeded not in op.tags
    }
    assert untagged - NEVER_DRAW == set()


def test_every_functional_that_calls_a_random_op_is_catalogued():
    random = {
        canonical(name)
        for name, function in vars(F).items()
        if inspect.isfunction(function) and not name.startswith("_")
        if {canonical(used) for used in function.__code__.co_names} & CALLS.keys()
    }
    assert "gumbel_softmax" in random
    assert random - CALLS.keys() == set()
