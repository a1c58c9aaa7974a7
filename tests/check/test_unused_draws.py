"""A draw whose result is unused still takes numbers, wherever an executor chooses to make it."""

import pytest
import torch

import rngparity

SIZES = (40, 17, 70, 150, 310, 630)


def draws(x):
    made = [torch.rand(size) for size in SIZES]
    return x + made[1]


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        ((0, 2, 3, 4, 5, 1), "reordered"),
        ((0, 4, 1, 2, 3, 5), "reordered"),
        ((1, 0, 2, 3, 4, 5), "reordered"),
        ((1, 0, 3), "reordered"),
        ((1, 2, 3, 4, 5), "dropped"),
        ((1,), "dropped"),
    ],
)
def test_an_unused_draw_that_moves_is_told_from_one_that_is_dropped(order, cause):
    def rescheduling(module, _):
        nodes = module.graph.find_nodes(op="call_function", target=torch.rand)
        first = module.graph.find_nodes(op="placeholder")[-1]
        for index in reversed(order):
            first.append(nodes[index])
        for index in set(range(len(nodes))) - set(order):
            module.graph.erase_node(nodes[index])
        module.recompile()
        return module

    executor = rngparity.Executor(
        "moved", lambda fn: torch.compile(fn, backend=rescheduling), matches_eager=True
    )
    report = rngparity.check(
        draws, torch.ones(17), executors=[executor], properties=["eager"], try_mends=False
    )
    assert {finding.cause for finding in report.findings} == {cause}
