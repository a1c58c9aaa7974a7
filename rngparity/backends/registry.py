"""The table of built-in executors."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rngparity.backends import as_compiled, export, lightning_thunder, nvfuser_direct, pytorch
from rngparity.backends import requirements as needs
from rngparity.backends.executor import Executor
from rngparity.backends.names import ExecutorName, parse_name
from rngparity.compat.released import moved_names
from rngparity.core.errors import ExecutorUnavailable, UsageError
from rngparity.core.wording import describe, unknown

__getattr__ = moved_names(__name__)


@dataclass(frozen=True)
class BuiltIn:
    """One row of the table.

    Attributes:
        make: Takes the name for reports, and the user's options.
        requirements: Each says what is missing, if anything.
        by_default: Otherwise it runs only when it is named.
        listed: Otherwise it is no way to run a plain function, and `available_executors` leaves it out.
    """

    make: Callable[..., Executor]
    requirements: tuple[Callable[[], str | None], ...] = ()
    by_default: bool = True
    listed: bool = True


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
    "export": BuiltIn(export.export, by_default=False),
    "as_compiled": BuiltIn(as_compiled.as_compiled, by_default=False, listed=False),
}


def unavailable_reason(name: str) -> str | None:
    """Why an executor cannot run here, and how to mend that. Of a user's own, only the device is known."""
    parsed = parse_name(name)
    requirements = () if parsed.is_users else BUILT_IN[parsed.base].requirements
    if parsed.cuda:  # there Inductor writes Triton in the place of C++
        requirements = (
            needs.cuda_device,
            *(needs.triton if each is needs.cpp_compiler else each for each in requirements),
        )
    return next(filter(None, (missing() for missing in requirements)), None)


def available_executors() -> list[str]:
    """The names of the built-in executors that can run a plain function on this machine."""
    return [name for name, row in BUILT_IN.items() if row.listed and unavailable_reason(name) is None]


def default_names() -> list[str]:
    """The built-in executors that are wanted when none is named, available or not."""
    return [name for name, row in BUILT_IN.items() if row.by_default]


def load_compiler(executor: Executor) -> None:
    """Import what a built-in executor needs, which can take seconds."""
    if executor.built_in is not None:
        unavailable_reason(executor.built_in)


def unpinned_executor(name: ExecutorName, label: str, options: dict[str, Any]) -> Executor:
    """The executor that a name stands for, but for its pin."""
    if name.explicit:
        able = [base for base, row in BUILT_IN.items() if "offsets" in inspect.signature(row.make).parameters]
        if name.base not in able:
            raise UsageError(f"only {', '.join(able)} has explicit offsets; try {name.base}+pin_philox")
        if options.setdefault("offsets", "explicit") != "explicit":
            raise UsageError(f"{name} contradicts offsets={options['offsets']!r}")
    if not name.is_users and name.base not in BUILT_IN:
        raise ExecutorUnavailable(unknown("executor", name.base, BUILT_IN, "The built-in ones"))
    if reason := unavailable_reason(name.compiler):
        raise ExecutorUnavailable(f"executor {name.compiler!r} is not available: {reason}")
    made = _users(name, label, options) if name.is_users else _built_in(name, label, options)
    return replace(made, device="cuda") if name.cuda else made


def _users(name: ExecutorName, label: str, options: dict[str, Any]) -> Executor:
    if options:
        raise UsageError(f"{name.base} is not built in, and takes no options")
    return replace(_imported(name.base), name=label)


def _built_in(name: ExecutorName, label: str, options: dict[str, Any]) -> Executor:
    make = BUILT_IN[name.base].make
    try:
        inspect.signature(make).bind(label, **options)
    except TypeError:
        raise UsageError(f"{name.base} does not take the options {', '.join(options)}") from None
    return replace(make(label, **options), built_in=name.base, has_options=bool(options))


def _imported(path: str) -> Executor:
    try:
        found = pkgutil.resolve_name(path)
    except Exception as error:
        raise ExecutorUnavailable(f"cannot load the executor {path!r}: {describe(error)}") from error
    if not isinstance(found, Executor):
        raise UsageError(f"{path!r} must be an rngparity.Executor, not {type(found).__name__}")
    return found
