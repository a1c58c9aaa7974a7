"""Fingerprints depend on the values alone, and not on how they are stored or who reads them."""

import random
from functools import partial
from itertools import islice

import pytest
import torch
from torch import nn
from training_runs import verdict

import rngparity
from rngparity.compare.distance import distance, size
from rngparity.compat.patches import setting
from rngparity.generators.kinds import PYTHON_GLOBAL, peek
from rngparity.runs.capture import cpu_sketches
from rngparity.runs.capture.sketchers import Sketchers, TensorGroup
from rngparity.runs.capture.sketches import Sketcher
from rngparity.runs.capture.states import other_states
from rngparity.runs.capture.tensors import CHUNK, addresses_of, first_elements, pieces_of, readable
from rngparity.runs.format.rows import PYTHON, digest


@pytest.mark.parametrize(
    "make",
    [
        lambda: [torch.randn(40)],
        lambda: [torch.ones(300, 200)],
        lambda: [torch.randn(256, 1) * torch.randn(128), torch.randn(5, 7).T.half()],
        lambda: [torch.randn(5_000_000), torch.randn(3)],
    ],
    ids=["short", "constant", "rank one", "larger than the scratch memory"],
)
def test_a_sketch_keeps_the_norm_whatever_the_strides(make):
    sketch = partial(Sketcher(torch.device("cpu")).sketch, width=127, with_checksum=True, may_be_masked=False)
    tensors = make()
    found, checksum = sketch(tensors)
    assert 0.3 < found.norm() / torch.cat([each.flatten().float() for each in tensors]).norm() < 3
    again = sketch([each.t().contiguous().t() for each in tensors])
    assert torch.equal(again[0], found) and again[1] == checksum
    tensors[0].view(-1)[7] *= 1 + 2**-22
    moved = sketch(tensors)
    assert moved[1] != checksum and distance(moved[0], found).rms < 1e-6 * size(found).rms


def test_a_digest_sees_one_token_and_the_order_in_a_long_batch():
    digest, tokens = Sketcher(torch.device("cpu")).digest, torch.randint(1000, (20_000,))
    others = [
        tokens.roll(1),
        tokens + (torch.arange(20_000) == 9000),
        tokens + (torch.arange(20_000) == 19_999),
    ]
    assert len({digest(each).item() for each in [tokens, tokens.view(100, 200).int(), *others]}) == 4


@pytest.fixture
def in_c():
    if (loaded := cpu_sketches.library()) is None:
        pytest.skip("needs a C compiler")
    return cpu_sketches.CpuSketcher(loaded)


def as_bytes(value):
    return value if isinstance(value, bytes) else value.numpy().tobytes()


@pytest.mark.parametrize("width", [13, 127])
@pytest.mark.parametrize(
    "make",
    [
        lambda: [torch.randn(5), torch.empty(0), torch.randn(())],
        lambda: [torch.randn(127, 127)],
        lambda: [torch.randn(127 * 127 + 1), torch.tensor([-torch.inf, 1, -1e35])],
        lambda: [
            torch.randn(300, 70).T,
            torch.randn(9).double(),
            torch.randn(99).bfloat16(),
            torch.arange(3),
        ],
        lambda: [torch.randn(3), torch.randn(CHUNK + 1000)],
    ],
    ids=["short", "folded once", "masked", "other strides and dtypes", "three buckets"],
)
def test_the_c_gives_torchs_sketch(in_c, make, width):
    tensors, options = make(), {"with_checksum": True, "may_be_masked": True}
    expected, checksum = Sketcher(torch.device("cpu")).sketch(tensors, width, **options)
    sketch, bits = in_c.sketch(tensors, width, **options)
    assert bits == as_bytes(checksum)
    found = torch.frombuffer(bytearray(sketch), dtype=torch.float32)
    assert distance(found, expected).rms < 1e-6 * size(expected).rms
    assert TensorGroup(Sketchers(), tensors).sketches(width, **options) == [(sketch, bits)]


def test_the_c_gives_the_same_bits_on_any_number_of_threads(in_c):
    sketch = partial(
        in_c.sketch, [torch.randn(77), torch.randn(10**6)], 127, with_checksum=True, may_be_masked=False
    )
    results = set()
    for threads in 1, 2, 3:
        with setting(torch.get_num_threads, torch.set_num_threads, threads):
            results.add(sketch())
    assert len(results) == 1


@pytest.mark.parametrize("length", [1, 8191, 8192, 8193, 16384, 70_001])
def test_the_c_gives_torchs_digest(in_c, length):
    by_torch = Sketcher(torch.device("cpu"))
    for tensor in torch.randn(length), torch.randint(-(2**40), 2**40, (length,)), torch.randn(length, 2).T:
        assert as_bytes(in_c.digest(tensor)) == as_bytes(by_torch.digest(tensor))


def test_only_memory_that_holds_the_values_is_read_in_place():
    plain, freed = torch.ones(4), torch.ones(8)[4:]
    freed.untyped_storage().resize_(0)
    assert addresses_of([plain], torch.float32) == [plain.data_ptr()]
    others = freed, plain[::2], plain.half(), plain.to("meta"), plain.to_sparse(), torch._neg_view(plain)
    for other in others:
        assert addresses_of([plain, other], torch.float32) is None


def test_pythons_state_is_read_anew_whenever_it_has_changed():
    def forget_gaussian():
        random.setstate((*random.getstate()[:2], None))

    for change in random.random, partial(random.gauss, 0, 1), forget_gaussian, partial(random.seed, 3):
        change()
        assert other_states(())[PYTHON] == digest(peek(PYTHON_GLOBAL))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", ["rows", "elements", "csr", "complex"])
def test_a_large_sparse_tensor_is_read_as_its_dense_form(form):
    rows = torch.tensor([[0, 7, CHUNK // 300, 7, 14_999]])  # one twice, and one in two pieces
    values = torch.randn(5, 300, dtype=torch.cfloat if form == "complex" else None)
    sparse = torch.sparse_coo_tensor(rows, values, (15_000, 300))
    dense = sparse.to_dense()
    found = readable({"elements": dense.to_sparse, "csr": dense.to_sparse_csr}.get(form, lambda: sparse)())
    expected = readable(dense).flatten()
    assert found.is_sparse and torch.cat(list(pieces_of(found))).equal(expected)
    assert first_elements(found, 1024).equal(expected[:1024])


def test_the_first_elements_are_in_their_order_whatever_the_strides():
    tensor = torch.randn(7, 5).T
    for length in 1, 7, 8, 99:
        assert first_elements(tensor, length).equal(tensor.flatten()[:length])


def test_sparse_gradients_and_batches_are_never_made_dense(tmp_path):
    class Graph(nn.Embedding):
        def forward(self, edges):
            return super().forward(edges._indices()[1]) * edges._values()[:, None]

    def recorded(name, gain=1.0, node=3):
        torch.manual_seed(0)
        model = Graph(nodes, 64, sparse=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        with rngparity.record(tmp_path / name), torch.profiler.profile(profile_memory=True) as profile:
            for step in range(2):
                ends = [[0, 1], [nodes - 1, node if step else 3]]
                edges = torch.sparse_coo_tensor(ends, [1.0, 2.0], (nodes, nodes), check_invariants=True)
                optimizer.zero_grad()
                model(edges).square().sum().backward()
                model.weight.grad._values()[0] *= gain if step else 1
                optimizer.step()
        assert max(event.cpu_memory_usage for event in profile.events()) < model.weight.nbytes / 2
        return tmp_path / name

    nodes = 3 * CHUNK // 64
    first = recorded("first")
    assert verdict(first, recorded("gradient", gain=1.01)) == ("values", 1)
    assert verdict(first, recorded("edge", node=4)) == ("data", 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("view", [lambda whole: whole, lambda whole: whole[4:], lambda whole: whole[1::2]])
def test_a_storage_that_was_shrunk_is_not_read(view, dtype):
    whole = torch.ones(8, dtype=dtype)
    tensor = view(whole)
    assert readable(tensor) is tensor
    for elements in 7, 0:
        whole.untyped_storage().resize_(elements * dtype.itemsize)
        is_read = addresses_of([tensor], dtype) is not None or readable(tensor) is not None
        assert not is_read  # pytest would print the tensor, and so read it


def test_a_negated_view_is_recorded_as_its_values(tmp_path):
    view = torch.randn(9, dtype=torch.cdouble).conj().imag
    for name, batch in ("a", view), ("b", view.clone()):
        with rngparity.record(tmp_path / name), rngparity.mark_step(batch=batch) as keep:
            keep(batch)
    assert verdict(tmp_path / "a", tmp_path / "b") == ("identical", None)


def test_a_graphs_learned_edges_are_read_in_one_piece(tmp_path):
    def edges(node=3, weight=2.0):
        ends = [[0, nodes - 1], [1, node]]
        return torch.sparse_coo_tensor(ends, [1.0, weight], (nodes, nodes), check_invariants=True)

    def recorded(name, **changes):
        unused = nn.Parameter(edges())
        with rngparity.record(tmp_path / name):
            torch.optim.SGD([unused], 0.1).step()
            with rngparity.mark_step() as keep:
                keep(edges(**changes))
        return tmp_path / name

    nodes = 10**6
    assert len(list(islice(pieces_of(edges()), 2))) == 1
    first = recorded("first")
    assert verdict(first, recorded("same")) == ("identical", None)
    assert verdict(first, recorded("moved", node=4)) == ("values", 1)
    assert verdict(first, recorded("heavier", weight=2.01)) == ("values", 1)
