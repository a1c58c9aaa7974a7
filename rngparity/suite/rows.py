"""The rows of the suite's table: which executors run, and how much the default run asks of each."""

import difflib
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rngparity.backends import registry
from rngparity.backends.executor import Executor
from rngparity.errors import ExecutorUnavailable, UsageError
from rngparity.reporting.wording import describe
from rngparity.suite.fixed import BOTH_PINS, FIXED, Case


@dataclass(frozen=True)
class Row:
    """Attributes:
    base: A built-in executor's name, or a user's executor.
    programs: The fixed programs of the default run; None means all. Slow compilers get few.
    examples: How many generated programs the default run has.
    """

    name: str
    base: str | Executor
    programs: tuple[str, ...] | None = None
    examples: int = 2
    options: Mapping[str, Any] = field(default_factory=dict)
    pin: str | None = None

    @property
    def promises_no_faults(self) -> bool:
        """Its draws are numbered before the compiler sees them, so no known fault excuses it."""
        return self.pin is not None or self.options.get("offsets") == "explicit"

    def unavailable_reason(self) -> str | None:
        return registry.unavailable_reason(self.base) if isinstance(self.base, str) else None

    def executor(self) -> Executor:
        if isinstance(self.base, Executor):
            return self.base
        return registry.executor(self.base, None if self.pin else self.name, **self.options)

    def cases(self, everything: bool) -> list[Case]:
        cases = [FIXED[name] for name in (FIXED if everything or self.programs is None else self.programs)]
        if self.executor().traits.lowers_programs:
            return [case for case in cases if hasattr(case.fn, "program")]
        return [case for case in cases if self.pin is None or self.pin in case.pins]

    def pinned(self, pin: str, **changes: Any) -> "Row":
        return replace(self, name=f"{self.name}+pin_{pin}", pin=pin, **changes)


def _built_in(name: str, programs: str | None = None, examples: int = 2) -> Row:
    return Row(name, name, None if programs is None else tuple(programs.split()), examples)


_UNPINNED = {name: _built_in(name) for name in registry.BUILT_IN}

DEFAULT_ROWS = [
    *_UNPINNED.values(),
    Row("nvfuser_direct+explicit", "nvfuser_direct", options={"offsets": "explicit"}),
]


def select_rows(names: Iterable[str] | None) -> list[Row]:
    """An executor that is asked for by name must be available: the run cannot pass by its absence."""
    if names is None:
        return DEFAULT_ROWS
    rows: dict[str, Row] = {}
    for name in dict.fromkeys(names):
        row = _row_named(name)
        if reason := row.unavailable_reason():
            raise ExecutorUnavailable(f"executor {name!r} is not available: {reason}")
        if row.name in rows:
            raise UsageError(f"two executors are called {row.name!r}")
        rows[row.name] = row
    return list(rows.values())


def _row_named(name: str) -> Row:
    defaults = {row.name: row for row in DEFAULT_ROWS}
    if name in defaults:
        return defaults[name]
    base, _, pin = name.rpartition("+pin_")
    if base and pin in BOTH_PINS:
        row = _row_named(base)
        if row.pin or row.base == "nvfuser_direct":
            raise UsageError(f"{base} cannot be pinned{' again' * bool(row.pin)}")
        return row.pinned(pin)
    if ":" in name:
        return _users_row(name)
    guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, defaults, 1))
    raise UsageError(
        f"unknown executor {name!r}.{guess} Name one of {', '.join(defaults)}, or your own as "
        "module:attribute. Add +pin_eager or +pin_philox to a name for its pinned form."
    )


def _users_row(path: str) -> Row:
    try:
        executor = pkgutil.resolve_name(path)
    except Exception as error:
        raise UsageError(f"cannot load {path!r}: {describe(error)}") from error
    if not isinstance(executor, Executor):
        raise UsageError(f"{path!r} must be an rngparity.Executor, not {type(executor).__name__}")
    # Named by its path, so that it cannot inherit the known faults of a built-in one of the same name.
    return Row(path, executor)
