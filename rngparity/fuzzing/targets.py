"""An executor as the fuzzer is told of it: `NAME[+MODE][@SHARE]`."""

import re
from dataclasses import dataclass
from functools import cache

from rngparity.backends import registry
from rngparity.backends.executor import Executor
from rngparity.backends.names import ExecutorName, parse_name
from rngparity.core.errors import UsageError
from rngparity.pinning.executors import as_executor

# A compile that needs a C++ compiler takes ten times as long as one that does not.
_DEFAULT_SHARES = {"inductor": 0.1, "inductor_fallback": 0.1, "thunder_compile": 0.05, "cudagraphs": 0.05}


@dataclass(frozen=True)
class Target:
    """An executor, and the share of a campaign's programs that it gets."""

    parts: ExecutorName
    share: float = 1.0

    @property
    def name(self) -> str:
        return str(self.parts)

    @property
    def executor(self) -> Executor:
        return _executor(self.name)


def parse(specification: str) -> Target:
    name, has_share, share = specification.partition("@")
    try:
        parts = parse_name(name)
    except UsageError as error:
        raise UsageError(f"{error} Here an executor is NAME[+MODE][@SHARE], as in inductor@0.1") from None
    if has_share and not (re.fullmatch(r"\d*\.?\d+", share) and 0 < float(share) <= 1):
        raise UsageError(f"a share is a number above 0 and at most 1, not {share!r}")
    _executor(name)  # an unavailable one is refused now, and not by a worker
    return Target(parts, float(share or 1))


def default_targets() -> list[Target]:
    names = [*map(ExecutorName, registry.default_names()), ExecutorName("nvfuser_direct", explicit=True)]
    available = [name for name in names if not registry.unavailable_reason(name.base)]
    targets = (Target(name, _DEFAULT_SHARES.get(name.base, 1.0)) for name in available)
    return [target for target in targets if not target.executor.is_reference]


_executor = cache(as_executor)
