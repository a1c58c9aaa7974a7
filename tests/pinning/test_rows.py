"""`keyed(..., rows=...)`: each part of a batch gets the whole batch's numbers, or a `PinError`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from rngparity import PinError, UsageError, keyed, pin, pin_backend, pin_info

pytestmark = pytest.mark.sampled

BATCH = 4
WEIGHT = nn.Parameter(torch.linspace(-1, 1, 16).view(4, 4))
executors = pytest.mark.parametrize("executor", ["eager", "aot_eager"])


def batch():
    """Every size is the batch's, so none can tell where the rows are."""
    return torch.rand(BATCH, 4, 4, generator=torch.Generator().manual_seed(0)) + 1


def in_parts(fast, x, size, dim=0, **options):
    results, gradients = [], []
    for start in range(0, x.shape[dim], size):
        part = x.narrow(dim, start, size).clone().requires_grad_()
        rows = None if size == x.shape[dim] else (start, start + size, x.shape[dim])
        with keyed(1, 2, rows=rows, batch_dim=dim, **options):
            results.append(fast(part))
        gradients += torch.autograd.grad(results[-1].sin().sum(), part, materialize_grads=True)
    return torch.cat(results, dim), torch.cat(gradients, dim)


def agrees(fn, executor, sizes=(2, 1), dim=0):
    expected, fast = in_parts(pin(fn, "eager", "philox"), batch(), BATCH, dim), pin(fn, executor, "philox")
    for size in sizes:
        torch.testing.assert_close(in_parts(fast, batch(), size, dim), expected)
    assert bool(pin_info(fast).graphs) == (executor != "eager")


def layouts(x):
    b, t, d = x.shape
    x = F.dropout(x)
    x = F.dropout(x.transpose(0, 1)).transpose(0, 1)
    x = F.dropout(x.permute(2, 1, 0)).permute(2, 1, 0)
    x = F.dropout(F.linear(x.reshape(-1, d), WEIGHT)).view(b, t, d)
    x = F.dropout(x.transpose(0, 1).reshape(t * b, d)).view(t, b, d).transpose(0, 1)
    return F.dropout(x.flatten()).view_as(x)


def sizes_and_shared_draws(x):
    kept = x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(0.7)
    x = x * kept + torch.randn(x.shape) + torch.rand(4, x.size(0)).T[..., None]
    x = x @ F.dropout(WEIGHT) + torch.rand(4, 1) + torch.rand(1, 4, 4) * torch.rand(())
    token = F.dropout(WEIGHT[None, :1].expand(x.shape[0], -1, -1))
    return F.dropout1d(torch.cat([token, x], 1))[:, 1:]


def two_views_and_picks(x):
    first, second = F.dropout(torch.cat([x, x])).chunk(2)
    repeated = F.dropout(x.repeat_interleave(2, 0)).view(x.shape[0], 2, 4, 4).sum(1)
    last = F.dropout(x[torch.arange(x.shape[0]), x[:, :, 0].argmax(1)])
    shuffled = x.gather(1, torch.rand(x.shape[:2]).argsort(1)[..., None].expand_as(x))
    return first * second + repeated + last[:, None] + F.dropout(shuffled)


def other_distributions(x):
    chosen = torch.multinomial(x[:, 0], 2) + torch.multinomial(x[:, 1], 2, True)
    wide = torch.randint_like(x, 2**40, dtype=torch.int64) % 7
    return x * torch._standard_gamma(x.detach()) + chosen.sum(1)[:, None, None] + wide


def recomputed(x):
    return checkpoint(
        lambda x: F.dropout(x.transpose(0, 2)).sin(), F.dropout(x), use_reentrant=False
    ).permute(2, 1, 0)


def layer_drop(x):
    for _ in range(8):
        if torch.rand(1) < 0.6:
            x = x + layer(x.transpose(0, 1)).transpose(0, 1)
    return x


def layer(x):
    return F.dropout(F.linear(x, WEIGHT))


@executors
@pytest.mark.parametrize(
    "fn", [layouts, sizes_and_shared_draws, two_views_and_picks, other_distributions, recomputed, layer_drop]
)
def test_parts_get_the_numbers_of_the_whole(fn, executor):
    agrees(fn, executor)


@executors
def test_a_draw_that_takes_only_a_size_from_the_rows(executor):
    fast = pin(lambda x: torch.rand(3, x.shape[0]), executor, "philox")
    with keyed(0):
        whole = fast(batch())
    with keyed(0, rows=(3, 4, 4)):
        assert torch.equal(fast(batch()[3:]), whole[:, 3:])


def test_under_inductor():
    agrees(layouts, "inductor", sizes=(1,))


@executors
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_transformer_layer(executor, batch_first):
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.3, batch_first=batch_first)
    agrees(layer, executor, sizes=(1,), dim=0 if batch_first else 1)


def test_without_rows_the_parts_share_their_masks():
    fast, x = pin(layouts, "eager", "philox"), batch()
    with keyed(1, 2):
        second_half = fast(x[2:])
    assert not torch.equal(second_half, in_parts(fast, x, BATCH)[0][2:])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_pinned_blocks_that_are_recomputed(use_reentrant):
    def gradient(start, stop):
        x, block = batch()[start:stop].requires_grad_(), pin(layouts, "eager", "philox")
        inside = pin(lambda x: checkpoint(layouts, x, use_reentrant=use_reentrant), "eager", "philox")
        with keyed(5, rows=(start, stop, BATCH)):
            y = inside(checkpoint(block, x, use_reentrant=use_reentrant) + x)
        (y + x).square().sum().backward()
        return x.grad

    torch.testing.assert_close(gradient(1, 3), gradient(0, BATCH)[1:3])


@executors
def test_a_step_that_enters_the_block_itself(executor):
    class Model(nn.Module):
        def forward(self, x):
            return F.dropout(x)

        def training_step(self, x, rows):
            with keyed(5, rows=rows):
                return self(x)

    fast = pin(Model(), executor, "philox")
    assert torch.equal(fast.training_step(batch()[2:], (2, 4, 4)), fast.training_step(batch(), None)[2:])


def test_an_inner_block_keeps_the_rows():
    def fn(x):
        with keyed(9):
            return F.dropout(x)

    agrees(fn, "eager")


@pytest.mark.parametrize("batch_dim", [(0, 1, None), {"steps": 1, "mask": None}, {1: -2, 2: None}])
def test_a_dimension_for_each_argument(batch_dim):
    fast = pin(lambda x, steps, mask: [F.dropout(each) for each in (x, steps, mask)], "eager", "philox")
    with keyed(0):
        x, steps, mask = fast(batch(), batch(), batch())
    with keyed(0, rows=(2, 4, 4), batch_dim=batch_dim):
        part = fast(batch()[2:], batch()[:, 2:], mask=batch())
    torch.testing.assert_close(part, [x[2:], steps[:, 2:], mask])


def flipped(x):
    return F.dropout(x.flip(0)).flip(0)


def sorted_by_length(x):
    order = x[:, 0, 0].argsort()
    return F.dropout(torch.zeros(x.shape) + x[order])


def noise_for_sorted_rows(x):
    return torch.rand(x.shape) * x[x[:, 0, 0].argsort()]


def mixup(x):
    return x + x[torch.randperm(x.shape[0])]


def row_by_row(x):
    return torch.stack([F.dropout(row) for row in x])


def one_draw_for_each_row(x):
    return x * torch.stack([torch.rand(4, 4) for _ in range(x.shape[0])])


def similarities(x):
    return F.dropout(x[:, 0] @ x[:, 0].T)


def routed_tokens(x):
    return F.dropout(x[x[..., 0] > 1.2])


def merged_sizes(x):
    return torch.rand(x.shape[0] * 4, 4).view_as(x) * x


def across_a_graph_break(x):
    rows = len(x)
    torch._dynamo.graph_break()
    return torch.rand(rows, 3)


def as_a_plain_number(x):
    rows = int(x.shape[0])
    torch._dynamo.graph_break()
    return torch.rand(rows, 3)


def noise_in_a_loop(x):
    return torch.stack([row + torch.rand(7).sum() for row in x])


def a_span_for_each_sample(x):
    x = x.clone()
    for row in range(x.shape[0]):
        x[row, torch.randint(4, ())] = 0
    return x


def a_coin_for_each_sample(x):
    return torch.stack([x[row] if torch.rand(()) < 0.5 else -x[row] for row in range(x.shape[0])])


def noise_for_picked_rows(x):
    picked = x[x[..., 0] > 1.2]
    return picked[:, :3] + torch.randn(3 * (picked.shape[0] > 0))


def picked_backwards(x):
    return F.dropout(x[torch.arange(x.shape[0] - 1, -1, -1)])


def dealt_to_the_rows(x):
    return torch.multinomial(torch.ones(7), x.shape[0], replacement=False)


def mapped(x):
    return F.dropout(torch.vmap(torch.sin, out_dims=1)(x))


@executors
@pytest.mark.parametrize("rows", [2, 1])
@pytest.mark.parametrize(
    "fn",
    [
        *(flipped, sorted_by_length, noise_for_sorted_rows, mixup, row_by_row, one_draw_for_each_row),
        *(similarities, routed_tokens, merged_sizes, across_a_graph_break, as_a_plain_number, mapped),
        *(noise_in_a_loop, a_span_for_each_sample, a_coin_for_each_sample, noise_for_picked_rows),
        *(picked_backwards, dealt_to_the_rows),
    ],
)
def test_what_cannot_be_followed_is_refused_with_its_line(fn, rows, executor):
    fast = pin(fn, executor, "philox")
    for _ in range(2):  # the second call compiles nothing
        with pytest.raises(PinError, match=r"test_rows.py:\d+"), keyed(0, rows=(1, 1 + rows, 4)):
            fast(batch()[:rows])


@executors
def test_a_size_that_only_matches_is_refused_once_it_meets_the_rows(executor):
    with (
        pytest.raises(PinError, match=r"test_rows.py.*(used for each row|just this number)"),
        keyed(0, rows=(0, 2, 4)),
    ):
        pin(lambda x: x * torch.rand(2, 1, 1), executor, "philox")(batch()[:2])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.distributions.Categorical(torch.ones(7)).sample((x.shape[0],)),
        lambda x: torch.rand(x.shape.numel()).view(x.shape),
        lambda x: torch.rand(*torch.tensor(x.shape).tolist()),
        lambda x: torch.rand(max(1, x.shape[0])),
        lambda x: x.clone().masked_scatter_(x > 1.5, torch.rand(int((x > 1.5).sum()))),
    ],
)
def test_a_size_that_python_has_made_plain_is_refused_even_for_one_row(fn):
    with pytest.raises(PinError, match=r"test_rows.py:\d+"), keyed(0, rows=(1, 2, 4)):
        pin(fn, "eager", "philox")(batch()[:1])


def test_the_number_of_rows_as_an_argument_is_refused():
    with pytest.raises(PinError, match="an int argument"), keyed(0, rows=(1, 2, 4)):
        pin(lambda x, rows: x + torch.rand(rows, 4, 4), "eager", "philox")(batch()[:1], 1)


def test_a_size_is_followed_through_rounding():
    agrees(lambda x: x + torch.rand(math.ceil(abs(-x.shape[0])), 1, 1), "eager")


def test_a_backend_alone_cannot_follow_rows():
    fast = torch.compile(layer, backend=pin_backend("eager", "philox"), fullgraph=True)
    with pytest.raises(PinError, match="followed only from the arguments"), keyed(0, rows=(0, 2, 4)):
        fast(batch()[:2])


def test_arguments_that_do_not_fit_the_rows():
    fast = pin(layer, "eager", "philox")
    with (
        pytest.raises(PinError, match=r"argument 'x' has a tensor of shape \(4, 4, 4\)"),
        keyed(0, rows=(0, 2, 4)),
    ):
        fast(batch())
    with pytest.raises(PinError, match="batch_dim names 'y'"), keyed(0, rows=(0, 2, 4), batch_dim={"y": 1}):
        fast(batch()[:2])


@pytest.mark.parametrize(
    "options",
    [
        *({"rows": rows} for rows in [(0, 2), (2, 2, 4), (0, 5, 4), (-1, 2, 4), (0.0, 2, 4), "024", 4]),
        *({"rows": (0, 2, 4), "batch_dim": dim} for dim in ["x", 1.0, {"x": "y"}, True]),
    ],
)
def test_bad_rows(options):
    with pytest.raises(UsageError, match=list(options)[-1]):
        keyed(0, **options)
