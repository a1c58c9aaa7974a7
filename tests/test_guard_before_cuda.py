"""Whenever CUDA starts, a program must see what it would have seen had CUDA been running all along.

torch's own deferred-call machinery runs here, over two CPU generators that stand in for devices.
"""

import functools
from contextlib import ExitStack, contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rngparity import guard


@contextmanager
def two_unstarted_devices():
    devices = (torch.Generator().manual_seed(100), torch.Generator().manual_seed(101))
    with pytest.MonkeyPatch.context() as patch:
        start = functools.partial(setattr, torch.cuda, "default_generators", devices)
        patch.setattr(torch._C, "_cuda_init", start, raising=False)
        patch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 2, raising=False)
        patch.setattr(torch.cuda.random, "device_count", lambda: 2)
        patch.setattr(torch.cuda.random, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "_cudart", object())
        patch.setattr(torch.cuda, "default_generators", ())
        patch.setattr(torch.cuda, "_initialized", False)
        patch.setattr(torch.cuda, "_queued_calls", [])
        patch.setattr(torch.cuda, "_lazy_seed_tracker", type(torch.cuda._lazy_seed_tracker)())
        yield


def draw():
    torch.cuda.init()
    return [torch.rand(1, generator=device).item() for device in torch.cuda.default_generators]


def run(steps, *, start_first):
    numbers, blocks = [], []
    with two_unstarted_devices(), ExitStack() as cleanup:
        if start_first:
            torch.cuda.init()
        for step, value in steps:
            if step == "enter":
                block = cleanup.enter_context(ExitStack())
                blocks.append((block, block.enter_context(guard(value))))
            elif step == "leave" and blocks:
                blocks.pop()[0].close()
            elif step == "rewind" and blocks:
                blocks[value % len(blocks)][1].rewind()
            elif step == "seed all":
                torch.cuda.manual_seed_all(value)
            elif step == "seed one":
                torch.cuda.manual_seed(value)
        numbers.append(draw())
        for block, entered in reversed(blocks):
            entered.rewind()
            numbers.append(draw())
            block.close()
            numbers.append(draw())
    return numbers


STEP = st.one_of(
    st.tuples(st.just("enter"), st.none() | st.integers(0, 9)),
    st.tuples(st.sampled_from(["leave", "rewind", "seed all", "seed one"]), st.integers(10, 19)),
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(STEP, min_size=3, max_size=14))
def test_a_late_start_looks_like_an_early_one(steps):
    assert run(steps, start_first=False) == run(steps, start_first=True)


def test_every_device_is_seeded_and_restored():
    def first_draw(seed):
        return torch.rand(1, generator=torch.Generator().manual_seed(seed)).item()

    with two_unstarted_devices():
        with guard(1):
            assert draw() == [first_draw(1)] * 2
        assert draw() == [first_draw(100), first_draw(101)]


@pytest.mark.parametrize("seed", [1, None])
def test_the_queue_does_not_grow(seed):
    with two_unstarted_devices():
        torch.cuda.manual_seed_all(7)
        tracker = torch.cuda._lazy_seed_tracker
        lengths = set()
        for _ in range(3):
            with guard(seed) as g:
                for _ in range(5):
                    with guard(2):
                        torch.cuda.manual_seed_all(3)
                    torch.cuda.set_rng_state(torch.get_rng_state())
                    g.rewind()
                    lengths.add(len(torch.cuda._queued_calls))
        assert len(lengths) == 1
        assert torch.cuda._queued_calls == []
        assert torch.cuda._lazy_seed_tracker is tracker


def test_another_librarys_deferred_call_still_runs_but_its_seeding_does_not_leak():
    ran = []
    with two_unstarted_devices():
        expected = draw()
    with two_unstarted_devices():
        with guard(1) as g, guard(2):
            torch.cuda._lazy_call(lambda: ran.append(torch.cuda.default_generators[0].manual_seed(9)))
            g.rewind()
        assert draw() == expected
    assert len(ran) == 1


def test_a_block_survives_cuda_failing_to_start(monkeypatch):
    def no_driver():
        raise RuntimeError("no driver")

    with two_unstarted_devices(), monkeypatch.context() as patch:
        patch.setattr(torch._C, "_cuda_init", no_driver)
        with pytest.raises(RuntimeError, match="no driver"), guard(1):
            draw()
        assert torch.cuda._queued_calls == []
