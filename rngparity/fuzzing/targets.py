"""An executor as the fuzzer is told of it: `NAME[+MODE][@SHARE]`."""

import re
from dataclasses import dataclass
from functools import cache

from rngparity.backends import registry
from rngparity.backends.executor import Executor
from rngparity.core.errors import UsageError
from rngparity.pinning.executors import as_executor

MODES = ("explicit", "pin_eager", "pin_philox")

_SPECIFICATION = re.compile(r"(?P<base>[\w.]+(?::[\w.]+)?)(?:\+(?P<mode>\w+))?(?:@(?P<share>.*))?", re.ASCII)
# A compile that needs a C++ compiler takes ten times as long as one that does not.
_DEFAULT_SHARES = {"inductor": 0.1, "inductor_fallback": 0.1, "thunder_compile": 0.05, "cudagraphs": 0.05}


@dataclass(frozen=True)
class Target:
    """Attributes:
    base: A built-in executor's name, or `module:attribute` of a user's `Executor`.
    share: Of a campaign's programs, those that it gets.
    """

    base: str
    mode: str | None = None
    share: float = 1.0

    @property
    def name(self) -> str:
        return f"{self.base}+{self.mode}" if self.mode else self.base

    @property
    def pin(self) -> str | None:
        return self.mode.removeprefix("pin_") if self.mode and self.mode != "explicit" else None

    @property
    def executor(self) -> Executor:
        return _executor(self)

    @property
    def device(self) -> str:
        return self.executor.device


def parse(specification: str) -> Target:
    found = _SPECIFICATION.fullmatch(specification)
    if not found:
        raise UsageError(f"an executor is NAME[+MODE][@SHARE], as in inductor@0.1, not {specification!r}")
    if found["mode"] not in (None, *MODES):
        raise UsageError(f"unknown mode {found['mode']!r} in {specification!r}: use {', '.join(MODES)}")
    if found["mode"] == "explicit" and found["base"] != "nvfuser_direct":
        raise UsageError(f"only nvfuser_direct has explicit offsets; try {found['base']}+pin_philox")
    share = found["share"]
    if share is not None and not (re.fullmatch(r"\d*\.?\d+", share) and 0 < float(share) <= 1):
        raise UsageError(f"a share is a number above 0 and at most 1, not {share!r}")
    target = Target(found["base"], found["mode"], float(share or 1))
    _executor(target)  # an unavailable one is refused now, and not by a worker
    return target


def default_targets() -> list[Target]:
    names = [name for name in registry.default_names() if not registry.unavailable_reason(name)]
    names = [name for name in names if not as_executor(name).is_reference]
    targets = [Target(name, share=_DEFAULT_SHARES.get(name, 1.0)) for name in names]
    return targets + [Target("nvfuser_direct", "explicit")] * ("nvfuser_direct" in names)


@cache
def _executor(target: Target) -> Executor:
    return as_executor(target.name)
