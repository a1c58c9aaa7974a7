"""Triton's own compiler, with only its PTX interpreted: users' kernels, and Inductor's."""

from importlib import import_module

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import rngparity
from rngparity import simulator
from rngparity.simulator import philox

pytestmark = pytest.mark.usefixtures("on_simulated_device")


def kernels():
    return import_module("triton_kernels")


def test_a_users_dropout_has_tritons_stream():
    x = torch.ones(300, device="cuda")
    kernels().dropout[(3,)](x, out := torch.empty_like(x), len(x), 0.5, 123, BLOCK=128)
    assert out.tolist() == (2 * (philox.triton_rand(123, 300) > 0.5)).tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_matrix_product_on_tensor_cores(dtype):
    a, b = torch.randint(-8, 8, (32, 96)).to(dtype), torch.randint(-8, 8, (96, 32)).to(dtype)
    kernel = kernels().matmul[(1,)](a.cuda(), b.cuda(), out := torch.empty(32, 32, device="cuda"), 96, 32)
    assert "mma.sync" in kernel.asm["ptx"]
    assert out.cpu().equal(a.float() @ b.float())


def test_atomics_under_the_autotuner():
    values, counts = torch.randint(5, (256,)), torch.zeros(5, dtype=torch.int32, device="cuda")
    kernels().histogram[(1,)](values.cuda(), counts, N=256)
    assert counts.tolist() == values.bincount().tolist()


@pytest.mark.parametrize("distance", [2**40, -(2**40), 2**28])
def test_a_wild_access_is_an_error_and_the_device_lives_on(distance):
    x = torch.zeros(4, device="cuda")
    with pytest.raises(simulator.SimulatorError, match=r"poke.*(memory|alloca)|(memory|alloca).*poke"):
        kernels().poke[(1,)](x, distance)
    kernels().poke[(1,)](x, 2)
    assert x.tolist() == [0, 0, 1, 0]


PROGRAMS = {
    "reductions": lambda x: (F.layer_norm(x, (64,)).softmax(0), x.argmax(1), (x > 0).sum(), (x > 2).any(1)),
    "transposes": lambda x: (x + x.T, x.half().T.contiguous()),
    "scans and sorts": lambda x: (x.cumsum(1), *x.sort(dim=1, stable=True)),
    "float64": lambda x: (x.double().sin(), (x.double() * 1e9).cos(), x.double().exp().erf()),
    "short integers": lambda x: ((x * 99).short() + x.T.short()).clamp(min=-7) * 3,
    "scatters": lambda x: torch.zeros_like(x).index_add(0, (x[0].abs() * 9).long(), x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_inductors_kernels_agree_with_the_cpu(name):
    x, spent = torch.randn(64, 64), simulator.seconds_in_kernels()
    torch.testing.assert_close(torch.compile(PROGRAMS[name])(x.cuda()), PROGRAMS[name](x), check_device=False)
    assert simulator.seconds_in_kernels() > spent


def test_a_normal_posted_from_a_real_gpu():
    """From pytorch#141645. It covers the seed that Inductor takes from eager's `randint`, too."""
    got = torch.compile(lambda: torch.randn(1, 1, 1, device="cuda"))()
    np.testing.assert_allclose(got.item(), -1.6582, atol=1e-4)
    assert simulator.take_unmodelled_draws() == []


def test_check_follows_a_draw_through_a_users_kernel():
    def fn(x):
        multiply[(1,)](x, torch.rand_like(x), out := torch.zeros_like(x), N=128)
        return out.sin()

    multiply, x = kernels().multiply, torch.ones(128, device="cuda")
    frozen = rngparity.Executor("frozen", lambda fn: rngparity.guard(None)(fn))
    report = rngparity.check(
        fn, x, executors=[frozen, "inductor"], properties=["fresh", "values"], try_mends=False
    )
    assert [(finding.executor, finding.cause) for finding in report.findings] == [("frozen", "frozen")], (
        report
    )
    assert report.status("inductor", "values") == "pass", report


def test_dynamo_does_not_trace_the_devices_own_kernels():
    generator = torch.Generator("cuda").manual_seed(3)
    got = torch.compile(lambda: torch.rand(8, device="cuda", generator=generator) * 2, backend="eager")()
    assert got.tolist() == (philox.eager_rand(3, 0, 8) * 2).tolist()
