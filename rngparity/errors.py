"""Misuse and a broken promise are different errors, so that a test cannot mistake one for the other."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rngparity.reporting.report import Report


class RngParityError(Exception):
    """Base of every error that is not a verdict."""


class UsageError(RngParityError, ValueError, TypeError):
    """An argument makes no sense. It is both built-in kinds, so that either `except` catches it."""


class ExecutorUnavailable(UsageError):
    """The executor is unknown, or cannot run on this machine."""


class ProgramError(UsageError):
    """The program fails in plain eager PyTorch, so there is nothing to compare with."""


class ParityError(AssertionError):
    """Raised by `assert_parity` when the report is not ok."""

    def __init__(self, report: "Report") -> None:
        super().__init__(report)
        self.report = report
