"""Eager's numbers depend on how a tensor lies in memory, so a pinned draw must get eager's layout."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pinning_tools import assert_alike, needing, outcome, standard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import rngparity
from rngparity import Executor, PinError, pin
from rngparity.pinning.common import real_strides

pytestmark = [pytest.mark.sampled, pytest.mark.filterwarnings("error:eager's memory layout")]

X = torch.linspace(0.1, 9, 240).sin().view(2, 4, 5, 6)


def contiguous_outputs(graph, _):
    return lambda *args: list(map(torch.enable_grad()(torch.Tensor.contiguous), graph(*args)))


@pytest.mark.parametrize(
    "executor",
    [Executor("packing", partial(torch.compile, backend=contiguous_outputs)), *needing("thunderfx")],
)
def test_a_draw_after_a_graph_break_gets_eagers_layout(executor):
    def fn(x):
        y, filled = x.t().sin(), torch.empty_like(x.t())
        torch._dynamo.graph_break()
        return F.dropout(y, 0.5), filled.random_(2, 9)

    x = torch.linspace(0.1, 1, 24).view(4, 6)
    assert_alike(outcome(pin(fn, executor, "eager"), (x,), grad=True), outcome(fn, (x,), grad=True))


def normed(x):
    return F.batch_norm(x[0].transpose(1, 2), None, None, training=True)


def in_channels_last(op):
    return lambda x: op(x.contiguous(memory_format=torch.channels_last))


FAKES_STRAY = {
    "batch_norm": normed,
    "then pointwise": lambda x: normed(x).relu_() * 2,
    "checkpointed": lambda x: checkpoint(normed, x, use_reentrant=False),
    "logsigmoid": lambda x: F.logsigmoid(x.transpose(1, 2)),
    "roll": in_channels_last(lambda x: x.roll(1, 1)),
    "one channel": lambda x: F.conv2d(
        F.batch_norm(x[:, 0, :, :, None].permute(0, 3, 1, 2), None, None, training=True),
        x[0, :, None, :2, :2],
    ),
    "power": in_channels_last(lambda x: 2**x),
    "mT": lambda x: x.mT,
    "silu": lambda x: F.silu(x.transpose(1, 2)),
    "tril": lambda x: x.transpose(1, 2).tril(),
    "to": lambda x: (x.mT > 0).float().to(torch.float64).squeeze(),
    "avg_pool1d": lambda x: F.avg_pool1d(x[0].mT, 2),
    "sort": lambda x: x.transpose(1, 2).sort(1)[0],
}


@pytest.mark.parametrize("op", FAKES_STRAY.values(), ids=FAKES_STRAY)
@pytest.mark.parametrize("executor", needing("aot_eager", "thunder", slow=("inductor",)))
def test_a_draw_gets_the_layout_of_the_real_kernel_and_not_of_its_fake(executor, op):
    def whole(x):
        return F.dropout(op(x), 0.5)

    def broken(x):
        y = op(x)
        torch._dynamo.graph_break()
        return F.dropout(y, 0.5)

    for fn in [whole] if executor == "thunder" else [whole, broken]:
        assert_alike(outcome(pin(fn, executor, "eager"), (X,)), outcome(fn, (X,)))


def attended_by_the_math_kernel(x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3)


@pytest.mark.parametrize(
    "op",
    [
        attended_by_the_math_kernel,
        lambda x: torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x.transpose(1, 2)),
        torch.autocast("cpu")(lambda x: F.linear(normed(x), x[0, 0, :, :5])),
    ],
    ids=["sdpa_kernel", "vmap", "autocast"],
)
def test_a_layout_that_depends_on_a_context_of_the_graph(op):
    def fn(x):
        return F.dropout(op(x), 0.5)

    assert_alike(outcome(pin(fn, "aot_eager", "eager"), (X,)), outcome(fn, (X,)), 1e-2)


def test_an_output_that_is_laid_out_anew_keeps_its_gradient():
    def fn(x):
        with torch.enable_grad():
            y = x.t().sin()
            torch._dynamo.graph_break()
            return y * 2

    packing = Executor("packing", partial(torch.compile, backend=contiguous_outputs))
    x = torch.zeros(4, 6, requires_grad=True)
    with torch.no_grad():
        result = pin(fn, packing, "eager")(x)
    assert torch.autograd.grad(result.sum(), x)[0].eq(2).all()


def test_outputs_that_share_memory_keep_doing_so_and_warn_of_another_layout():
    def fn(x):
        y = x.t().sin()
        row = y[0]
        torch._dynamo.graph_break()
        row.zero_()
        return y

    def packed_with_its_view(graph, _):
        def run(*args):
            (y,) = (each.contiguous() for each in graph(*args) if each.dim() == 2)
            return [y if each.dim() == 2 else y[0] for each in graph(*args)]

        return run

    x = torch.linspace(0.1, 1, 24).view(4, 6)
    packing = Executor("packing", partial(torch.compile, backend=packed_with_its_view))
    with pytest.warns(UserWarning, match="another layout than eager's"):
        assert pin(fn, packing, "eager")(x).equal(fn(x))


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


padded = in_channels_last(lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"))
ONLY_UNDER_DYNAMO = {
    "Function": lambda x: Sine.apply(normed(x)),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (padded(x),)),
    "transpose_": lambda x: padded(x).transpose_(2, 3),
    "rrelu": in_channels_last(partial(F.rrelu, training=True)),
    "max_pool1d": lambda x: F.max_pool1d(x[0].transpose(1, 2), 2),
    "reshape": lambda x: F.interpolate(padded(x[:1]).reshape(1, 4, 7, 8), scale_factor=2),
    "constant pad": lambda x: F.pad(
        x[:, :, 0, 0].contiguous().view(2, 1, 4, 1).transpose(1, 2), (1, 1, 1, 1)
    ),
    "with indices": lambda x: F.max_pool1d(x[0].transpose(1, 2), 2, return_indices=True)[0],
    "fft": lambda x: torch.fft.fft(x, dim=1).real,
}


@pytest.mark.parametrize("op", ONLY_UNDER_DYNAMO.values(), ids=ONLY_UNDER_DYNAMO)
def test_the_layout_is_followed_through(op):
    def fn(x):
        return F.dropout(op(x), 0.5)

    for grad in False, True:
        assert_alike(outcome(pin(fn, "aot_eager", "eager"), (X,), grad), outcome(fn, (X,), grad))


def test_a_layout_that_cannot_be_followed_warns_until_the_tensor_is_made_contiguous():
    def fn(x, prepare):
        return F.dropout(torch.vmap(torch.sin)(prepare(normed(x))), 0.5)

    with pytest.warns(UserWarning, match="cannot be followed through vmap"):
        pin(fn, "aot_eager", "eager")(X, lambda y: y)
    mended = partial(fn, prepare=lambda y: y.contiguous())
    assert_alike(outcome(pin(mended, "aot_eager", "eager"), (X,)), outcome(mended, (X,)))


@pytest.mark.needs("thunder")
def test_so_does_one_that_depends_on_gradients_under_thunder():
    with pytest.warns(UserWarning, match="cannot be followed through max_pool1d"):
        pin(lambda x: F.dropout(F.max_pool1d(x[0].mT, 2), 0.5), "thunder", "eager")(X)


@pytest.mark.needs("thunder")
def test_a_convolution_under_thunders_autocast():
    layers = torch.nn.Conv2d(4, 4, 3), torch.nn.Dropout(), torch.nn.Linear(4, 4), torch.nn.Dropout()
    model, x = torch.nn.Sequential(*layers), X.contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        assert_alike(outcome(pin(model, "thunder", "eager"), (x,)), outcome(model, (x,)), 3e-2)


@pytest.mark.parametrize("restride", ["t_()", "unsqueeze_(0)"])
def test_a_later_change_of_strides_in_place(restride):
    def fn(x):
        y = x[0, 0].sin()
        dropped = F.dropout(y, 0.5)
        return dropped, F.dropout(y.t_() if restride == "t_()" else y.unsqueeze_(0), 0.5)

    assert_alike(outcome(pin(fn, "aot_eager", "eager"), (X,)), outcome(fn, (X,)))


def test_a_pinned_block_gives_the_next_one_eagers_layout():
    packing = Executor("packing", partial(torch.compile, backend=contiguous_outputs))
    assert pin(padded, packing, "eager")(X).stride() == padded(X).stride()


def test_what_a_compiler_would_fuse_is_not_made_whole(monkeypatch):
    def fn(x):
        points = x.transpose(1, 2)
        return F.dropout((points[:, :, None] - points[:, None]).square().sum(-1).amax(-1), 0.5)

    sizes, zeros_like = [], real_strides._zeros_like
    monkeypatch.setattr(real_strides, "_zeros_like", lambda t: sizes.append(t.numel()) or zeros_like(t))
    assert_alike(outcome(pin(fn, "aot_eager", "eager"), (X[0],)), outcome(fn, (X[0],)))
    assert 0 < max(sizes) <= 2**4


@pytest.mark.parametrize("streams", ["eager", "philox"])
def test_sizes_that_depend_on_the_data(streams):
    def fn(x):
        rows = x.flatten(0, 2)
        return F.dropout(rows[rows[:, 0] > 0], 0.5) + x.new_ones(x.gt(0).sum().item() - 3).sum()

    pinned = pin(fn, rngparity.executor("aot_eager", fullgraph=True), streams)
    assert_alike(outcome(pinned, (X,)), outcome(standard(fn, streams), (X,)))


@torch._dynamo.config.patch(allow_rnn=True)
def test_an_rnn_whose_dropout_the_compiler_loses_is_refused():
    with pytest.raises(PinError, match="no dropout"):
        pin(torch.nn.GRU(6, 4, 2, dropout=0.5), "aot_eager", "eager")(X[0])
