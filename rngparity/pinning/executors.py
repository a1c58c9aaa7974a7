"""The pinned form of an executor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from rngparity.backends import registry
from rngparity.backends.executor import Executor
from rngparity.backends.front_ends import DYNAMO, GENERATED_PROGRAMS, TORCH_CALLS
from rngparity.backends.names import parse_name
from rngparity.backends.stream_models import PINNED_STREAMS
from rngparity.core.errors import UsageError
from rngparity.core.evidence import Coverage
from rngparity.pinning.common.refusals import checked_streams
from rngparity.pinning.functions import PinnedFunction
from rngparity.pinning.fusions import pinned_fusion
from rngparity.tracing.dynamo import Observation


def _compile(executor: Executor, streams: str, fn: Callable[..., Any], *, is_shared: bool = False) -> Any:
    if reason := executor.refuses(fn):
        raise UsageError(f"{executor.name} cannot be given this function: {reason}")
    if executor.front_end == GENERATED_PROGRAMS:
        return pinned_fusion(fn, streams)
    return PinnedFunction(fn, executor, streams, is_shared=is_shared)


def _coverage(executor: Executor, streams: str, compiled: Any, seen: Observation) -> Coverage:
    coverage = executor.coverage(getattr(compiled, "own", compiled), seen)
    summary = "plain PyTorch" if executor.is_reference else coverage.summary
    return replace(coverage, summary=f"{summary}; pinned to {streams} streams")


def pinned(executor: Executor, streams: str) -> Executor:
    """The executor, under its own name, with the draws of whatever it compiles pinned."""
    checked_streams(streams)
    if executor.keeps_parts:
        raise UsageError(
            f"{executor.name} compiles nothing itself, so it cannot be pinned: pin the program or its parts "
            "with rngparity.pin and another executor"
        )
    if executor.pinned is not None:
        if executor.pinned != streams:
            raise UsageError(f"executor {executor.name!r} is pinned to {executor.pinned} streams already")
        return executor
    return replace(
        executor,
        compile=partial(_compile, executor, streams),
        matches_eager=streams == "eager",
        # An executor that traces by itself is given Dynamo's graphs, once they are pinned.
        front_end=DYNAMO if executor.front_end == TORCH_CALLS else executor.front_end,
        measure_coverage=partial(_coverage, executor, streams),
        streams=(*PINNED_STREAMS, *executor.streams) if streams == "philox" else executor.streams,
        compiled=None,
        pinned=streams,
        standard=None if streams == "eager" or executor.is_reference else _pinned_eager(),
    )


def _pinned_eager() -> Executor:
    return executor("eager+pin_philox", "pinned eager")


def executor(name: str, label: str | None = None, **options: Any) -> Executor:
    """The executor of this name, with options for its compiler, as in `executor("inductor", dynamic=True)`.

    Args:
        name: `NAME[+cuda][+explicit][+pin_eager | +pin_philox]`. NAME is built in, or `module:attribute`.
        label: Its name in reports, which tells two configurations apart.
    """
    parsed = parse_name(name)
    unpinned = registry.unpinned_executor(parsed, name if label is None else label, options)
    return unpinned if parsed.pin is None else pinned(unpinned, parsed.pin)


def as_executor(given: str | Executor) -> Executor:
    return given if isinstance(given, Executor) else executor(given)
