"""The published stream. A golden value that changes breaks users' runs: mend the code, never the value."""

import math
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pinning_tools import first_key, needing, seeded

from rngparity import pin
from rngparity.compat.patches import setting
from rngparity.pinning.common import philox_lanes, philox_stream
from rngparity.pinning.common.philox_stream import block, philox, philox_at
from rngparity.pinning.dynamo import inductor
from rngparity.simulator import philox as model

KEY = 900450186894289455
"""What `torch.manual_seed(0)` leads to."""
WEIGHTS = torch.tensor([1.0, 2.0, 3.0, 4.0, 5.0])


def u(k, n=4, dtype=np.float32):
    return model.nvfuser_uniform(KEY, k, n, dtype)


def v(k, n=4):
    return u(k, n, np.float64)


def z(k):
    return model.nvfuser_normal(KEY, k, 4)


def wide(k):
    return [(int(a * 2**31) * 2**32 + int(b * 2**32)) % 10**12 for a, b in v(k, 8).reshape(4, 2)]


# The call, which is draw k of one program; its recipe, on a model that shares no code with `pin`; its values.
EXACT = {
    "torch.rand(4)": (u, [0.6988359, 0.6703953, 0.4386798, 0.9062126]),
    "torch.rand(4, dtype=torch.float64)": (
        v,
        [0.904939062549443, 0.657418145698043, 0.934210455189952, 0.652948511520933],
    ),
    "torch.rand(4, dtype=torch.bfloat16)": (
        lambda k: torch.tensor(u(k)).bfloat16().float(),
        [0.3144531, 0.3027344, 0.1367188, 0.8203125],
    ),
    "torch.empty(4).uniform_(-1, 2)": (
        lambda k: u(k) * np.float32(3) - np.float32(1),
        [0.8253849, -0.8075233, 1.3956447, 0.6866217],
    ),
    "torch.randint(-5, 100, (4,))": (lambda k: np.floor(v(k) * 105) - 5, [67, 65, 17, -3]),
    "torch.randint(10**12, (4,))": (wide, [871821395952, 524309677229, 144463574822, 940764459912]),
    "torch.empty(8).bernoulli_(0.5)": (lambda k: u(k, 8) < 0.5, [0, 0, 1, 0, 0, 1, 0, 0]),
    "F.dropout(torch.ones(8), 0.5)": (lambda k: 2 * (u(k, 8) < 0.5), [0, 0, 0, 2, 0, 0, 0, 2]),
    "torch.randperm(5)": (lambda k: v(k, 5).argsort(), [1, 4, 0, 3, 2]),
    "WEIGHTS.multinomial(4, True)": (
        lambda k: np.searchsorted([1, 3, 6, 10, 15], v(k) * 15, "right"),
        [1, 3, 2, 2],
    ),
    "WEIGHTS.multinomial(4)": (lambda k: (WEIGHTS.numpy() / np.log(v(k, 5))).argsort()[:4], [4, 2, 3, 0]),
}
ROUNDED = {
    "torch.randn(4)": (z, [0.61797, 1.76908, -0.35482, -1.41037]),
    "torch.empty(4).exponential_(2)": (lambda k: -np.log(u(k)) / 2, [2.0984, 0.1859, 0.7203, 0.25006]),
    "torch.empty(4).log_normal_(0, 0.5)": (lambda k: np.exp(z(k) / 2), [0.83684, 1.61852, 0.5076, 1.1438]),
    "torch.empty(4).cauchy_()": (
        lambda k: np.tan(np.pi * (v(k) - 0.5)),
        [2.69309, -1.01148, 0.26281, 2.21997],
    ),
    "torch.empty(4).geometric_(0.2)": (lambda k: np.ceil(np.log(v(k)) / np.log(0.8)), [17, 3, 5, 5]),
}
GOLDEN = EXACT | ROUNDED


def assert_golden(call, values):
    digits = 15 if "float64" in call else 7
    tolerance = {"rtol": 1e-5, "atol": 1e-5} if call in ROUNDED else {"rtol": 0, "atol": 10.0**-digits}
    np.testing.assert_allclose(torch.as_tensor(values).double(), GOLDEN[call][1], **tolerance, err_msg=call)


def test_the_recipes_give_the_golden_values():
    assert first_key(0) == KEY
    for k, (call, (recipe, _)) in enumerate(GOLDEN.items()):
        assert_golden(call, recipe(k))


@pytest.mark.parametrize("executor", needing("eager", "aot_eager", "inductor"))
def test_pin_gives_the_golden_values(executor):
    program = eval(f"lambda: [{', '.join(GOLDEN)}]", {"torch": torch, "F": F, "WEIGHTS": WEIGHTS})
    torch.manual_seed(0)
    for k, (call, values) in enumerate(zip(GOLDEN, pin(program, executor, "philox")(), strict=True)):
        assert_golden(call, values)
        if call in EXACT:
            assert values.tolist() == torch.as_tensor(GOLDEN[call][0](k)).tolist()


def test_the_manual_has_the_golden_values():
    manual = (Path(__file__).parents[2] / "docs/reference/philox.md").read_text()
    rows = re.findall(r"^\| (\d+) \| `(.*)` \| (.*) \|$", manual, re.MULTILINE)
    assert [(int(k), call) for k, call, _ in rows] == list(enumerate(GOLDEN)) and str(KEY) in manual
    for _, call, values in rows:
        assert [float(value) for value in values.split()] == GOLDEN[call][1]


def test_random123s_known_answers():
    assert block(0, 0, 0) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    ones = 2**64 - 1
    assert block(ones, ones, ones) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)
    words = block(0x299F31D0_A4093822, 0x85A308D3_243F6A88, 0x03707344_13198A2E)
    assert words == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


@pytest.fixture(params=["in C", "in C with no AVX2", "with no C compiler"])
def either_kernel(request, monkeypatch):
    compilers = {"in C with no AVX2": "cc -DPORTABLE", "with no C compiler": "no-such-compiler"}
    if request.param in compilers:
        monkeypatch.setenv("CC", compilers[request.param])
    philox_lanes.library.cache_clear()
    assert (philox_lanes.library() is not None) == request.param.startswith("in C")
    yield
    philox_lanes.library.cache_clear()


@pytest.mark.parametrize("normal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_numbers_at_any_positions(either_kernel, dtype, normal):
    state, positions = torch.tensor([KEY, 2**40]), torch.arange(70_001).flip(0)[::3]
    whole = philox(state, 1, [70_001], dtype, normal)
    assert philox_at(state, 1, positions, dtype, normal).equal(whole[positions])


def test_a_unit_of_one_becomes_zero(either_kernel):
    state, position = torch.tensor([1, 10]), 566_684
    assert block(1, 10, position // 4)[0] >= 2**32 - 128
    assert philox(state, 0, [position + 1], torch.float32, False)[-1] == 0
    assert philox_at(state, 0, torch.tensor(position), torch.float32, False) == 0


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request):
    with setting(torch.get_num_threads, torch.set_num_threads, request.param):
        yield


def test_a_large_draw_of_odd_size(either_kernel, threads):
    count, state = 200_003, torch.tensor([2**62 - 1, 3])
    for dtype, name in (torch.float32, "float32"), (torch.float64, "float64"):
        assert np.array_equal(
            philox(state, 4, [count], dtype, False), model.nvfuser_uniform(2**62 - 1, 7, count, name)
        )
        normals = model.nvfuser_normal(2**62 - 1, 7, count, name)
        np.testing.assert_allclose(philox(state, 4, [count], dtype, True), normals, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int32, torch.bool])
def test_a_mask_written_in_pieces_is_the_recipes(either_kernel, dtype):
    def masks():
        return torch.empty(3, 70_001, dtype=dtype).bernoulli_(0.3)

    def transposed():
        return torch.empty(70_001, 3, dtype=dtype).t().bernoulli_(0.3)

    expected = seeded(pin(lambda: torch.rand(3, 70_001) < 0.3, "eager", "philox")).to(dtype)
    assert seeded(pin(masks, "eager", "philox")).equal(expected)
    assert seeded(pin(transposed, "eager", "philox")).equal(expected)


def every_form(x):
    halves = [torch.rand_like(x, dtype=dtype) for dtype in (torch.float16, torch.bfloat16)]
    exact = [
        torch.rand_like(x),
        torch.rand_like(x.t()) * x.t(),
        torch.rand(x.shape, dtype=torch.float64)[:, 1::2] + 1,
    ]
    exact += [
        *halves,
        halves[1].float() + 1,
        torch.empty_like(x).uniform_(-0.3, 0.8),
        x * torch.rand(x.shape[1]),
        torch.nn.functional.pad(torch.rand(28), (4, 0)),
        torch.nn.functional.pad(torch.rand(30, dtype=torch.float64), (2, 0)),
    ]
    return exact, [torch.randn_like(x), torch.randn_like(x, dtype=torch.float64)]


@pytest.mark.needs("inductor")
@pytest.mark.parametrize(
    "in_cpp", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["cpp", "portable"]
)
def test_inductor_inlines_the_same_bits(in_cpp):
    """The portable expression is what other backends get, and but for its products, Triton."""
    from torch._inductor import config
    from torch._inductor.utils import run_and_get_code

    x = torch.ones(301, 103)
    with (
        patch.object(inductor, "_writes_cpp", lambda _: in_cpp),
        config.patch(fx_graph_cache=in_cpp),
    ):
        (exact, rounded), (code,) = seeded(run_and_get_code, pin(every_form, "inductor", "philox"), x)
    expected = seeded(pin(every_form, "eager", "philox"), x)
    torch.testing.assert_close(exact, expected[0], rtol=0, atol=0)
    torch.testing.assert_close(rounded, expected[1], rtol=1e-5, atol=1e-5)
    assert not re.search(r"buf\d+ = torch\.ops\.", code) and ("0x1p-33f" in code) == in_cpp


@pytest.mark.parametrize("word", [0, 2**32 - 1])
def test_the_extreme_words_stay_in_range(word):
    def extremes():
        floats = [
            torch.empty(8, dtype=dtype)
            for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        ]
        return [
            (
                x.clone().uniform_(),
                x.clone().uniform_(1, 3),
                x.clone().exponential_(4),
                x.normal_(),
                torch.randint(7, (8,)),
            )
            for x in floats
        ]

    def words(key, offset, blocks):
        return torch.tensor([[word, word, word, 0]]).expand(len(blocks), 4)

    with patch.object(philox_lanes, "library", lambda: None), patch.object(philox_stream, "_words", words):
        for unit, ranged, exponential, normal, integers in pin(extremes, "eager", "philox")():
            assert 0 <= unit.min() <= unit.max() < 1 and 1 <= ranged.min() <= ranged.max() < 3
            assert 0 < exponential.min() <= exponential.max() < math.inf and normal.isfinite().all()
            assert 0 <= integers.min() <= integers.max() < 7


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.empty(3).uniform_(2, 1),
        lambda: torch.empty(3).normal_(0, -1),
        lambda: torch.normal(torch.ones(3), -torch.ones(3)),
        lambda: torch.empty(3).exponential_(0),
        lambda: torch.empty(3).bernoulli_(1.5),
        lambda: torch.bernoulli(torch.full((3,), math.nan)),
        lambda: torch.randint(3, 3, (3,)),
        lambda: torch.randint(300, (3,), dtype=torch.uint8),
        lambda: torch.zeros(3).multinomial(1),
        lambda: torch.ones(3).multinomial(4),
    ],
)
def test_what_eager_rejects_is_rejected(call):
    for fn in call, pin(call, "eager", "philox"):
        with pytest.raises(RuntimeError):
            fn()


SHARD_OF_A_THOUSAND = """
import resource, torch, rngparity
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from rngparity.simulator import philox

torch.distributed.init_process_group("fake", store=FakeStore(), rank=1023, world_size=1024)
x = DTensor.from_local(torch.ones(1024, 1024), init_device_mesh("cpu", (1024,)), [Shard(0)])
fast = rngparity.pin(lambda x: torch.rand_like(x), "eager", "philox")
fast(torch.ones(8))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with rngparity.keyed(1) as block:
    shard = fast(x).to_local()
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000  # in kB; the whole takes 4 GB
words = torch.from_numpy(philox.block(block.key, 0, 2**28 - 1).astype("float32"))
assert shard[-1, -4:].equal(words * 2.0**-32 + 2.0**-33)
"""


def test_the_last_of_1024_ranks_makes_its_own_shard_only():
    run = subprocess.run([sys.executable, "-c", SHARD_OF_A_THOUSAND], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
