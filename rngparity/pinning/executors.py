"""The pinned form of an executor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from rngparity.backends.executor import Executor
from rngparity.errors import UsageError
from rngparity.pinning.compiling import Compiled
from rngparity.pinning.refusals import checked_streams
from rngparity.running.evidence import Coverage
from rngparity.tracing.dynamo import Observation


def _compile(executor: Executor, streams: str, fn: Callable[..., Any]) -> Any:
    if executor.traits.lowers_programs:
        from rngparity.pinning.fusions import pinned_fusion

        return pinned_fusion(fn, streams)
    return Compiled(fn, executor, streams)


def _coverage(executor: Executor, streams: str, compiled: Any, seen: Observation) -> Coverage:
    coverage = executor.coverage(getattr(compiled, "own", compiled), seen)
    summary = "plain PyTorch" if executor.traits.family == "eager" else coverage.summary
    return replace(coverage, summary=f"{summary}; pinned to {streams} streams")


def pinned(executor: Executor, streams: str) -> Executor:
    """The executor, under its own name, with the draws of whatever it compiles pinned."""
    checked_streams(streams)
    if executor.traits.pinned is not None:
        if executor.traits.pinned != streams:
            raise UsageError(
                f"executor {executor.name!r} is pinned to {executor.traits.pinned} streams already"
            )
        return executor
    traits = replace(executor.traits, coverage=partial(_coverage, executor, streams), pinned=streams)
    return Executor(
        executor.name, partial(_compile, executor, streams), matches_eager=streams == "eager", traits=traits
    )
