"""The transform that pins a `thunder.jit` function, and refuses the draws that its trace does not hold."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from typing import Any

import thunder.torch
import torch
from thunder.core import interpreter, jit_ext, prims
from thunder.core.compile_data import get_compile_data
from thunder.core.proxies import IntegerProxy, TensorProxy, variableify
from thunder.core.trace import TraceProvenance, from_trace, tracectx
from thunder.core.transform_common import Transform
from thunder.extend import TemporaryExecutor
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rngparity.compat.patches import patch_for_good
from rngparity.core.draws import Line
from rngparity.generators.cuda import quiet_alias
from rngparity.pinning.common import keys
from rngparity.pinning.common.keyed_blocks import refuse_eager_streams
from rngparity.pinning.common.ledger import GraphSummary, PinnedDraw, note
from rngparity.pinning.common.refusals import refusal, refuse_under_capture, without_draws
from rngparity.pinning.common.sites import NAMED, PinnedSite, register
from rngparity.pinning.thunder.ops import operator, proxy_like
from rngparity.pinning.thunder.rewriting import Pinner, kernels_of
from rngparity.pinning.thunder.strides import LayoutTable, to_torch, torch_functions
from rngparity.tracing.calls import is_standard_library
from rngparity.tracing.catalogue import name_of
from rngparity.tracing.kernels import default_generator, tensors_in
from rngparity.tracing.thunder_traces import Symbol, flattened, line_of, uses_generator, with_more_inputs

_ONCE = "thunder.jit would {} once, while it traces, and not in each call; thunderfx can run it"
_SEEDING = torch.manual_seed, torch.seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all
_HANDLING_STATES = (
    torch.get_rng_state,
    torch.set_rng_state,
    torch.cuda.get_rng_state,
    torch.cuda.set_rng_state,
)


def _objection(function: Any) -> str | None:
    if any(function is each for each in _SEEDING):
        return _ONCE.format("seed")
    if any(function is each for each in _HANDLING_STATES):
        return _ONCE.format("save or restore the generator")
    pythons = function is random.Random.random or function is random.Random.getrandbits
    owner, _, name = str(getattr(function, "__qualname__", "")).partition(".")
    numpys = owner in ("RandomState", "Generator") and str(function.__module__).startswith("numpy.random")
    return _ONCE.format("draw") if pythons or (numpys and name[:1] != "_" and "state" not in name) else None


def _is_the_programs(file: str) -> bool:
    return not is_standard_library(file) and file != interpreter.__file__


@cache
def _refuse_python_draws() -> None:
    """Refuse Python's draws and seeding in the functions that have a `PinTransform`."""

    def refuse(function: Any, reason: str, *_: Any, **__: Any) -> Any:
        frames = reversed(interpreter.get_interpreterruntimectx().frame_stack)
        frame = next(frame for frame in frames if _is_the_programs(frame.code.co_filename))
        line = Line(frame.code.co_filename, frame.positions.lineno) if frame.positions else None
        return interpreter.do_raise(refusal(name_of(function), line, reason))

    def lookaside(find_lookaside: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        reason = _objection(function)
        if reason and any(isinstance(each, PinTransform) for each in get_compile_data().transforms):
            return partial(refuse, function, reason)
        return find_lookaside(function, *args, **kwargs)

    patch_for_good(jit_ext, "general_jit_lookaside", lookaside)


def _watched(function: Callable[..., Any], symbol: Any, *args: Any, **kwargs: Any) -> Any:
    devices = {torch.device("cpu"), *(tensor.device for tensor in tensors_in((args, kwargs)))}
    run, generators = partial(function, *args, **kwargs), list(map(default_generator, devices))
    return without_draws(run, generators, symbol.sym.name, partial(line_of, symbol))


def _watch_opaque_calls(trace: Any) -> None:
    """Make the trace refuse the program's own extensions if they turn out to draw."""
    for symbol in trace.bound_symbols:
        executor = symbol.sym.executor
        is_opaque = isinstance(executor, TemporaryExecutor) or getattr(executor, "name", "") == "custom_op"
        if is_opaque and (functions := symbol._call_ctx):
            symbol._call_ctx = {name: partial(_watched, run, symbol) for name, run in functions.items()}


def _generator_state(device: str) -> Tensor:
    refuse_under_capture()
    refuse_eager_streams()
    return default_generator(torch.device(device)).get_state()


def _set_generator_state(device: str, state: Tensor) -> None:
    quiet_alias(default_generator(torch.device(device))).set_state(state)


_choose = operator(
    "pinned_layouts",
    lambda table, *_: IntegerProxy(value=None),
    lambda table, *inputs: NAMED[table].choose(inputs),
)
_get_state = operator(
    "pinned_get_state", lambda device: proxy_like(_generator_state(device)), _generator_state
)
_take_key = operator(
    "pinned_key",
    lambda draws, devices: proxy_like(torch.zeros(2, dtype=torch.int64, device="cpu")),
    lambda draws, devices: keys.state_for(draws, map(torch.device, devices)),
)
_set_state = thunder.executors.torchex.ex.register_operator(
    "pinned_set_state", meta=lambda device, state: None, fn=_set_generator_state, tags=[prims.OpTags.DONT_DCE]
)


class PinTransform(Transform):  # type: ignore[misc]
    def __init__(self, streams: str) -> None:
        self.streams = streams
        _refuse_python_draws()

    def _site(self, symbol: Symbol, first: int) -> PinnedSite:
        op = symbol.sym.name
        writes = bool(symbol.subsymbols) and symbol.subsymbols[-1].sym.id == prims.PrimIDs.COPY_
        device = next(to_torch(out.device) for out in symbol.flat_outs if isinstance(out, TensorProxy))
        for function in torch_functions(symbol):
            site = PinnedSite(op, function, line_of(symbol), self.streams, device, writes=writes)
            with site.refusing(), suppress(TypeError):  # the symbol has the arguments of one of them
                kernels, _ = kernels_of(site, symbol.args, symbol.kwargs)
                return replace(site, draws=range(first, first + len(kernels)))
        raise refusal(op, line_of(symbol), "no torch function takes its arguments")

    def transform_trace_post_optimization(self, trace: Any, **_: Any) -> Any:
        _watch_opaque_calls(trace)
        return trace

    def transform_traces_pre_prologue(self, prologue: Any, trace: Any, epilogue: Any, **_: Any) -> Any:
        *symbols, last = (symbol for symbol, _ in flattened(trace.bound_symbols))
        sites: dict[int, PinnedSite] = {}
        draws = 0
        for position, symbol in enumerate(symbols):
            if uses_generator(symbol) and (site := self._site(symbol, draws)).draws:
                sites[position], draws = site, site.draws.stop
        note(GraphSummary(len(symbols), tuple(PinnedDraw(s.op, s.line, True) for s in sites.values())))
        if not sites and self.streams == "eager":
            return prologue, trace, epilogue

        pinned = from_trace(trace)
        pinned.bound_symbols.extend(takewhile(lambda s: s.sym.name.startswith("unpack"), symbols))
        unpacked = len(pinned.bound_symbols)
        states: dict[str | None, Any]
        with tracectx(pinned):
            if self.streams == "philox":
                choice, states = (
                    None,
                    {None: _take_key(draws, tuple({str(s.device): 0 for s in sites.values()}))},
                )
            else:
                inputs = [proxy for proxy in tree_leaves(trace.args) if isinstance(proxy, TensorProxy)]
                table = LayoutTable(symbols, [p.name for p in inputs], [symbols[i] for i in sites])
                for position, known in zip(sites, table.layouts, strict=True):
                    sites[position] = replace(sites[position], layouts=known)  # type: ignore[arg-type]
                choice = _choose(register("layouts", table), *inputs)
                states = {device: _get_state(device) for device in {str(s.device): 0 for s in sites.values()}}
            for position in range(unpacked, len(symbols)):
                if position not in sites:
                    pinned.bound_symbols.append(symbols[position])
                    continue
                device = None if self.streams == "philox" else str(sites[position].device)
                pinner = Pinner(sites[position], states[device], choice)
                pinned.bound_symbols.extend(_replacement(pinned, symbols[position], sites[position], pinner))
                if device is not None:
                    states[device] = pinner.state
            # Thunder's forward pass keeps only what leads to an output.
            (returned,) = last.args
            prims.python_return(returned | {"output": (*returned["output"], *states.values())})
        pinned.set_provenance(TraceProvenance(f"Pinned to {self.streams} streams by rngparity"))
        return prologue, pinned, _taking_states(epilogue, states)


def _replacement(trace: Any, symbol: Symbol, site: PinnedSite, pinner: Pinner) -> list[Symbol]:
    """The symbols that give the draw's outputs, under the names that the rest of the trace knows."""
    trace.push_scope([])
    result = pinner.emit(symbol)
    if site.writes:
        result = prims.copy_(result, symbol.args[0], **symbol.subsymbols[-1].kwargs)
    emitted = trace.pop_scope()
    old = [proxy for proxy in symbol.flat_outs if isinstance(proxy, TensorProxy)]
    new = [proxy for proxy in tree_leaves(result) if isinstance(proxy, TensorProxy)]
    names = {variableify(proxy): original for proxy, original in zip(new, old, strict=True)}
    for part in emitted:
        part.source_filename, part.source_positions = symbol.source_filename, symbol.source_positions
        part.tags |= symbol.tags
        for proxy in part.flat_proxy_outs:
            if isinstance(proxy, TensorProxy) and proxy is not pinner.state:
                proxy.tags.update(old[0].tags)  # of a checkpoint, or of no_grad
    return [part.from_bsym_swap_proxies(names) for part in emitted]


def _taking_states(epilogue: Any, states: dict[Any, Any]) -> Any:
    longer, received = with_more_inputs(epilogue, "pinned_state", [{"like": s} for s in states.values()])
    with tracectx(longer):
        for device, state in zip(states, received, strict=True):
            if device is not None:
                _set_state(device, state)
    longer.bound_symbols.append(epilogue.bound_symbols[-1])
    return longer
