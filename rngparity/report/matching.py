"""The one matcher of problems against a list: a team's accepted findings, or executors' known faults."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from rngparity.core.verdicts import Cause

ANY_PROPERTY = "any"
"""For a crash, which shows in every property."""


@dataclass(frozen=True)
class Problem:
    """Something that keeps a property from passing: a finding, a crash or a doubt.

    Attributes:
        ops: Those of the draws involved.
        is_harness_bug: It is rngparity's own fault, which no list excuses.
    """

    property: str
    cause: Cause
    message: str
    ops: frozenset[str] = frozenset()
    is_harness_bug: bool = False


@dataclass(frozen=True)
class Pattern:
    """The problems that one entry of a list stands for.

    Attributes:
        programs: Their names. None means every program.
        op: One of the draws involved must be of this op.
        message: A regular expression that must occur in the problem's message.
    """

    executors: Collection[str]
    properties: Collection[str]
    cause: str
    programs: Collection[str] | None = None
    op: str | None = None
    message: str | None = None

    def applies_to(self, executor: str, program: str | None) -> bool:
        """A program that is None has no name, and might be like any that the entry lists."""
        return executor in self.executors and (self.programs is None or program in (None, *self.programs))

    def matches(self, executor: str, program: str | None, problem: Problem) -> bool:
        return (
            self.applies_to(executor, program)
            and not problem.is_harness_bug
            and problem.cause == self.cause
            and (problem.property in self.properties or ANY_PROPERTY in self.properties)
            and (self.op is None or problem.cause is Cause.CRASHED or self.op in problem.ops)
            and re.search(self.message or "", problem.message) is not None
        )
