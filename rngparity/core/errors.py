"""Misuse, a broken promise and a bug of our own are different errors, so that none is taken for another."""

import traceback
from typing import Any

from rngparity.core.wording import describe


class RngParityError(Exception):
    """Base of every error that is not a verdict."""


class UsageError(RngParityError, ValueError, TypeError):
    """An argument makes no sense. It is both built-in kinds, so that either `except` catches it."""


class ExecutorUnavailable(UsageError):
    """The executor is unknown, or cannot run on this machine."""


class ProgramError(UsageError):
    """The program fails in plain eager PyTorch, so there is nothing to compare with."""


class PinError(RngParityError, RuntimeError):
    """A draw cannot be pinned. The message gives its source line."""


class HarnessError(RngParityError):
    """A bug in rngparity itself. The message holds the traceback, so that it survives any report or pipe."""

    @classmethod
    def of(cls, error: BaseException) -> "HarnessError":
        if isinstance(error, HarnessError):
            return error
        lines = "".join(traceback.format_exception(error)).rstrip()
        return cls(f"a bug in rngparity, not in the program or the executor: {describe(error)}\n{lines}")


class ParityError(AssertionError):
    """Raised by `assert_parity` when the report is not ok."""

    def __init__(self, report: Any) -> None:
        super().__init__(report)
        self.report = report
