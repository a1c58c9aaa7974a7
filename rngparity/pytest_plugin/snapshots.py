"""Copying a watched call to a file, and checking it later in another process.

A file keeps nothing of the test's alive, takes no GPU memory, and reaches xdist's controller.
"""

import pickle
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rngparity.backends.executor import Executor
from rngparity.backends.stream_models import ANY_STREAMS
from rngparity.checking import check, draws
from rngparity.core.trees import tensors_of
from rngparity.core.verdicts import Status
from rngparity.generators import guard
from rngparity.pinning.executors import as_executor
from rngparity.pytest_plugin.spying import Checked, WatchedFunction, copied
from rngparity.report.as_text import reasons_of
from rngparity.workers import transfer
from rngparity.workers.settings import Settings

MAX_BYTES = 2**30
_TORCH_BACKENDS = {"inductor": "inductor", "aot_eager": "aot_eager", "eager": "dynamo"}

_already_checked: set[object] = set()


class NotCopied(Exception):
    """The call was not copied, since that would disturb the test."""


@dataclass(frozen=True)
class _PickledCall:
    """`call` stays pickled until the test's `path` is there to find its modules."""

    path: list[str]
    call: bytes


def take(what: WatchedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    """The function, its arguments and the compiler's settings as they are now."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise NotCopied("a CUDA graph was being captured")
    # Copying runs users' `__getstate__` and torch's ops. The test must notice neither.
    no_function_modes, no_dispatch_modes = torch._C.DisableTorchFunction, torch._C._DisableTorchDispatch
    with warnings.catch_warnings(), guard(None), no_function_modes(), no_dispatch_modes():
        warnings.simplefilter("ignore")
        owner = getattr(what.fn, "__self__", what.fn)
        held = [*owner.parameters(), *owner.buffers()] if isinstance(owner, torch.nn.Module) else []
        tensors = [*held, *tensors_of((args, kwargs))]
        if sum(tensor.numel() * tensor.element_size() for tensor in tensors) > MAX_BYTES:
            raise NotCopied(f"its tensors take more than {MAX_BYTES >> 30} GiB")
        sources = (what.fn, what.options.get("backend"))
        call = transfer.dumps((what, args, kwargs, Settings.current()), sources=sources)
    return pickle.dumps(_PickledCall(list(sys.path), call))


def check_snapshot(file: Path, seed: int, emit: Callable[..., None]) -> Checked:
    """A worker's task."""
    snapshot: _PickledCall = pickle.loads(file.read_bytes())
    sys.path[:] = snapshot.path
    what, args, kwargs, settings = transfer.loads(snapshot.call)
    executor = _executor(what)
    emit("ready")
    with settings.applied():
        found = draws(what.fn, args, kwargs)
        if not found:
            return Checked("no draws")
        # A parametrised test compiles one function many times, for the same findings.
        places = tuple((draw.op, draw.file, draw.line, draw.module, draw.dtype) for draw in found)
        code = getattr(what.fn, "__code__", None)
        name = (code.co_filename, code.co_firstlineno) if code else type(what.fn).__qualname__
        key = (name, places, executor.name, repr(what.options), repr(settings))
        if key in _already_checked:
            return Checked("repeated")
        _already_checked.add(key)
        report = check(what.fn, args, kwargs, executors=[executor], seed=seed)
    (examined,) = report.executors.values()
    findings = [finding.message for finding in report.findings]
    if report.ok:
        return Checked("ok", executor.name)
    doubts = reasons_of(examined, (Status.ERROR, Status.INCONCLUSIVE))
    return Checked("findings" if findings else "undecided", executor.name, (*findings, *doubts))


def _executor(what: WatchedFunction) -> Executor:
    """The compiler as the test called it, held to what the nearest built-in executor is held to."""
    options = what.options
    if what.compiler == "thunder":
        import thunder

        # Its default executors leave the CPU's ops to PyTorch.
        fusers = options.get("executors")
        is_plain = not torch.cuda.is_available() if fusers is None else not fusers
        jit = partial(thunder.jit, **options)
        return replace(as_executor("thunder"), compile=jit, matches_eager=is_plain, streams=ANY_STREAMS)

    def compile(fn: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(fn, **copied(options))

    backend = options.get("backend") or "inductor"
    if isinstance(backend, str) and backend in _TORCH_BACKENDS:
        from torch._inductor import config

        falls_back = (options.get("options") or {}).get("fallback_random", config.fallback_random)
        name = "inductor_fallback" if backend == "inductor" and falls_back else _TORCH_BACKENDS[backend]
        return replace(as_executor(name), compile=compile)
    name = backend if isinstance(backend, str) else getattr(backend, "__name__", type(backend).__name__)
    return replace(
        as_executor("dynamo"), name=name, compile=compile, matches_eager=False, streams=ANY_STREAMS
    )
