"""The executor `as_compiled`: the program as its user has compiled or pinned it, in whole or in part.

Each variant compiles the parts anew, with the user's own backends and options. Their caches stay as they are.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from rngparity.backends.executor import Executor, Spelling
from rngparity.backends.front_ends import DYNAMO
from rngparity.backends.parts import Bypass, CompiledPart, Pin
from rngparity.backends.pytorch import graph_coverage
from rngparity.backends.stream_models import ANY_STREAMS, PINNED_STREAMS
from rngparity.compat.patches import replaced
from rngparity.core.evidence import Coverage
from rngparity.core.wording import count
from rngparity.tracing.dynamo import Observation

_NOTHING_COMPILED = Coverage(False, "the program calls nothing that is compiled or pinned")
_NOTHING_RAN = Coverage(False, "the program's compiled parts all ran eagerly")


class _Repinned:
    """A pin's original, compiled again."""

    def __init__(self, pin: Pin, executor: Executor) -> None:
        self.pin, self.calls = pin, 0
        self._executor, self._compiled = executor, executor.compile(pin.original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        return self._compiled(*args, **kwargs)

    def was_more_than_eager(self, seen: Observation) -> bool:
        is_plain = self._executor.is_reference and self._executor.matches_eager
        return bool(self.calls) and not is_plain and self._executor.coverage(self._compiled, seen).compiled


class _Shipped:
    """One variant of the program. As the `standard`, it keeps its pins and runs no compiler."""

    def __init__(
        self, parts: Sequence[CompiledPart], fn: Callable[..., Any], *, standard: bool = False
    ) -> None:
        self._fn, self._parts = fn, parts
        bypassed = [part for part in parts if standard and part.matches_eager]
        self._bypass = Bypass(bypassed)
        self._pins = [
            _Repinned(pin, (pin.executor.standard if standard else None) or pin.executor)
            for pin in (part.pin for part in parts if part not in bypassed)
            if pin is not None
        ]
        self._other_calls = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._bypass.active(), ExitStack() as stack:
            for again in self._pins:
                stack.enter_context(replaced(again.pin, "compiled", again))
            yield

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for again in self._pins:
            again.calls = 0
        before = self._count_calls()
        result = self._fn(*args, **kwargs)
        self._other_calls = self._count_calls() - before
        return result

    def _count_calls(self) -> int:
        return sum(part.calls() for part in self._parts if part.calls is not None)

    def coverage(self, seen: Observation) -> Coverage:
        if not self._parts:
            return _NOTHING_COMPILED
        ran = []
        if (graphs := graph_coverage(self, seen)).compiled:
            ran.append(graphs.summary)
        if pins := sum(again.was_more_than_eager(seen) for again in self._pins):
            ran.append(f"ran {count(pins, 'pinned part')}")
        if self._other_calls:
            ran.append(f"made {count(self._other_calls, 'call')} through thunder.jit")
        return Coverage(True, "; ".join(ran)) if ran else _NOTHING_RAN


def _for_parts(executor: Executor, parts: Sequence[CompiledPart]) -> Executor:
    """It promises what all the parts promise: eager's numbers, or else those of the same pins in eager."""
    others = [part for part in parts if not part.matches_eager]
    fitted = replace(executor, compile=partial(_Shipped, parts), matches_eager=not others, for_parts=None)
    if others and all(part.pin is not None for part in others):
        standard = replace(fitted, name="pinned eager", compile=partial(_Shipped, parts, standard=True))
        return replace(fitted, standard=standard)
    return fitted


def as_compiled(label: str) -> Executor:
    return Executor(
        label,
        partial(_Shipped, ()),
        # A probe is a function of ours, which the user has not compiled.
        front_end=replace(DYNAMO, takes_any_function=False),
        streams=(*ANY_STREAMS, *PINNED_STREAMS),
        measure_coverage=_Shipped.coverage,
        spelling=Spelling("{0}"),
        for_parts=_for_parts,
        around_parts=_Shipped.active,
    )
