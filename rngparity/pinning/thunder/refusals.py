"""Draws that a Thunder trace does not hold, and so cannot be pinned."""

import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from thunder.core import interpreter, jit_ext
from thunder.core.compile_data import get_compile_data
from thunder.extend import TemporaryExecutor

from rngparity.compat.patches import patch_for_good
from rngparity.core.draws import Line
from rngparity.pinning.common.refusals import HIDDEN_DRAW, refusal
from rngparity.tracing.calls import is_standard_library
from rngparity.tracing.catalogue import name_of
from rngparity.tracing.kernels import default_generator, state_bytes, tensors_in
from rngparity.tracing.thunder_traces import line_of

_ONCE = "thunder.jit would {} once, while it traces, and not in each call; thunderfx can run it"


def _objection(function: Any) -> str | None:
    if function is torch.manual_seed or function is torch.cuda.manual_seed:
        return _ONCE.format("seed")
    pythons = function is random.Random.random or function is random.Random.getrandbits
    owner, _, name = str(getattr(function, "__qualname__", "")).partition(".")
    numpys = owner in ("RandomState", "Generator") and str(function.__module__).startswith("numpy.random")
    return _ONCE.format("draw") if pythons or (numpys and name[:1] != "_" and "state" not in name) else None


def _is_the_programs(file: str) -> bool:
    return not is_standard_library(file) and file != interpreter.__file__


@cache
def refuse_python_draws(transform: type) -> None:
    """Refuse Python's draws and seeding in the functions that have this kind of transform."""

    def refuse(function: Any, reason: str, *_: Any, **__: Any) -> Any:
        frames = reversed(interpreter.get_interpreterruntimectx().frame_stack)
        frame = next(frame for frame in frames if _is_the_programs(frame.code.co_filename))
        line = Line(frame.code.co_filename, frame.positions.lineno) if frame.positions else None
        return interpreter.do_raise(refusal(name_of(function), line, reason))

    def lookaside(find_lookaside: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        reason = _objection(function)
        if reason and any(isinstance(each, transform) for each in get_compile_data().transforms):
            return partial(refuse, function, reason)
        return find_lookaside(function, *args, **kwargs)

    patch_for_good(jit_ext, "general_jit_lookaside", lookaside)


def _watched(function: Callable[..., Any], symbol: Any, *args: Any, **kwargs: Any) -> Any:
    devices = {torch.device("cpu"), *(tensor.device for tensor in tensors_in((args, kwargs)))}
    before = [state_bytes(default_generator(device)) for device in devices]
    result = function(*args, **kwargs)
    if before != [state_bytes(default_generator(device)) for device in devices]:
        raise refusal(symbol.sym.name, line_of(symbol), HIDDEN_DRAW)
    return result


def watch_opaque_calls(trace: Any) -> None:
    """Nothing but running them shows whether the program's own extensions draw."""
    for symbol in trace.bound_symbols:
        executor = symbol.sym.executor
        if symbol._call_ctx and (
            isinstance(executor, TemporaryExecutor) or getattr(executor, "name", "") == "custom_op"
        ):
            symbol._call_ctx = {
                name: partial(_watched, run, symbol) for name, run in symbol._call_ctx.items()
            }
