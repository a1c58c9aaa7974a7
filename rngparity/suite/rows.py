"""The rows of the suite's table: which executors run, and how much the default run asks of each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from rngparity.backends import registry
from rngparity.backends.executor import Executor
from rngparity.backends.names import ExecutorName, parse_name
from rngparity.pinning.executors import as_executor
from rngparity.properties import PROPERTIES
from rngparity.suite.programs import FIXED, SuiteProgram


@dataclass(frozen=True)
class Row:
    """One executor, and how much the default run asks of it.

    Attributes:
        name: As `rngparity.executor` takes it.
        programs: The fixed programs of the default run; None means all.
        examples: How many generated programs the default run has.
        asks: By program, the properties of the default run, in place of the program's own.
        campaign: How many further generated programs the fuzzer gives it, to vary nvFuser's cuts.
    """

    name: str
    programs: tuple[str, ...] | None = None
    examples: int = 2
    asks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    campaign: int = 0

    @property
    def parsed(self) -> ExecutorName:
        return parse_name(self.name)

    @property
    def base(self) -> str:
        """A user's executor goes by its path, so it cannot inherit the known faults of a built-in one."""
        return self.parsed.compiler

    @property
    def promises_no_faults(self) -> bool:
        return self.parsed.numbers_its_draws

    def unavailable_reason(self) -> str | None:
        return registry.unavailable_reason(self.name)

    def executor(self) -> Executor:
        return as_executor(self.name)

    def cases(self, everything: bool) -> list[SuiteProgram]:
        cases = [FIXED[name] for name in (FIXED if everything or self.programs is None else self.programs)]
        executor = self.executor()
        taken = [case for case in cases if not executor.refuses(case.fn)]
        return [case for case in taken if executor.pinned is None or executor.pinned in case.pins]

    def properties(self, case: SuiteProgram, everything: bool) -> tuple[str, ...]:
        return tuple(PROPERTIES) if everything else self.asks.get(case.name, case.asks)

    def pinned(self, pin: str) -> "Row":
        return replace(self, name=str(replace(self.parsed, pin=pin)))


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
    return Row(name, CORE + more, examples, asks)


# The default run must take about six minutes, so a program goes to the fastest executor that has its fault.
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
    Row(
        "inductor+cuda", ("two_dropouts", "unused_draw", "checkpointed_dropout", "checkpointed_attention"), 1
    ),
]
_UNPINNED = {name: _row(name, slow=True) for name in registry.BUILT_IN} | {row.name: row for row in _CHOSEN}


def _pinned(name: str, pin: str, *mended: str, examples: int) -> Row:
    """It gets programs that its executor fails without the pin."""
    programs = ("scaled_noise_rand_like", *mended)
    return replace(_UNPINNED[name].pinned(pin), programs=programs, examples=examples)


DEFAULT_ROWS = [
    *(_UNPINNED[name] for name in registry.default_names()),
    _UNPINNED["inductor+cuda"],
    replace(_UNPINNED["nvfuser_direct"], name="nvfuser_direct+explicit", campaign=30),
    Row("nvfuser_direct+pin_philox", ("two_reductions",), examples=0, campaign=30),
    _pinned("aot_eager", "eager", "unused_draw", "twin_normals", "dropout_with_no_memory_budget", examples=1),
    _pinned("inductor", "eager", "unused_draw", examples=0),
    _pinned("inductor", "philox", "unused_draw", examples=0),
    Row("inductor+cuda+pin_eager", ("unused_draw", "checkpointed_attention"), examples=0),
    Row("inductor+cuda+pin_philox", ("unused_draw", "checkpointed_attention"), examples=0),
    _pinned("thunder", "eager", "two_dropouts", "unused_draw", "checkpointed_dropout", examples=1),
    _pinned("nvfuser", "philox", "two_dropouts", "two_reductions", examples=0),
]


def select_rows(names: Iterable[str] | None) -> list[Row]:
    """An executor that is asked for by name must be available: the run cannot pass by its absence."""
    if names is None:
        return DEFAULT_ROWS
    return [_row_named(name) for name in dict.fromkeys(names)]


def _row_named(name: str) -> Row:
    as_executor(name)  # refuses what is unknown or unavailable
    parsed, defaults = parse_name(name), {row.name: row for row in DEFAULT_ROWS}
    return defaults.get(name) or replace(
        _UNPINNED.get(parsed.compiler) or _UNPINNED.get(parsed.base, Row(name)), name=name
    )
