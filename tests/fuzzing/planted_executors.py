"""Executors with one planted fault each. They compile nothing, so a test of the fuzzer takes no time."""

import os
import signal
import time
from dataclasses import replace

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from rngparity import Executor
from rngparity.backends.nvfuser_direct import nvfuser_direct


class _Replacing(TorchFunctionMode):
    def __init__(self, replacements):
        super().__init__()
        self.replacements = replacements

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return self.replacements.get(func, func)(*args, **kwargs or {})


def replacing(make_replacements, **options):
    """`make_replacements` gives, for each call, a map from torch functions to their stand-ins."""

    def compile(fn):
        def run(*args):
            with _Replacing(make_replacements()):
                return fn(*args)

        return run

    return Executor("planted", compile, **options)


def around(run, **options):
    return Executor("planted", lambda fn: lambda *args: run(fn, *args), **options)


def _without_unused_draws(fn):
    graphs = []

    def run(*args):
        if not graphs:
            with torch.random.fork_rng(devices=[]):
                graphs.append(make_fx(fn)(*(arg.detach() for arg in args)))
            graph = graphs[0].graph
            graph.eliminate_dead_code(
                lambda node: node.op != "call_function" or node.target._schema.is_mutable
            )
            graphs[0].recompile()
        return graphs[0](*args)

    return run


def _one_uniform_for_all():
    drawn = {}
    return {torch.rand_like: lambda x: drawn.setdefault(x.shape, torch.rand_like(x))}


def _two_uniforms_swapped():
    spare = []

    def rand_like(x):
        spare.extend([] if spare else [torch.rand_like(x), torch.rand_like(x)])
        return spare.pop(-1 if x.requires_grad else 0)

    return {torch.rand_like: rand_like}


class _Redrawing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, p):
        ctx.p = p
        return torch.nn.functional.dropout(x, p)

    @staticmethod
    def backward(ctx, gradient):
        return torch.nn.functional.dropout(gradient, ctx.p), None


def _frozen(fn, *args):
    with torch.random.fork_rng(devices=[]):
        return fn(*args)


def _freezing_masks(fn):
    """Each dropout takes its numbers from the generator, and then uses those of the first call."""
    masks = {}

    def dropout(x, p, **_):
        return x * masks.setdefault(x.shape, torch.nn.functional.dropout(torch.ones_like(x), p))

    return replacing(lambda: {torch.nn.functional.dropout: dropout}).compile(fn)


def _constant_mask(x, p, **_):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return torch.nn.functional.dropout(x, p)


def _unseeded(fn, *args):
    torch.default_generator.manual_seed(time.perf_counter_ns())
    return fn(*args)


def _with_coins_in_rows(fn):
    def dropout(x, p, **_):
        return x * (torch.rand(x.shape) < 1 - p) / (1 - p)

    return replacing(lambda: {torch.nn.functional.dropout: dropout}).compile(fn)


def _refuse(x):
    raise NotImplementedError(f"no tanh of {list(x.shape)}\nraise SystemExit")


_hoard = []


def _dying_with_grad(fn, *args):
    if any(arg.requires_grad for arg in args):
        os.kill(os.getpid(), signal.SIGKILL)
    return fn(*args)


def _leaking(fn, *args):
    _hoard.append(b"x" * 2**24)
    return fn(*args)


_MISCOMPILES = {torch.tanh: lambda x: 1.01 * x.tanh(), torch.sigmoid: lambda x: x.sigmoid() + 0.01}


def _dropping_and_miscompiling(fn):
    return _without_unused_draws(replacing(lambda: _MISCOMPILES).compile(fn))


honest = around(lambda fn, *args: fn(*args), matches_eager=True)
uncompiled = around(lambda fn, *args: fn(*args), compiled=lambda: False)
dropping = Executor("planted", _without_unused_draws)
dropping_unlike_eager = replace(dropping, matches_eager=True)
merging = replacing(_one_uniform_for_all)
reordering = replacing(_two_uniforms_swapped)
row_major = replacing(lambda: {torch.rand_like: lambda x: torch.rand(x.shape)}, matches_eager=True)
own_masks = replacing(
    lambda: {torch.nn.functional.dropout: lambda x, p, **_: x * (torch.rand_like(x) < 1 - p) / (1 - p)},
    matches_eager=True,
)
own_masks_and_row_major = replace(row_major, compile=lambda fn: row_major.compile(_with_coins_in_rows(fn)))
own_numbers = replacing(lambda: {torch.rand_like: lambda x: 1 - torch.rand_like(x)})
redrawing = replacing(lambda: {torch.nn.functional.dropout: lambda x, p, **_: _Redrawing.apply(x, p)})
miscompiling = replacing(lambda: _MISCOMPILES)
wrong_gradient = replacing(lambda: {torch.tanh: lambda x: x.tanh() + 0.01 * (x - x.detach())})
widening = replacing(lambda: {torch.tanh: lambda x: x.tanh().double()})
three_faults = Executor("planted", _dropping_and_miscompiling)
frozen = around(_frozen)
cached_mask = Executor("planted", _freezing_masks)
constant_mask = replacing(lambda: {torch.nn.functional.dropout: _constant_mask})
unseeded = around(_unseeded)
refusing = replacing(lambda: {torch.tanh: _refuse})
dying_with_grad = around(_dying_with_grad)
leaking = around(_leaking)
fatal = replacing(
    lambda: {
        torch.tanh: lambda _: os.kill(os.getpid(), signal.SIGSEGV),
        torch.sigmoid: lambda _: time.sleep(600),
    }
)


def _raw_fusion(old, new):
    """nvFuser with explicit offsets, and an edit to the definition."""

    def compile(fn):
        from rngparity.programs import fusion, fusion_source

        source, scope = fusion_source.definition(fn.program, explicit=True), {}
        exec(f"{fusion_source.IMPORT}\n{source.replace(old, new)}", scope)
        return fusion.LoweredProgram(fn.program, True, scope["fusion"]())

    return replace(nvfuser_direct("planted"), compile=compile)


offset_used_twice = _raw_fusion("offset, fd.define_scalar(1)", "offset, fd.define_scalar(0)")
offset_from_nowhere = _raw_fusion("offset, fd.define_scalar(1)", "offset, fd.define_scalar(77)")
