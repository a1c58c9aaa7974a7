"""What an executor is."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from rngparity.backends.front_ends import DETECTED, Compile, FrontEnd
from rngparity.backends.stream_models import ANY_STREAMS, Style
from rngparity.compat.released import moved_names
from rngparity.core.errors import UsageError
from rngparity.core.evidence import Coverage, Segment
from rngparity.tracing.dynamo import Observation

__getattr__ = moved_names(__name__)


class Spelling(NamedTuple):
    """How a script without rngparity compiles the function `{0}`, and what it imports for that."""

    expression: str
    imports: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Executor:
    """A way to run a function. A user's own needs only the first four attributes.

    Attributes:
        name: How reports call it.
        compile: Takes a function, or a module, and returns a callable with the same arguments.
        matches_eager: Hold it to eager's very numbers.
        compiled: Asked after each call, with the callable that `compile` returned, whether compiled code
            really ran. Without it the executor is trusted, and the report says so.
        front_end: How its draws are found and exposed.
        streams: The ways in which it may make its draws' numbers.
        measure_coverage: In place of `compiled`: how much a call compiled, from that callable and the graphs
            that ran.
        record_segments: Opens a block in which the segments of each fusion are noted.
        device: Where programs must run. They are moved there.
        is_reference: It is eager itself, whose passing shows nothing about a compiler.
        pinned: The kind of streams that it is pinned to.
        standard: The executor whose numbers it promises, if those are not plain eager's.
        remedy: Gives a form of it with stable streams, and the call that makes that. It precedes `pin`.
        without_gpu: Gives what `pin` uses in its place where there is no GPU, and a sentence that says so.
        caveat: What `pin` should warn of after the first call, from the callable that `compile` returned.
        for_parts: Takes the executor, and gives its form for a program with these `CompiledPart`s.
        around_parts: Opens a block, from the callable that `compile` returned, in which those parts run.
            Without it they are bypassed.
        built_in: Its row in the registry, which only this package reads.
        has_options: It is a built-in one with options, so its name alone does not make it.
    """

    name: str
    compile: Compile
    _: KW_ONLY
    matches_eager: bool = False
    compiled: Callable[..., bool] | None = None
    front_end: FrontEnd = DETECTED
    streams: tuple[Style, ...] = ANY_STREAMS
    measure_coverage: Callable[[Any, Observation], Coverage] | None = None
    record_segments: Callable[[], AbstractContextManager[list[tuple[Segment, ...]]]] | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    has_autograd: bool = True
    is_reference: bool = False
    pinned: str | None = None
    standard: "Executor | None" = None
    remedy: "Callable[[], tuple[Executor, str]] | None" = None
    without_gpu: "Callable[[], tuple[Executor, str]] | None" = None
    caveat: Callable[[Any], str | None] | None = None
    spelling: Spelling | None = None
    for_parts: "Callable[[Executor, Sequence[Any]], Executor] | None" = None
    around_parts: Callable[[Any], AbstractContextManager[None]] | None = None
    built_in: str | None = None
    has_options: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise UsageError(f"an executor's name must be a non-empty string, not {self.name!r}")
        if not callable(self.compile):
            raise UsageError(f"executor {self.name!r}: compile must be callable, not {self.compile!r}")
        if self.compiled is not None and not callable(self.compiled):
            raise UsageError(f"executor {self.name!r}: compiled must be a callback, not {self.compiled!r}")

    def __repr__(self) -> str:
        shown = (
            f"{name}={getattr(self, name)!r}" for name in ("name", "compile", "matches_eager", "compiled")
        )
        return f"Executor({', '.join(shown)})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled, in place of the operations, `traits` that name the built-in executor."""
        family = getattr(state.pop("traits", None), "family", None)
        if family is not None:
            make = resolve_name("rngparity.backends.registry:BUILT_IN")[family].make
            state = vars(make(family)) | {"built_in": family} | state
        vars(self).update(state)

    @property
    def in_advice(self) -> str:
        """How it stands as an argument of a call that a report advises."""
        is_named = self.name.removesuffix("+cuda") == self.built_in and not self.has_options
        return f'"{self.built_in}"' if is_named else f"<the executor {self.name!r}>"

    @property
    def keeps_parts(self) -> bool:
        """Whether it runs what the user has compiled or pinned, and compiles nothing of its own."""
        return self.around_parts is not None

    def refuses(self, fn: Callable[..., Any]) -> str | None:
        """Why it cannot be given this function."""
        takes_it = self.front_end.takes_any_function or self.keeps_parts or hasattr(fn, "program")
        return None if takes_it else "it takes generated programs only"

    def coverage(self, compiled: Any, seen: Observation) -> Coverage:
        """How much of the call that has just returned was compiled."""
        if self.measure_coverage is not None:
            return self.measure_coverage(compiled, seen)
        if self.compiled is None:
            return Coverage(True, "compilation was not verified: the executor has no `compiled` callback")
        takes_the_callable = bool(inspect.signature(self.compiled).parameters)
        if self.compiled(compiled) if takes_the_callable else self.compiled():
            return Coverage(True, "compiled, by the word of its `compiled` callback")
        return Coverage(False, "its `compiled` callback says that nothing was compiled")
