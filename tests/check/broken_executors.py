"""Executors that each break one promise, and two that break none."""

import os

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rngparity import Executor


def around(name, run, **options):
    return Executor(name, lambda fn: lambda *args: run(fn, *args), **options)


def _tracing(edit):
    def compile(fn):
        graphs = {}

        def run(*args):
            key = tuple(arg.shape for arg in args)
            if key not in graphs:
                with torch.random.fork_rng():
                    graphs[key] = make_fx(lambda *a: fn(*a))(*args)
                edit(graphs[key].graph)
                graphs[key].recompile()
            return graphs[key](*args)

        return run

    return compile


def _drop_unused(graph):
    graph.eliminate_dead_code(is_impure_node=lambda n: n.op != "call_function" or n.target._schema.is_mutable)


honest = around("honest", lambda fn, *args: fn(*args), matches_eager=True)
honest_tracer = Executor("honest_tracer", _tracing(lambda graph: None), matches_eager=True)
dropping = Executor("dropping", _tracing(_drop_unused))


def _unseeded(fn, *args):
    torch.default_generator.manual_seed(int.from_bytes(os.urandom(4), "big"))
    return fn(*args)


def _warming_up(fn):
    calls = []

    def run(*args):
        if not calls:
            calls.append(fn(*args))
        return fn(*args)

    return run


def _rewinding(fn, *args):
    with torch.random.fork_rng():
        return fn(*args)


def _shifted(fn, *args):
    torch.rand(5)
    return fn(*args)


def _grad_dependent(fn, *args):
    return _shifted(fn, *args) if any(arg.requires_grad for arg in args) else fn(*args)


def _no_grad_dependent(fn, *args):
    return fn(*args) if torch.is_grad_enabled() else _shifted(fn, *args)


def _output_dependent(fn, *args):
    torch.rand(len(tree_leaves(_rewinding(fn, *args))))
    return fn(*args)


def _trailing(fn, *args):
    result = fn(*args)
    torch.rand(1)
    return result


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fn, ctx_seed, x):
        ctx.fn, ctx.seed = fn, ctx_seed
        ctx.save_for_backward(x)
        return fn(x)

    @staticmethod
    def backward(ctx, *cotangents):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng(enabled=ctx.seed is not None):
            if ctx.seed is not None:
                torch.default_generator.manual_seed(ctx.seed)
            outputs = tree_leaves(ctx.fn(x))
        pairs = [(out, ct) for out, ct in zip(outputs, cotangents, strict=True) if out.requires_grad]
        return None, None, torch.autograd.grad([out for out, _ in pairs], x, [ct for _, ct in pairs])[0]


class _EditedCalls(TorchFunctionMode):
    def __init__(self, edit):
        super().__init__()
        self.edit, self.earlier = edit, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.rand_like, torch.randn_like):
            self.earlier.append(result)
            return self.edit(result, self.earlier[0] if len(self.earlier) > 1 else None)
        return result


class _EditedKernels(_EditedCalls, TorchDispatchMode):
    __enter__, __exit__ = TorchDispatchMode.__enter__, TorchDispatchMode.__exit__

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op in (torch.ops.aten.rand_like.default, torch.ops.aten.randn_like.default):
            self.earlier.append(result)
            return self.edit(result, self.earlier[0] if len(self.earlier) > 1 else None)
        return result


def editing(edit, level="calls"):
    """`edit(numbers, first)` makes each draw's stream; `first` is the call's first draw, or None for that."""

    def run(fn, *args):
        with {"calls": _EditedCalls, "kernels": _EditedKernels}[level](edit):
            return fn(*args)

    return around("editing", run)


unseeded = around("unseeded", _unseeded)
warming_up = Executor("warming_up", _warming_up)
rewinding = around("rewinding", _rewinding)
shifted = around("shifted", _shifted, matches_eager=True)
own_numbers = around("own_numbers", _shifted)
trailing = around("trailing", _trailing, matches_eager=True)
grad_dependent = around("grad_dependent", _grad_dependent)
no_grad_dependent = around("no_grad_dependent", _no_grad_dependent)
output_dependent = around("output_dependent", _output_dependent)
redrawing = around("redrawing", lambda fn, x: _Recomputing.apply(fn, None, x))
redrawing_from_own_seed = around("redrawing_from_own_seed", lambda fn, x: _Recomputing.apply(fn, 1234, x))
