"""The table of built-in executors."""

import difflib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rngparity.backends import lightning_thunder, nvfuser_direct, pytorch
from rngparity.backends import requirements as needs
from rngparity.backends.executor import Executor
from rngparity.errors import ExecutorUnavailable, UsageError
from rngparity.reporting.wording import describe


@dataclass(frozen=True)
class BuiltIn:
    make: Callable[..., Executor]
    requirements: tuple[Callable[[], str | None], ...] = ()


BUILT_IN = {
    "eager": BuiltIn(pytorch.eager),
    "dynamo": BuiltIn(pytorch.dynamo),
    "aot_eager": BuiltIn(pytorch.aot_eager),
    "inductor": BuiltIn(pytorch.inductor, (needs.cpp_compiler,)),
    "inductor_fallback": BuiltIn(pytorch.inductor_fallback, (needs.cpp_compiler,)),
    "cudagraphs": BuiltIn(pytorch.cudagraphs, (needs.real_gpu,)),
    "thunder": BuiltIn(lightning_thunder.thunder, (needs.thunder,)),
    "thunder_compile": BuiltIn(lightning_thunder.thunder_compile, (needs.thunder, needs.cpp_compiler)),
    "thunderfx": BuiltIn(lightning_thunder.thunderfx, (needs.thunder,)),
    "nvfuser": BuiltIn(lightning_thunder.nvfuser, (needs.nvfuser, needs.thunder)),
    "nvfuser_direct": BuiltIn(nvfuser_direct.nvfuser_direct, (needs.nvfuser,)),
}


def unavailable_reason(name: str) -> str | None:
    """Why a built-in executor cannot run here, and how to mend that."""
    return next(filter(None, (missing() for missing in BUILT_IN[name].requirements)), None)


def available_executors() -> list[str]:
    """The names of the built-in executors that can run on this machine."""
    return [name for name in BUILT_IN if unavailable_reason(name) is None]


def executor(name: str, label: str | None = None, **options: Any) -> Executor:
    """A built-in executor with options for its compiler, as in `executor("inductor", dynamic=True)`.

    `label` is its name in reports, which tells two configurations apart.
    """
    if not isinstance(name, str):
        raise UsageError(f"an executor is a name or an rngparity.Executor, not {name!r}")
    if name not in BUILT_IN:
        guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, BUILT_IN, 1))
        raise ExecutorUnavailable(
            f"unknown executor {name!r}.{guess} The built-in ones: {', '.join(BUILT_IN)}"
        )
    if reason := unavailable_reason(name):
        raise ExecutorUnavailable(f"executor {name!r} is not available: {reason}")
    make = BUILT_IN[name].make
    try:
        inspect.signature(make).bind(name, **options)
    except TypeError:
        raise UsageError(f"{name} does not take the options {', '.join(options)}") from None
    return make(name if label is None else label, **options)


def imported_executor(path: str) -> Executor:
    """A user's own, named as `module:attribute`."""
    try:
        found = pkgutil.resolve_name(path)
    except Exception as error:
        raise ExecutorUnavailable(f"cannot load the executor {path!r}: {describe(error)}") from error
    if not isinstance(found, Executor):
        raise UsageError(f"{path!r} must be an rngparity.Executor, not {type(found).__name__}")
    return found
