"""The ways in which libraries recompute a function in backward, each called as `way(fn, x)`."""

from functools import partial

import torch
from torch.utils import checkpoint as torchs


class _Rerun(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fn, x, remember):
        ctx.fn, ctx.restore = fn, remember()
        ctx.save_for_backward(x)
        return fn(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.random.fork_rng(), torch.enable_grad():
            ctx.restore()
            y = ctx.fn(x)
        y.backward(grad)
        return None, x.grad, None


_rerun = _Rerun.apply  # bound before any pinned call, as libraries do


def restoring(fn, x):
    """DeepSpeed's checkpoint."""
    return _rerun(fn, x, lambda: partial(torch.set_rng_state, torch.get_rng_state()))


def restoring_cuda_alone(fn, x):
    return _rerun(fn, x, lambda: partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state()))


def reseeding(fn, x):
    """The Reformer of transformers."""

    def remember():
        torch.manual_seed(99)
        return partial(torch.manual_seed, 99)

    return _rerun(fn, x, remember)


def unpacking(fn, x):
    """DeepSpeed's non-reentrant checkpoint."""
    state, kept, count = torch.get_rng_state(), [], iter(range(1000))

    def unpack(position):
        if not kept:
            hooks = torch.autograd.graph.saved_tensors_hooks(
                lambda t: kept.append(t.detach()), lambda _: None
            )
            with torch.random.fork_rng(), torch.enable_grad(), hooks:
                torch.set_rng_state(state)
                fn(x.detach().requires_grad_())
        return kept[position]

    with torch.autograd.graph.saved_tensors_hooks(lambda _: next(count), unpack):
        return fn(x)


def reentrant(fn, x):
    return torchs.checkpoint(fn, x, use_reentrant=True)


def non_reentrant(fn, x):
    return torchs.checkpoint(fn, x, use_reentrant=False)
