"""What a pinned graph or trace names lives as long as it may run, and no longer."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from pinning_tools import assert_alike, needing, outcome, standard
from torch.utils.checkpoint import checkpoint

from rngparity import keyed, pin
from rngparity.pinning.common.sites import NAMED

pytestmark = pytest.mark.sampled

both_streams = pytest.mark.parametrize("streams", ["eager", "philox"])


def block(x):
    return F.dropout(x.sin(), 0.5).sin()


def program(x):
    return F.rrelu(-x, training=True) * checkpoint(block, x, use_reentrant=False)


def forget():
    torch._dynamo.reset()
    for _ in range(3):  # each may free what holds the next cycle
        gc.collect()


@both_streams
@pytest.mark.parametrize("executor", needing("dynamo", "aot_eager", "thunder", "thunderfx"))
def test_backward_may_outlive_the_pinned_function(executor, streams):
    def once(x):
        result = pin(program, executor, streams)(x)
        forget()
        return result

    expected = outcome(standard(program, streams), (torch.ones(3, 5),), grad=True)
    assert_alike(outcome(once, (torch.ones(3, 5),), grad=True), expected)


@pytest.mark.parametrize("executor", needing("aot_eager", "thunder"))
def test_sites_and_layouts_go_with_the_pinned_function(executor):
    before = set(NAMED)
    pinned = pin(program, executor)
    pinned(torch.ones(3, 5))
    gc.collect()
    pinned(torch.ones(5, 3).t())
    assert set(NAMED) - before
    del pinned
    forget()
    assert not set(NAMED) - before


@pytest.mark.parametrize(("streams", "rows"), [("eager", None), ("philox", None), ("philox", (0, 4, 8))])
@pytest.mark.parametrize("executor", ["eager", "aot_eager"])
def test_a_calls_tensors_are_freed_without_the_garbage_collector(executor, streams, rows):
    fast, x = pin(block, executor, streams), torch.ones(4, 8)
    with keyed(0, rows=rows) if rows else nullcontext():
        fast(x)
        gc.disable()
        try:
            x = x.clone()
            tensors = weakref.ref(x), weakref.ref(fast(x))
            del x
            assert [each() for each in tensors] == [None, None]
        finally:
            gc.enable()
