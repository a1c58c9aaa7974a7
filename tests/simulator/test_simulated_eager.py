"""Eager PyTorch on the simulated device."""

import copy
import threading
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rngparity import simulator
from rngparity.simulator import philox

pytestmark = pytest.mark.usefixtures("on_simulated_device")


def offset(device=0):
    torch.cuda.init()
    return torch.cuda.default_generators[device].get_offset()


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)


def test_the_device_says_that_it_is_simulated():
    assert simulator.is_installed()
    assert (torch.cuda.device_count(), torch.cuda.get_device_name()) == (2, simulator.DEVICE_NAME)
    with pytest.raises(simulator.SimulatorError, match="already installed"):
        simulator.install()


# From TensorRT-LLM's test_unpack_gen_data, pytorch#158398 and pytorch#143086, printed to four places.
@pytest.mark.parametrize(
    ("draw", "seed", "size", "posted"),
    [
        ("rand", 0, 4, [0.3990, 0.5167, 0.0249, 0.9401]),
        ("randn", 42, 3, [0.1940, 2.1614, -0.1721]),
        ("randn", 1, 9_483_264, [-0.6970, -0.7780, 0.3267]),
    ],
)
def test_values_posted_from_real_gpus(draw, seed, size, posted):
    torch.manual_seed(seed)
    got = getattr(torch, draw)(size, device="cuda")[-len(posted) :]
    np.testing.assert_allclose(got.tolist(), posted, rtol=0, atol=1e-4)
    assert simulator.take_unmodelled_draws() == []


def test_the_first_number_is_the_known_answers_first_word():
    assert torch.rand((), device="cuda").item() == np.float32(0x6627E8D5) / 2**32


@pytest.mark.parametrize(
    ("size", "threads", "rounds"), [(1, 256, 1), (1000, 1024, 1), (1_100_000, 270_336, 2)]
)
def test_rand_is_laid_out_by_thread_component_and_round(size, threads, rounds):
    torch.manual_seed(2**63 + 5)
    torch.rand(1, device="cuda")
    index = np.arange(size)
    words = philox.block(2**63 + 5, 1 + index // (4 * threads), index % threads)[index, index // threads % 4]
    expected = words.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)
    assert_same(torch.rand(size, device="cuda"), torch.from_numpy(expected))
    assert offset() == 4 + 4 * rounds


def test_a_double_takes_two_words():
    assert (
        torch.rand(1, dtype=torch.float64, device="cuda").item()
        == (0x6627E8D5 ^ 0xE169C58D << 21) / 2**53 + 2**-54
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_short_floats_round_and_never_reach_one(dtype):
    rounded = torch.from_numpy(philox.eager_rand(0, 0, 50_000)).to(dtype)
    assert (rounded == 1).any()
    assert_same(torch.rand(50_000, dtype=dtype, device="cuda"), rounded.masked_fill(rounded == 1, 0))


def test_bounds_are_applied_with_one_rounding():
    units = philox.eager_unit(0, 0, 200, np.float64)
    expected = [float(Fraction(unit) * Fraction(5 + 0.3) + Fraction(-0.3)) for unit in units]
    assert expected != (units * (5 + 0.3) - 0.3).tolist()
    assert torch.empty(200, dtype=torch.float64, device="cuda").uniform_(-0.3, 5).tolist() == expected


def test_normal_takes_a_mean_and_a_deviation():
    got = torch.empty(99, device="cuda").normal_(3, 2).cpu()
    torch.testing.assert_close(got, 3 + 2 * torch.from_numpy(philox.eager_randn(0, 0, 99)))


def test_draws_fill_memory_in_order():
    stream = torch.from_numpy(philox.eager_rand(0, 0, 12))
    assert_same(torch.rand_like(torch.empty(3, 4, device="cuda").T), stream.view(3, 4).T)
    torch.manual_seed(0)
    holes = torch.zeros(24, device="cuda")
    holes[::2].uniform_()
    assert_same(holes.view(12, 2), torch.stack([stream, torch.zeros(12)], 1))


def test_an_empty_draw_leaves_the_generator():
    assert torch.rand(0, 3, device="cuda").shape == (0, 3)
    assert offset() == 0


def test_each_device_and_each_private_generator_has_its_own_state():
    private = torch.Generator("cuda").manual_seed(9)
    assert_same(torch.rand(5, device="cuda", generator=private), torch.from_numpy(philox.eager_rand(9, 0, 5)))
    torch.rand(5, device="cuda:1")
    torch.randperm(5, device="cuda:1")
    torch.ones(5, device="cuda").multinomial(2, generator=private)
    assert (private.get_offset(), offset(0), offset(1)) == (8, 0, 8)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (
            lambda x: torch.rand(2, device="cuda", generator=torch.Generator()),
            "Expected a 'cuda' device type",
        ),
        (lambda x: x.uniform_(2, 1), "from=2 > to=1"),
        (lambda x: x.normal_(0, -1), "std >= 0"),
        (lambda x: x.long().uniform_(), "not implemented for 'Long'"),
        (lambda x: x.expand(2, 4).uniform_(), "single memory location"),
        (lambda x: x[1:].add_(x[:-1]), "single memory location"),
        (lambda x: x + torch.ones(4), "same device"),
        (lambda x: x + x.to("cuda:1"), "same device"),
        (lambda x: x.to("cuda:2"), "invalid device ordinal"),
        (
            lambda x: torch.batch_norm_stats(x[None], 0.1),
            "no model of the CUDA kernel of aten::batch_norm_stats",
        ),
        (lambda x: torch.cuda._sleep(1), "no model of this op's compiled CUDA kernel"),
        (lambda x: x.to_sparse(), "does not model sparse"),
    ],
)
def test_misuse_and_unmodelled_kernels_are_errors(misuse, message):
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match=message):
        misuse(x)
    assert (x + x).tolist() == [2] * 4
    assert offset() == 0


UNMODELLED = {
    "geometric_": lambda x: x.clone().geometric_(0.1),
    "randperm": lambda x: torch.randperm(64, device=x.device),
    "multinomial": lambda x: x.multinomial(20, replacement=True),
    "poisson": torch.poisson,
    "normal": lambda x: torch.normal(x, x),
    "rrelu_with_noise": lambda x: F.rrelu(-x, training=True),
    "_standard_gamma": torch._standard_gamma,
}


@pytest.mark.parametrize("name", UNMODELLED)
def test_other_draws_follow_the_cuda_generator_and_are_marked(name):
    x, cpu_state = torch.ones(64, device="cuda"), torch.get_rng_state()
    first, second = UNMODELLED[name](x), UNMODELLED[name](x)
    assert first.is_cuda
    assert offset() == 8
    assert not first.equal(second)
    assert torch.get_rng_state().equal(cpu_state)
    assert simulator.take_unmodelled_draws() == [name]
    assert simulator.take_unmodelled_draws() == []
    torch.cuda.manual_seed(0)
    assert UNMODELLED[name](x).equal(first)
    torch.cuda.manual_seed(2**32)
    assert not UNMODELLED[name](x).equal(first)


def test_an_unmodelled_draw_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.empty(3, device="cuda").cauchy_().cauchy_()
    assert [warning.category for warning in caught] == [simulator.UnmodelledDrawWarning]
    assert "cauchy_" in str(caught[0].message)


def test_ops_that_need_no_draw_make_none():
    x = torch.ones(1, 2, 4, 8, device="cuda")
    F.rrelu(x), F.dropout(x, training=False), F.scaled_dot_product_attention(x, x, x)
    assert (offset(), simulator.take_unmodelled_draws()) == (0, [])


def test_dropout_scales_and_its_gradient_uses_the_same_mask():
    x = torch.ones(4000, device="cuda", requires_grad=True)
    y = F.dropout(x, 0.75)
    y.sum().backward()
    assert set(y.tolist()) == {0, 4}
    assert 900 < y.count_nonzero() < 1100
    assert x.grad.equal(y)


MODULES = {
    "linear": lambda: (
        nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.RMSNorm(8)),
        torch.randn(3, 8),
    ),
    "embedding": lambda: (nn.Embedding(9, 4), torch.tensor([1, 5, 1])),
    "attention": lambda: (nn.TransformerEncoderLayer(8, 2, 16, dropout=0), torch.randn(5, 2, 8)),
    "convolution": lambda: (
        nn.Sequential(
            nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.ConvTranspose2d(4, 4, 2, groups=4)
        ),
        torch.randn(2, 2, 8, 8),
    ),
    "lstm": lambda: (nn.LSTM(4, 5, 2), torch.randn(3, 2, 4)),
    "gru": lambda: (nn.GRU(4, 5, 2), torch.randn(3, 2, 4)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_trains_as_on_the_cpu(name):
    def train(module, x):
        optimizer = torch.optim.AdamW(module.parameters(), lr=0.01, eps=1e-3)
        outputs = tree_leaves(module(x))
        sum(output.sin().sum() for output in outputs).backward()
        optimizer.step()
        return outputs, module.state_dict(), [parameter.grad for parameter in module.parameters()]

    module, x = MODULES[name]()
    module, x = module.double(), x.double() if x.is_floating_point() else x
    got = train(copy.deepcopy(module).cuda(), x.cuda())
    assert all(tensor.is_cuda for tensor in tree_leaves(got))
    torch.testing.assert_close(got, train(module, x), check_device=False)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.T[1:].clone(),
        lambda x: (x % 2, 2 - x, 2**x, x.long() & 1, x.half() * 0.5, x * torch.tensor(2.0)),
        lambda x: (x[x > 0], x[[2, 0]], x[torch.tensor([1])], x.nonzero(), x.sort(0), x.cumsum(1)),
        lambda x: torch.add(x, x, out=x.new_empty(0)),
        lambda x: (x[:, 1].zero_(), x.index_put_((torch.tensor([0]),), x[1].clone()), x),
        lambda x: ((x * 1j + 1).conj() @ (x.T * 1j), (x * 1j).conj().clone()),
        lambda x: (
            torch.arange(3, device=x.device),
            torch.tril_indices(2, 2, device=x.device),
            x.sum().item(),
        ),
        lambda x: x.half().softmax(1, dtype=torch.float32),
    ],
)
def test_an_op_agrees_with_the_cpu(op):
    x = torch.randn(3, 4)
    got = op(x.cuda())
    assert all(leaf.is_cuda for leaf in tree_leaves(got) if isinstance(leaf, torch.Tensor))
    assert_same(got, op(x))


def test_autocast_of_the_cpu_does_not_reach_the_device():
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.float32
    with torch.autocast("cuda"):
        assert (x @ x).dtype == torch.float16


def test_pinned_memory():
    plain = torch.arange(4.0)
    pinned = plain.pin_memory()
    assert (plain.is_pinned(), pinned.is_pinned(), pinned[2:].is_pinned()) == (False, True, True)
    assert_same(pinned.cuda(non_blocking=True), plain)


def test_a_default_device_and_inference_mode():
    with torch.device("cuda"), torch.inference_mode():
        got = (torch.rand(3) + torch.tensor([1.0, 2, 3])).mul_(2)
    assert got.is_cuda
    assert_same(got, (torch.from_numpy(philox.eager_rand(0, 0, 3)) + torch.tensor([1.0, 2, 3])) * 2)


def test_a_dispatch_mode_sees_only_the_users_ops():
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **(kwargs or {}))

    x = torch.ones(3, device="cuda")
    with Record():
        F.dropout(torch.rand_like(x) + x)
    assert seen == ["aten.rand_like.default", "aten.add.Tensor", "aten.native_dropout.default"]


def test_dynamo_compiles_and_matches_eager():
    def noisy(x):
        return F.dropout(x * torch.rand_like(x))

    graphs, x = [], torch.ones(16, device="cuda")
    got = torch.compile(noisy, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(x)
    torch.manual_seed(0)
    assert got.equal(noisy(x))
    assert len(graphs) == 1


def test_another_thread_and_another_stream():
    results = []

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(torch.rand(3, device="cuda") * 2)
        torch.cuda.synchronize()

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert_same(results, [torch.from_numpy(philox.eager_rand(0, 0, 3)) * 2])
