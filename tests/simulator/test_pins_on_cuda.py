"""Pinned programs on CUDA, with Triton's kernels."""

import ctypes
import warnings
from unittest.mock import patch

import pytest
import torch
from recomputers import non_reentrant, reentrant, reseeding, restoring, restoring_cuda_alone
from torch import nn
from torch.nn import functional as F

import rngparity
from rngparity import PinError, pin
from rngparity.pinning.common import philox_stream

pytestmark = pytest.mark.usefixtures("on_simulated_device")


def seeded(fn, *args):
    torch.manual_seed(0)
    return fn(*args)


def test_philox_under_triton_gives_the_cpus_golden_values():
    def golden(weights):
        x = torch.ones(301, device=weights.device)
        exact = [
            torch.rand_like(x, dtype=dtype) for dtype in (None, torch.float64, torch.bfloat16, torch.float16)
        ]
        exact += [torch.empty_like(x).uniform_(-1, 2), torch.empty_like(x).bernoulli_(0.5), F.dropout(x, 0.5)]
        exact += [torch.randint(low, high, (301,), device=x.device) for low, high in ((-5, 100), (0, 10**12))]
        exact += [torch.randperm(5, device=x.device), weights.multinomial(4, True), weights.multinomial(4)]
        return exact, [torch.randn_like(x), torch.randn_like(x.double()), torch.empty_like(x).exponential_(2)]

    weights = torch.arange(1.0, 6)
    exact, rounded = seeded(pin(golden, "inductor+cuda", "philox"), weights.cuda())
    expected = seeded(pin(golden, "eager", "philox"), weights)
    assert all(each.is_cuda for each in exact)
    torch.testing.assert_close(exact, expected[0], rtol=0, atol=0, check_device=False)
    torch.testing.assert_close(rounded, expected[1], rtol=1e-5, atol=1e-5, check_device=False)


@pytest.mark.parametrize(
    ("dtype", "normal"),
    [(torch.float32, False), (torch.bfloat16, False), (torch.float64, False), (torch.float32, True)],
)
def test_an_uncompiled_draw_is_one_kernel_with_the_cpus_numbers(dtype, normal):
    philox, philox_at = philox_stream.philox, philox_stream.philox_at
    state, positions = torch.tensor([1, 2**33]), torch.arange(601) * (2**33 + 1)
    on_gpu = state.cuda(), positions.cuda()
    with patch.object(philox_stream, "_numbers", side_effect=AssertionError("it took the path of many ops")):
        found = philox(on_gpu[0], 3, [601], dtype, normal), philox_at(on_gpu[0], 3, on_gpu[1], dtype, normal)
    expected = philox(state, 3, [601], dtype, normal), philox_at(state, 3, positions, dtype, normal)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * normal, check_device=False)


@pytest.mark.rest
def test_a_scalar_drawn_on_the_cpu_enters_a_triton_kernel():
    def scaled(x):
        return x * torch.rand(())

    x = torch.arange(8.0)
    assert (
        seeded(pin(scaled, "inductor", "philox"), x.cuda())
        .cpu()
        .equal(seeded(pin(scaled, "eager", "philox"), x))
    )


@pytest.mark.parametrize("executor", ["aot_eager", "inductor"])
def test_eagers_masks_follow_alignment(executor):
    def masks(x):
        return F.dropout(x), F.dropout((x * 2)[1:-3])

    fast, memory = pin(masks, executor), torch.ones(72, device="cuda")
    for start in 0, 1, 2, 4:
        x = memory[start : start + 64]
        torch.testing.assert_close(seeded(fast, x), seeded(masks, x), rtol=0, atol=0)


@pytest.mark.parametrize("streams", ["eager", "philox"])
def test_a_transformer_with_a_padding_mask(streams):
    def step(model):
        y = model(x, src_key_padding_mask=padding)
        return y, torch.autograd.grad(y.sin().sum(), list(model.parameters())), torch.rand(2, device="cuda")

    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.25, batch_first=True).cuda()
    x, padding = torch.randn(2, 5, 16, device="cuda"), torch.arange(10, device="cuda").view(2, 5) > 7
    expected = seeded(step, pin(layer, "eager", streams))
    torch.testing.assert_close(seeded(step, pin(layer, "inductor", streams)), expected, rtol=1e-4, atol=1e-4)


def test_a_cuda_generator_that_was_seeded_apart_is_named():
    fast, x = pin(F.dropout, "eager", "philox"), torch.ones(8, device="cuda")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        seeded(fast, x)
    for seed in 100, 1_766_740_000_000:
        torch.manual_seed(seed)
        torch.cuda.manual_seed(seed + 1)
        with pytest.warns(UserWarning, match=r"cuda:0 was seeded apart.*manual_seed\(seed \+ rank\)"):
            fast(x)


@pytest.mark.parametrize("streams", ["eager", "philox"])
def test_a_pinned_call_is_refused_in_the_users_cuda_graph(streams):
    fast, x = pin(lambda x: F.dropout(x), "aot_eager", streams), torch.ones(8, device="cuda")
    fast(x)
    with (
        patch("torch.cuda.is_current_stream_capturing", lambda: True),
        pytest.raises(PinError, match="CUDA graph"),
    ):
        fast(x)


def restarts_cudnns_dropout(run):
    """Whether cuDNN's RNNs would draw a new dropout seed after `run`.

    Python cannot ask that. The flag follows the one pointer that two handles on a state have in common.
    """
    default = torch.cuda.default_generators[0]
    handles = default, default.graphsafe_get_state(), torch.Generator("cuda")
    own, alias, other = ((ctypes.c_uint64 * 13).from_address(each._cdata) for each in handles)
    state = next(n for n in range(9, 13) if own[n] == alias[n] != other[n])
    is_seeded = ctypes.c_bool.from_address(default._cdata + 8 * (state + 1))
    is_seeded.value = True
    run()
    return not is_seeded.value


def test_neither_a_pin_nor_a_guard_restarts_cudnns_dropout():
    def guarded():
        with rngparity.guard(None):
            F.dropout(x)

    x = torch.ones(8, device="cuda")
    fast = pin(lambda x: F.dropout(x), "aot_eager")
    assert restarts_cudnns_dropout(lambda: torch.cuda.set_rng_state(torch.cuda.get_rng_state()))
    assert not restarts_cudnns_dropout(lambda: fast(x))
    assert not restarts_cudnns_dropout(guarded)


def _tracked(x):
    outer = torch.cuda.get_rng_state()
    torch.cuda.manual_seed(2718)
    y = F.dropout(x)
    torch.cuda.set_rng_state(outer)
    return y


def _replayed(x):
    state, first = torch.cuda.get_rng_state(), F.dropout(x)
    torch.cuda.set_rng_state(state)
    return first + F.dropout(x)


@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", ["tracked", "replayed", "recomputed"])
def test_philox_refuses_a_program_that_sets_cudas_generator_alone(name, executor):
    def step(fn):
        x = torch.ones(16, device="cuda", requires_grad=True)
        y = fn(x)
        return y, torch.autograd.backward(y.sum()) or x.grad

    fn = {
        "tracked": _tracked,
        "replayed": _replayed,
        "recomputed": lambda x: restoring_cuda_alone(F.dropout, x),
    }[name]
    torch.testing.assert_close(seeded(step, pin(fn, executor)), seeded(step, fn))
    with pytest.raises(PinError, match="sets the generator of cuda:0 by itself"):
        seeded(step, pin(fn, executor, "philox"))


@pytest.mark.parametrize("way", [restoring, reseeding, non_reentrant, reentrant])
def test_philox_follows_a_program_that_sets_all_generators(way):
    def step(device):
        x = torch.ones(16, device=device, requires_grad=True)
        y = pin(lambda x: F.dropout(way(lambda x: F.dropout(x.sin()), F.dropout(x))), "eager", "philox")(x)
        y.sum().backward()
        return y, x.grad, torch.cuda.default_generators[0].get_offset()

    torch.testing.assert_close(seeded(step, "cuda"), seeded(step, "cpu"), check_device=False)


def test_a_shard_of_a_part_of_a_batch_gets_the_numbers_of_the_whole():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with rngparity.keyed(1):
        whole = pin(lambda x: F.dropout(x), "eager", "philox")(torch.ones(4, 10))
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        x = DTensor.from_local(torch.ones(2, 5, device="cuda"), init_device_mesh("cuda", (2,)), [Shard(1)])
        with rngparity.keyed(1, rows=(1, 3, 4)):
            part = pin(lambda x: F.dropout(x), "inductor+cuda", "philox")(x).to_local()
    finally:
        torch.distributed.destroy_process_group()
    assert torch.equal(part.cpu(), whole[1:3, 5:])
