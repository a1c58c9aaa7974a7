"""Whose fault an exception is.

Every call into a program or an executor goes through `under_test`, which turns what they raise into `Raised`.
Any other exception is therefore a bug of ours. Where they call back into us, `own_code` marks that as ours.
"""

import dis
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from rngparity.core.errors import HarnessError, RngParityError
from rngparity.core.wording import describe

T = TypeVar("T")

_PACKAGE = Path(__file__).parents[1]
_OURS = f"{_PACKAGE}/"
_PROGRAMS_TO_CHECK = tuple(f"{_PACKAGE / name}/" for name in ("suite", "cli", "verification"))
_SLIPS = (AssertionError, AttributeError, KeyError, NameError, StopIteration)
"""Torch's kernels raise none of these, so if one of our frames raised it, the bug is ours."""
_SLIPS_OR_REFUSALS = (ArithmeticError, IndexError, TypeError, ValueError)
"""These are ours too, unless we raised them on purpose or only handed the program's arguments on."""


class Raised(Exception):
    """The program or the executor raised `error`."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(describe(error))
        self.error = error


def is_harness(file: str) -> bool:
    """Whether the source file is rngparity's, other than the programs that it brings along to be checked."""
    return file.startswith(_OURS) and not file.startswith(_PROGRAMS_TO_CHECK)


def under_test(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a program or an executor. Raises `Raised`, or `HarnessError` if we failed inside the call."""
    try:
        return function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        if (bug := _bug_behind(error)) is not None:
            raise HarnessError.of(bug) from bug.__cause__
        raise Raised(error) from error


@contextmanager
def own_code() -> Iterator[None]:
    """A block or, as a decorator, a function in which whatever goes wrong by accident is a `HarnessError`."""
    try:
        yield
    except RngParityError:
        raise
    except Exception as error:
        raise HarnessError.of(error) from error


def _is_our_slip(error: BaseException) -> bool:
    origin = error.__traceback__
    while origin is not None and origin.tb_next is not None:
        origin = origin.tb_next
    if origin is None or (code := origin.tb_frame.f_code).co_filename == __file__:
        return False
    if not is_harness(code.co_filename) or isinstance(error, RngParityError):
        return False
    is_meant = dis.opname[code.co_code[origin.tb_lasti]] in ("RAISE_VARARGS", "CALL_FUNCTION_EX")
    return isinstance(error, _SLIPS) or (isinstance(error, _SLIPS_OR_REFUSALS) and not is_meant)


def _bug_behind(error: BaseException | None) -> BaseException | None:
    """Compilers wrap what their callbacks raise, so the whole chain is searched."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, HarnessError) or _is_our_slip(error):
            return error
        error = error.__cause__ or error.__context__
    return None
