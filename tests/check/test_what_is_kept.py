"""What a check keeps between runs goes to disk and comes back unchanged, and changes no verdict."""

import errno
import gc
import os
import tempfile

import pytest
import torch
from torch import nn

import rngparity
from rngparity.compare.distance import identical_in
from rngparity.core import scratch, shelf
from rngparity.core.scratch import ScratchError
from rngparity.core.shelf import Shelf, Shelved
from rngparity.diagnosis.schedules import are_twins, same_stream
from rngparity.running.saved_memory import SavedMemory

WIDTH = 300  # a square of floats is more than one chunk of the file, and no whole number of them


@pytest.fixture(autouse=True)
def on_disk(monkeypatch):
    monkeypatch.setattr(shelf, "IN_MEMORY", 0)


def square():
    return torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3))


@pytest.mark.parametrize(
    "make",
    [
        square,
        lambda: square().T[3:, ::2],
        lambda: square().bfloat16(),
        lambda: square().to(torch.complex64).conj(),
        lambda: square() > 0,
        lambda: square().log(),
        lambda: square()[0].expand(5, WIDTH),
    ],
)
def test_a_tensor_comes_back_as_it_was(make):
    tensor = make()
    loaded = Shelved(make()).load()
    torch.testing.assert_close(loaded, tensor, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert loaded.storage_offset() == tensor.storage_offset()


@pytest.mark.parametrize("in_memory", [0, 2**30])
def test_a_copy_is_apart_from_its_original(monkeypatch, in_memory):
    monkeypatch.setattr(shelf, "IN_MEMORY", in_memory)
    tensor = square()
    kept = Shelved.copy_of(tensor)
    tensor.zero_()
    assert kept.load().equal(square()) and tensor.untyped_storage().resizable()


@pytest.mark.parametrize("position", [0, 1, 2**16 - 1, 2**16, WIDTH**2 - 1])
def test_tensors_that_differ_in_one_bit_are_not_taken_for_copies(position):
    changed = square()
    changed.view(-1).view(torch.int32)[position] ^= 1
    first, same, other = (Shelf.of([("x", tensor)]) for tensor in (square(), square(), changed))
    assert first.shares("x", same) and not first.shares("x", other)
    assert first["x"].equal(square()) and other["x"].equal(changed)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda x: x.T.contiguous().T, True),
        (lambda x: x.double(), True),
        (lambda x: x.where(x > 0, -x), True),  # its zeros and NaNs get another sign
        (lambda x: x.T, False),
        (lambda x: x.flatten(), False),
        (lambda x: torch.cat([x[:-1], x[-1:] + 1]), False),
    ],
)
def test_shelved_values_are_identical_when_their_elements_are(change, expected):
    tensor = square().relu().log().neg().sqrt().nan_to_num(torch.nan, 0)
    first, second = (Shelf.of([("x", each)]) for each in (tensor, change(tensor.clone())))
    assert identical_in(first, second, "x") is expected


def test_the_same_bytes_in_another_form_are_no_copy():
    first, *others = (Shelf.of([("x", t)]) for t in (square(), square().T, square().view(torch.int32)))
    assert not any(first.shares("x", other) for other in others)


def test_a_place_in_the_file_is_reused_only_once_it_is_free(monkeypatch):
    offsets, write = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: offsets.append(at) or write(file, data, at))
    first, twin = Shelved(square()), Shelved(square())
    del first
    for n in range(1, 5):
        assert Shelved(square() + n).load().equal(square() + n)
    assert twin.load().equal(square()) and len(offsets) == 5 and len(set(offsets)) == 2


@pytest.mark.parametrize("in_memory", [0, 2**30])
def test_one_changed_element_of_saved_memory_is_seen_and_undone(monkeypatch, in_memory):
    monkeypatch.setattr(shelf, "IN_MEMORY", in_memory)
    tensor = torch.zeros(2**22 + 3)  # more than one piece
    memory = SavedMemory(tensor)
    for position in 0, -1:
        assert not memory.is_written
        tensor.data[position] = -0.0
        assert memory.is_written
        memory.put_back()
    assert not tensor.signbit().any() and tensor._version == 0


def test_memory_that_a_program_has_freed_is_put_back():
    tensor = square()
    memory = SavedMemory(tensor)
    tensor.untyped_storage().resize_(0)
    assert memory.is_written
    memory.put_back()
    assert tensor.equal(square())


def off_by_one_element(where):
    def compile(fn):
        def program(x):
            shift = torch.zeros(WIDTH, WIDTH)
            shift[-1, -2] = 0.01
            if where == "output":
                return compiled(x) + shift
            x = x.view_as(x)
            if x.requires_grad:
                x.register_hook(lambda gradient: gradient + shift)
            return compiled(x)

        compiled = torch.compile(fn, backend="aot_eager")
        return program

    return rngparity.Executor("faulty", compile)


def test_a_check_on_disk_reports_what_one_in_memory_does(monkeypatch):
    def outcomes():
        report = rngparity.check(
            model(), square(), executors=["aot_eager"], properties=["backward", "values"]
        )
        assert report.ok, report
        return report.executors["aot_eager"].outcomes

    on_disk = outcomes()
    monkeypatch.setattr(shelf, "IN_MEMORY", 2**30)
    monkeypatch.setattr(os, "pwrite", None)
    assert on_disk == outcomes()


@pytest.mark.parametrize("where", ["output", "gradient"])
def test_one_wrong_element_is_found_on_disk(where):
    executors = [off_by_one_element(where)]
    report = rngparity.check(model(), square(), executors=executors, properties=["values"], try_mends=False)
    (finding,) = report.findings
    assert finding.details[0].startswith(where) and "1 of 90,000 elements differ" in finding.details[0]


@pytest.mark.parametrize("writes", [0, 1, 8])
def test_a_full_disk_is_named_and_is_no_pass(monkeypatch, writes):
    allowed, write = iter(range(writes)), os.pwrite

    def filling(*arguments):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    monkeypatch.setattr(os, "pwrite", filling)
    checked = model()
    try:
        report = rngparity.check(checked, square(), executors=["aot_eager"], properties=["values"])
    except ScratchError as error:
        message = str(error)
    else:
        assert not report.ok and not report.findings
        (message,) = report.executors["aot_eager"].outcomes["values"].harness_bugs
    assert "No space left" in message and "TMPDIR" in message and tempfile.gettempdir() in message
    assert checked[0].weight.equal(model()[0].weight) and checked[0].weight.grad is None


SAME = rngparity.Executor("same", lambda fn: fn, matches_eager=True)


def values_of(fn, *args):
    return rngparity.check(fn, (square(), *args), executors=[SAME], properties=["values"])


def test_the_file_is_gone_when_a_check_returns():
    gc.collect()
    gc.disable()  # it may be long before the collector runs
    try:
        properties = ["values", "backward", "eager"]
        executors = [SAME, rngparity.Executor("scaling", lambda fn: lambda x: fn(x) * 1.1)]
        report = rngparity.check(
            model(), square(), executors=executors, properties=properties, try_mends=False
        )
        assert report.findings and not scratch._files
    finally:
        gc.enable()


def test_a_scalar_argument_can_be_varied():
    assert (report := values_of(torch.mul, torch.tensor(0.3))).ok, report


@pytest.mark.parametrize("spoil", [lambda own: own * 5, lambda own: own[:1], lambda own: None, len])
def test_a_result_of_another_form_is_the_executors_fault(spoil):
    executors = [rngparity.Executor("long", lambda fn: lambda x: spoil(fn(x)))]
    report = rngparity.check(
        lambda x: (torch.rand_like(x), torch.randn_like(x)),
        torch.ones(200),
        executors=executors,
        properties=["outputs"],
        try_mends=False,
    )
    assert not report.ok and not report.executors["long"].outcomes["outputs"].harness_bugs


def test_a_parameter_that_is_given_another_shape_has_a_float64_reference():
    weight = nn.Parameter(square())

    def halving(x):
        weight.data = weight.data[: WIDTH // 2]
        return x @ weight.T

    assert (report := values_of(halving)).ok, report
    assert weight.equal(square())


def test_a_parameter_may_be_frozen_by_the_call():
    layer = model()[0]

    def freezing(x):
        layer.bias.requires_grad_(False)
        return layer(x)

    assert (report := values_of(freezing)).ok, report
    assert layer.bias.requires_grad


def test_a_tensor_first_written_in_inference_mode_is_put_back():
    total = square()

    def counting(x):
        with torch.inference_mode():
            total.add_(1)
        return x + total

    assert (report := values_of(counting)).ok, report
    assert total.equal(square())


def test_a_float8_output_can_be_judged():
    assert (report := values_of(lambda x: x.detach().to(torch.float8_e4m3fn))).ok, report


@pytest.mark.parametrize("size", [8, WIDTH])
def test_complex_streams_are_compared_in_both_parts(size):
    real, imaginary, other = square()[:3, :size]
    stream = torch.complex(real, imaginary)
    for same in same_stream, are_twins:
        assert same(stream, stream.to(torch.complex128) * (1 + 1e-7))
        assert not same(stream, torch.complex(real, other))
        assert not same(stream, stream.conj()) and not same(stream, real)
    assert not are_twins(*torch.full((2, size), 0.5 + 0.25j))
