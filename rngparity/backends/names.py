"""The one grammar for naming an executor: `NAME[+cuda][+explicit][+pin_eager | +pin_philox]`."""

import re
from dataclasses import dataclass

from rngparity.core.errors import ExecutorUnavailable, UsageError

GRAMMAR = "NAME[+cuda][+explicit][+pin_eager | +pin_philox]"

_BASE = re.compile(r"[\w.]+(?::[\w.]+)?")
_PINS = {"pin_eager": "eager", "pin_philox": "philox"}


@dataclass(frozen=True)
class ExecutorName:
    """A parsed name. As a string it is the text that was given.

    Attributes:
        base: A built-in executor's name, or `module:attribute` for a user's own.
        explicit: It is told each draw's offset.
        pin: The kind of streams that it is pinned to.
        cuda: Programs are moved to a GPU, or else to the simulated device.
    """

    base: str
    explicit: bool = False
    pin: str | None = None
    cuda: bool = False

    def __str__(self) -> str:
        return (
            self.compiler + ("+explicit" if self.explicit else "") + (f"+pin_{self.pin}" if self.pin else "")
        )

    @property
    def compiler(self) -> str:
        """The name without the modes that mend its streams."""
        return f"{self.base}+cuda" if self.cuda else self.base

    @property
    def is_users(self) -> bool:
        return ":" in self.base

    @property
    def numbers_its_draws(self) -> bool:
        """Whether the draws are numbered before a compiler sees them, so that no known fault excuses it."""
        return self.explicit or self.pin is not None


def parse_name(text: object) -> ExecutorName:
    if not isinstance(text, str):
        raise UsageError(f"an executor is a name or an rngparity.Executor, not {text!r}")
    base, *modes = text.split("+")
    pins = [_PINS[mode] for mode in modes if mode in _PINS]
    name = ExecutorName(base, "explicit" in modes, pins[0] if pins else None, "cuda" in modes)
    if _BASE.fullmatch(base) and str(name) == text:
        return name
    mistake = ""
    if strange := [mode for mode in modes if mode not in ("cuda", "explicit", *_PINS)]:
        mistake = f" It has the unknown mode {strange[0]!r}."
    elif len(pins) > 1:
        mistake = f" {name} is pinned already."
    raise ExecutorUnavailable(
        f"unknown executor {text!r}.{mistake} An executor is {GRAMMAR}, and NAME may be module:attribute."
    )
