"""The real nvFuser's kernels, against CPU torch and the Philox model."""

import re
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from rngparity.simulator import philox

pytestmark = [
    pytest.mark.skipif(not find_spec("nvfuser_direct"), reason="nvFuser is not installed"),
    pytest.mark.usefixtures("on_simulated_device"),
]

SEED = 2**40 + 20


def fuse(define, *tensors):
    """The outputs of `define(fusion, *inputs)` on the CPU, and the CUDA source that made them."""
    from nvfuser_direct import FusionDefinition

    inputs = [tensor.cuda() for tensor in tensors]
    with FusionDefinition() as fusion:
        for output in define(fusion, *map(fusion.from_pytorch, inputs)):
            fusion.add_output(output)
    return [output.cpu() for output in fusion.execute(inputs)], fusion.fec.get_cuda_kernel(inputs)


def schedulers(source):
    return re.findall(r"void nvfuser_([a-z_]+)_f\d", source)


def nvfuser_dtype(dtype):
    from nvfuser_direct.pytorch_utils import torch_dtype_to_nvfuser_dtype

    return torch_dtype_to_nvfuser_dtype(dtype)


def draw(fusion, kind, shape, dtype=torch.float32, offset=None):
    scalar = fusion.define_scalar
    key = {} if offset is None else {"rng_seed": scalar(SEED), "rng_offset": scalar(offset)}
    return getattr(fusion.ops, kind)(scalar(0.0), scalar(1.0), list(shape), dtype=nvfuser_dtype(dtype), **key)


def stream(model, offset, shape, dtype=torch.float32):
    wide = np.float64 if dtype == torch.float64 else np.float32
    return torch.from_numpy(model(SEED, offset, int(np.prod(shape)), wide)).view(shape).to(dtype)


FUNCTIONS = (
    "abs acos asinh atan ceil cos cosh erf erfinv exp expm1 floor lgamma log log1p log2 reciprocal round "
    "rsqrt sigmoid sin sqrt tan tanh trunc"
)
OPERATORS = "add sub mul div atan2 fmod pow maximum nextafter lt ne"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_math_functions(dtype):
    def apply(ops, a, b):
        a = ops.add(a, b)  # one producer, so that it is one kernel
        return [getattr(ops, name)(a) for name in FUNCTIONS.split()] + [
            getattr(ops, name)(a, b) for name in OPERATORS.split()
        ]

    # The large ones take the slow path of sine and cosine.
    edges = torch.tensor([0, 1, -1, 1e6, 3e20, float("inf"), float("nan")], dtype=dtype)
    a, b = torch.cat([torch.randn(200, dtype=dtype), edges]), torch.randn(207, dtype=dtype)
    got, _ = fuse(lambda fusion, a, b: apply(fusion.ops, a, b), a, b)
    torch.testing.assert_close(got, apply(torch, a, b), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_short_floats_round_exactly(dtype):
    a, b = torch.randn(2, 64, 64).to(dtype)
    got, _ = fuse(lambda fusion, a, b: [fusion.ops.cast(fusion.ops.mul(a, b), nvfuser_dtype(dtype))], a, b)
    assert got[0].equal(a * b)


def test_integers_are_exact():
    def apply(ops, a, b):
        return [ops.bitwise_xor(ops.remainder(ops.mul(a, a), b), ops.gcd(a, b))]

    a, b = torch.randint(-(2**31), 2**31, (99,)), torch.randint(1, 999, (99,))
    assert fuse(lambda fusion, a, b: apply(fusion.ops, a, b), a, b)[0][0].equal(apply(torch, a, b)[0])


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-8, 9, shape).float()


@pytest.mark.parametrize(
    ("shape", "axis", "across_blocks"),
    [((64, 96), 1, False), ((64, 96), 0, False), ((2, 70001), 1, True), ((4096, 32), 0, True)],
)
def test_sums(shape, axis, across_blocks):
    a = whole_numbers(*shape)
    got, source = fuse(lambda fusion, a: [fusion.ops.sum(a, [axis])], a)
    assert schedulers(source) == ["reduction"]
    takes_a_semaphore = "Tensor<int64_t" in source
    assert takes_a_semaphore == across_blocks
    assert got[0].equal(a.sum(axis))


def test_variance():
    a = torch.randn(33, 500, dtype=torch.float64)
    got, _ = fuse(lambda fusion, a: fusion.ops.var_mean(a, [1], 1), a)
    torch.testing.assert_close(got, list(torch.var_mean(a, 1)))


@pytest.mark.parametrize(("axis", "scheduler"), [(1, "inner_persistent"), (0, "outer_persistent")])
def test_softmax(axis, scheduler):
    def softmax(fusion, a):
        ops, broadcast = fusion.ops, [axis == 0, axis == 1]
        powers = ops.exp(ops.sub(a, ops.broadcast(ops.max(a, [axis]), broadcast)))
        return [ops.div(powers, ops.broadcast(ops.sum(powers, [axis]), broadcast))]

    a = torch.randn(64, 96)
    got, source = fuse(softmax, a)
    assert schedulers(source) == [scheduler]
    torch.testing.assert_close(got[0], a.softmax(axis))


def test_a_cooperative_kernel():
    def both(fusion, a):
        ops = fusion.ops
        return [ops.sub(a, ops.broadcast(ops.sum(a, [1]), [False, True])), ops.sum(a, [0])]

    a = whole_numbers(256, 512)
    got, source = fuse(both, a)
    assert schedulers(source) == ["inner_outer_persistent"]
    torch.testing.assert_close(got, [a - a.sum(1, keepdim=True), a.sum(0)], rtol=0, atol=0)


def test_transpose():
    a, b = torch.randn(1024, 512), torch.randn(512, 1024)
    got, source = fuse(lambda fusion, a, b: [fusion.ops.add(fusion.ops.permute(a, [1, 0]), b)], a, b)
    assert schedulers(source) == ["transpose"]
    assert got[0].equal(a.T + b)


def test_a_segment_that_nvfuser_hands_to_aten():
    a, b = whole_numbers(10, 12), whole_numbers(12, 14)
    got, source = fuse(lambda fusion, a, b: [fusion.ops.relu(fusion.ops.matmul(a, b))], a, b)
    assert schedulers(source) == ["pointwise"]
    assert got[0].equal((a @ b).relu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("explicit", [False, True])
def test_draws_follow_the_philox_model(dtype, explicit):
    shape = (129, 77)

    def both(fusion, a):
        draws = [
            draw(fusion, kind, shape, dtype, offset if explicit else None)
            for kind, offset in (("uniform", 5), ("normal", 6))
        ]
        return [*draws, fusion.ops.add(fusion.ops.add(a, draws[0]), draws[1])]

    torch.cuda.init()
    generator = torch.cuda.default_generators[0].manual_seed(SEED + explicit)
    generator.set_offset(4 * 5)
    (uniform, normal, _), _ = fuse(both, torch.zeros(shape))
    rounded = stream(philox.nvfuser_uniform, 5, shape, dtype)
    assert uniform.equal(rounded.masked_fill(rounded == 1, 0))
    torch.testing.assert_close(normal, stream(philox.nvfuser_normal, 6, shape, dtype))
    assert generator.get_offset() == 4 * (5 if explicit else 7)


def test_a_large_draw():
    got, _ = fuse(
        lambda fusion, a: [fusion.ops.add(a, draw(fusion, "uniform", [500_000], offset=3))],
        torch.zeros(500_000),
    )
    assert got[0].equal(stream(philox.nvfuser_uniform, 3, (500_000,)))


def test_the_order_of_outputs_swaps_implicit_streams():
    shape = (32, 48)

    def streams(order):
        def define(fusion, a):
            b, c = draw(fusion, "uniform", shape), draw(fusion, "uniform", shape)
            sums = [fusion.ops.sum(fusion.ops.mul(a, b), [1]), fusion.ops.sum(fusion.ops.mul(a, c), [0])]
            return sums[::order] + [b, c][::order]

        torch.manual_seed(SEED)
        return fuse(define, torch.ones(shape))[0][2:][::order]

    expected = [stream(philox.nvfuser_uniform, offset, shape) for offset in (0, 1)]
    torch.testing.assert_close([streams(1), streams(-1)], [expected, expected[::-1]], rtol=0, atol=0)


def test_an_unknown_instruction_is_named_through_nvfuser():
    from rngparity.simulator import runtime
    from rngparity.simulator.ptx.kernel import Kernel

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "_kernel", lambda ptx: Kernel(ptx.decode().replace("neg.f32", "novel.f32")))
        with pytest.raises(RuntimeError, match=r"`novel\.f32 .*does not model"):
            fuse(lambda fusion, a: [fusion.ops.neg(a)], torch.ones(3))
    assert fuse(lambda fusion, a: [fusion.ops.neg(a)], torch.ones(3))[0][0].tolist() == [-1] * 3


def test_a_kernel_from_the_cache_or_built_verbatim_gives_the_same_numbers():
    import os
    import tempfile
    from unittest.mock import patch

    from rngparity.simulator import nvrtc

    def noisy_sum(fusion, a):
        return [fusion.ops.sum(fusion.ops.add(a, draw(fusion, "uniform", (8, 16), offset=3)), [0])]

    a = torch.randn(8, 16)
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, XDG_CACHE_HOME=cache):
        (built,), _ = fuse(noisy_sum, a)
        with patch.object(nvrtc, "_compile", side_effect=OSError("NVRTC was called")):
            (cached,), _ = fuse(noisy_sum, a)
            with pytest.raises(RuntimeError, match="NVRTC was called"):
                fuse(noisy_sum, torch.randn(8, 16).double())
        with patch.dict(os.environ, {nvrtc.VERBATIM: "1"}):
            (verbatim,), _ = fuse(noisy_sum, a)
    assert built.equal(cached) and built.equal(verbatim)
