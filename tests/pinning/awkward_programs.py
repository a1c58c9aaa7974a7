"""Programs of the kinds that are hard to pin. `thunder` is False where thunder.jit cannot trace one."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from known_cases import grid, ramp
from torch.utils.checkpoint import checkpoint

import rngparity


class Awkward(NamedTuple):
    fn: object
    inputs: object
    thunder: bool
    philox: bool


PROGRAMS = {}


def program(inputs=grid, thunder=True, philox=True):
    def add(fn):
        PROGRAMS[fn.__name__] = Awkward(fn, inputs, thunder, philox)
        return fn

    return add


def images():
    return (ramp(2, 3, 4, 6).contiguous(memory_format=torch.channels_last),)


def heads():
    return tuple(ramp(2, 2, 8, 16, lo=-1.0, hi=high).transpose(1, 2) for high in (1.0, 2.0, 3.0))


@program()
def unused_and_reordered(x):
    torch.rand_like(x)
    late, twin, other = torch.rand_like(x), torch.randn_like(x), torch.randn_like(x)
    y = F.dropout(x, 0.3) * twin - other + late
    torch.randint(0, 5, (3,), device=x.device)
    return y


@program(thunder=False)
def fills(x):
    def empty():
        return torch.empty_like(x.t())

    return (
        empty().normal_(1, 2) * x.t(),
        empty().uniform_(-0.3, 0.7),
        empty().exponential_(2),
        empty().log_normal_(0, 0.5),
        empty().geometric_(0.3),
        empty().cauchy_().clamp(-3, 3),
        empty().bernoulli_(0.3),
        empty().bernoulli_(x.t().detach() / 2),
        empty().random_(2, 9),
        x.new_empty(9, dtype=torch.int64).random_(),
        x.detach().clone()[:, 1::2].normal_(),
    )


@program(thunder=False)
def computed_normals(x):
    return torch.normal(x, x), torch.normal(1.0, x), torch.normal(x.t(), 2.0), torch.normal(0.0, 1.0, (3, 4))


@program(thunder=False, philox=False)
def rejection_samplers(x):
    return (
        torch.poisson(x.detach() * 4),
        torch.distributions.Gamma(x, 1.0, validate_args=False).rsample(),
        torch.binomial(x.detach().round() * 5, x.detach() / 2),
        torch.distributions.Dirichlet(x, validate_args=False).rsample(),
        torch.randn(3, dtype=torch.complex64),
    )


@program()
def choices(x):
    coins = torch.bernoulli(x.t() / 2)
    return torch.multinomial(x, 3), x.t().multinomial(20, True), coins, torch.randint_like(x, 3, 7)


@program(images)
def channels_last(x):
    y = F.conv2d(x, torch.ones(3, 3, 1, 1, device=x.device)).relu()
    dropouts = F.dropout(y, 0.3), F.dropout2d(y, 0.5), F.alpha_dropout(y, 0.2, True)
    return dropouts, torch.randn_like(y * 2), torch.rand_like(torch.zeros_like(y))


@program()
def strided(x):
    return F.dropout(x[:, ::2].t(), 0.3), torch.randn_like(x[0].expand(5, 12)), F.dropout(x.t() + 1, 0.5)


@program(thunder=False)
def in_place(x):
    y, z = x.t() * 2, x - 1.5
    F.dropout(y, 0.3, inplace=True)
    F.rrelu(z, training=True, inplace=True)
    return y + torch.rand_like(y), z


@torch.compiler.disable
def _uncompiled(y):
    return torch.rand_like(y)


@program(thunder=False)
def graph_breaks(x):
    y = F.dropout(x.t() * 2, 0.3)
    torch._dynamo.graph_break()
    torch.rand(3)
    if y.sum() > 0:
        y = y + torch.randn_like(y)
    return y * _uncompiled(y) * torch.rand_like(y)


def block(t):
    return F.dropout(t.sin(), 0.5).sin() * torch.rand_like(t)


def _outer_block(t):
    return checkpoint(block, t, use_reentrant=False).cos() * torch.rand_like(t)


def _broken_block(t):
    t = block(t)
    torch._dynamo.graph_break()
    return block(t + 1)


@program()
def checkpoints(x):
    y = checkpoint(block, x * torch.rand_like(x), use_reentrant=False)
    return F.dropout(checkpoint(_outer_block, y + x, use_reentrant=False), 0.2)


@program(thunder=False)
def awkward_checkpoints(x):
    y = checkpoint(block, x * torch.rand_like(x), use_reentrant=True)
    return F.dropout(checkpoint(_broken_block, y + x, use_reentrant=False), 0.2)


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        noise = torch.rand_like(x)
        ctx.save_for_backward(noise)
        return x * noise

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@program()
def autograd_function(x):
    return Noisy.apply(x * torch.rand_like(x)) + torch.rand_like(x)


@program(heads)
def attention(q, k, v):
    mask = torch.ones(2, 2, dtype=torch.bool, device=q.device).tril()
    causal = F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True)
    return causal, F.scaled_dot_product_attention(q, k, v), F.scaled_dot_product_attention(q, k, v, mask, 0.2)


@program()
def half_types(x):
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        y = F.linear(x.detach(), torch.ones(4, 12, device=x.device))
        found = [F.dropout(y, 0.3) == 0, torch.rand_like(y)]
    for t in x.detach().half(), x.detach().double():
        found += [torch.rand_like(t), F.dropout(t, 0.3) == 0, rngparity.uniform_like(t, -1.0, 3.0)]
    return found


@program()
def without_grad_inside(x):
    with torch.no_grad():
        noise = F.dropout(x, 0.5) * torch.rand_like(x)
    return x * noise * torch.rand_like(x)


@program(thunder=False)
def initialisers(x):
    init = torch.nn.init
    return init.kaiming_uniform_(torch.empty(4, 4)), init.trunc_normal_(torch.empty(4, 4)), torch.rand_like(x)


@program(images)
def composites(x):
    pooled = F.fractional_max_pool2d(x, 2, output_size=(2, 3))
    return pooled, F.gumbel_softmax(x, hard=True), F.rrelu(x - 1.5, training=True)


@program()
def degenerate(x):
    idle = F.dropout(x, 0.0), F.dropout(x, 1.0), F.dropout(x[:0], 0.5), F.dropout(x, 0.5, training=False)
    return idle, torch.rand(0), torch.rand(()), x * torch.rand_like(x)


@program(thunder=False)
def per_sample_gradients(x):
    return torch.vmap(torch.func.grad(lambda t: (F.dropout(t, 0.5) ** 2).sum()), randomness="different")(x)


@program(thunder=False)
def rare_spellings(x):
    out = torch.empty(3, 4)
    torch.rand(3, 4, out=out)
    aten = torch.ops.aten.rand_like.default(x), torch.native_dropout(x, 0.3, True)
    wide = torch.randint(0, 2**62, (4,)), torch.randperm(9)
    return out, aten, wide, torch.rand(2, generator=torch.default_generator)
