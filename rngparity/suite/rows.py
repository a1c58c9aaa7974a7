"""The rows of the suite's table: which executors run, and how much the default run asks of each."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rngparity.backends import registry
from rngparity.backends.executor import Executor
from rngparity.errors import ExecutorUnavailable, UsageError
from rngparity.properties import PROPERTIES
from rngparity.suite.fixed import BOTH_PINS, FIXED, Case


@dataclass(frozen=True)
class Row:
    """Attributes:
    base: A built-in executor's name, or a user's executor.
    programs: The fixed programs of the default run; None means all.
    examples: How many generated programs the default run has.
    asks: By program, the properties of the default run, in place of the program's own.
    """

    name: str
    base: str | Executor
    programs: tuple[str, ...] | None = None
    examples: int = 2
    asks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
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
        return registry.executor(self.base, self.name, **self.options)

    def cases(self, everything: bool) -> list[Case]:
        cases = [FIXED[name] for name in (FIXED if everything or self.programs is None else self.programs)]
        if self.executor().traits.lowers_programs:
            return [case for case in cases if hasattr(case.fn, "program")]
        return [case for case in cases if self.pin is None or self.pin in case.pins]

    def properties(self, case: Case, everything: bool) -> tuple[str, ...]:
        return tuple(PROPERTIES) if everything else self.asks.get(case.name, case.asks)

    def pinned(self, pin: str) -> "Row":
        return replace(self, name=f"{self.name}+pin_{pin}", pin=pin)


CORE = (
    "scaled_noise",
    "scaled_noise_rand_like",
    "scaled_noise_swapped",
    "two_dropouts",
    "unused_draw",
    "two_reductions",
)
"""Every executor gets these."""


def _row(name: str, *more: str, examples: int = 1, slow: bool = False) -> Row:
    # Its `outputs` takes eight compiles, and `unused_draw` and the generated programs ask that already.
    asks = {"two_reductions": ("requires_grad",)} if slow else {}
    return Row(name, name, CORE + more, examples, asks)


# The default run must take about five minutes, so a program goes to the fastest executor that has its fault.
# A compile costs 0.15 s under aot_eager and thunder, 0.5 s under thunderfx and nvFuser, and 1.5 s in C++.
_CHOSEN = [
    _row("dynamo", "checkpointed_dropout", "numpy_noise", "control_shared_draw", "control_integers"),
    _row(
        "aot_eager",
        *("unused_last_draw", "three_draws", "twin_normals", "dropout_with_no_memory_budget"),
        *("coin_flips", "bound_from_shape"),
        examples=2,
    ),
    _row("inductor", "bfloat16_noise", "float64_noise", "shuffled_rows", slow=True),
    _row("thunder", "checkpointed_dropout", "transposed_noise", "gumbel_noise", "python_scalar", examples=2),
    _row("nvfuser", "twin_normals"),
    _row("nvfuser_direct", examples=2),
    _row("eager"),
]
_UNPINNED = {name: _row(name, slow=True) for name in registry.BUILT_IN} | {row.name: row for row in _CHOSEN}


def _pinned(name: str, pin: str, *mended: str, examples: int) -> Row:
    """It gets programs that its executor fails without the pin."""
    return replace(
        _UNPINNED[name].pinned(pin), programs=("scaled_noise_rand_like", *mended), examples=examples
    )


DEFAULT_ROWS = [
    *_UNPINNED.values(),
    replace(_UNPINNED["nvfuser_direct"], name="nvfuser_direct+explicit", options={"offsets": "explicit"}),
    _pinned("aot_eager", "eager", "unused_draw", "twin_normals", "dropout_with_no_memory_budget", examples=1),
    _pinned("inductor", "eager", "unused_draw", examples=0),
    _pinned("inductor", "philox", "unused_draw", examples=0),
    _pinned("thunder", "eager", "two_dropouts", "unused_draw", "checkpointed_dropout", examples=1),
    _pinned("nvfuser", "philox", "two_dropouts", "two_reductions", examples=0),
]


def select_rows(names: Iterable[str] | None) -> list[Row]:
    """An executor that is asked for by name must be available: the run cannot pass by its absence."""
    if names is None:
        return DEFAULT_ROWS
    rows = [_row_named(name) for name in dict.fromkeys(names)]
    for row in rows:
        if reason := row.unavailable_reason():
            raise ExecutorUnavailable(f"executor {row.name!r} is not available: {reason}")
    return rows


def _row_named(name: str) -> Row:
    defaults = {row.name: row for row in DEFAULT_ROWS}
    if name in defaults:
        return defaults[name]
    base, _, pin = name.rpartition("+pin_")
    if base and pin in BOTH_PINS:
        row = _row_named(base)
        if row.pin:
            raise UsageError(f"{base} is pinned already")
        return row.pinned(pin)
    if ":" in name:
        # Named by its path, so that it cannot inherit the known faults of a built-in one of the same name.
        return Row(name, registry.imported_executor(name))
    guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, defaults, 1))
    raise UsageError(
        f"unknown executor {name!r}.{guess} Name one of {', '.join(defaults)}, or your own as "
        "module:attribute. Add +pin_eager or +pin_philox to a name for its pinned form."
    )
