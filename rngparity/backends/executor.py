"""What an executor is."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from rngparity.errors import UsageError
from rngparity.running.evidence import Coverage
from rngparity.tracing.dynamo import Observation

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Traits:
    """What rngparity knows of a built-in executor.

    Attributes:
        family: The built-in name, whatever the label.
        coverage: How much a call compiled, from the compiled callable and the graphs that ran.
        cuda: Whether the program is moved to a GPU, and whether the simulated device will do.
        segments: It runs nvFuser, whose cuts are recorded.
        lowers_programs: It takes generated programs only.
        pinned: The streams that it is pinned to, if any.
    """

    family: str | None = None
    coverage: Callable[[Any, Observation], Coverage] | None = None
    cuda: Literal["no", "real", "real or simulated"] = "no"
    segments: bool = False
    lowers_programs: bool = False
    has_autograd: bool = True
    pinned: str | None = None


@dataclass(frozen=True)
class Executor:
    """A way to run a function.

    Attributes:
        name: How reports call it.
        compile: Takes a function, or a module, and returns a callable with the same arguments.
        matches_eager: Hold it to eager's very numbers.
        compiled: Asked after each call, with the callable that `compile` returned, whether compiled code
            really ran. Without it the executor is trusted, and the report says so.
    """

    name: str
    compile: Compile
    _: KW_ONLY
    matches_eager: bool = False
    compiled: Callable[..., bool] | None = None
    traits: Traits = field(default=Traits(), repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise UsageError(f"an executor's name must be a non-empty string, not {self.name!r}")
        if not callable(self.compile):
            raise UsageError(f"executor {self.name!r}: compile must be callable, not {self.compile!r}")
        if self.compiled is not None and not callable(self.compiled):
            raise UsageError(f"executor {self.name!r}: compiled must be a callback, not {self.compiled!r}")

    def coverage(self, compiled: Any, seen: Observation) -> Coverage:
        if self.traits.coverage is not None:
            return self.traits.coverage(compiled, seen)
        if self.compiled is None:
            return Coverage(True, "compilation was not verified: the executor has no `compiled` callback")
        if self.compiled(*[compiled][: len(inspect.signature(self.compiled).parameters)]):
            return Coverage(True, "compiled, by the word of its `compiled` callback")
        return Coverage(False, "its `compiled` callback says that nothing was compiled")
