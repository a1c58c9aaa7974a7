"""Find, explain and mend the random-number faults of compiled PyTorch executors.

Names are imported on first use: every pytest run loads the plugin, and must not pay for torch.
CONTRIBUTING.md describes the layers of this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rngparity.compat.released import keep_old_modules_importable
from rngparity.core.errors import ExecutorUnavailable as ExecutorUnavailable
from rngparity.core.errors import HarnessError as HarnessError
from rngparity.core.errors import ParityError as ParityError
from rngparity.core.errors import PinError as PinError
from rngparity.core.errors import ProgramError as ProgramError
from rngparity.core.errors import RngParityError as RngParityError
from rngparity.core.errors import UsageError as UsageError
from rngparity.core.portable import uniform_like as uniform_like

if TYPE_CHECKING:
    from rngparity import strategies as strategies
    from rngparity.backends.executor import Executor as Executor
    from rngparity.backends.registry import available_executors as available_executors
    from rngparity.checking import assert_parity as assert_parity
    from rngparity.checking import check as check
    from rngparity.checking import draws as draws
    from rngparity.core.draws import Draw as Draw
    from rngparity.generators import guard as guard
    from rngparity.generators.saving import get_state as get_state
    from rngparity.generators.saving import set_state as set_state
    from rngparity.pinning.api import pin as pin
    from rngparity.pinning.api import pin_backend as pin_backend
    from rngparity.pinning.api import pin_info as pin_info
    from rngparity.pinning.api import pin_transform as pin_transform
    from rngparity.pinning.chosen_keys import keyed as keyed
    from rngparity.pinning.executors import executor as executor
    from rngparity.report.findings import Finding as Finding
    from rngparity.report.report import Report as Report
    from rngparity.runs.auditing import audit as audit
    from rngparity.runs.comparison.diffing import diff as diff
    from rngparity.runs.recording import mark_step as mark_step
    from rngparity.runs.recording import record as record

_HOMES = {
    "Draw": "core.draws",
    "Executor": "backends.executor",
    "Finding": "report.findings",
    "Report": "report.report",
    "assert_parity": "checking",
    "audit": "runs.auditing",
    "available_executors": "backends.registry",
    "check": "checking",
    "diff": "runs.comparison.diffing",
    "draws": "checking",
    "executor": "pinning.executors",
    "get_state": "generators.saving",
    "guard": "generators",
    "keyed": "pinning.chosen_keys",
    "mark_step": "runs.recording",
    "pin": "pinning.api",
    "pin_backend": "pinning.api",
    "pin_info": "pinning.api",
    "pin_transform": "pinning.api",
    "record": "runs.recording",
    "set_state": "generators.saving",
    "strategies": "strategies",
}

__all__ = ["ExecutorUnavailable", "HarnessError", "ParityError", "PinError", "ProgramError", "RngParityError"]
__all__ += ["UsageError", "uniform_like", *_HOMES]

keep_old_modules_importable(__path__)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rngparity' has no attribute {name!r}")
    module = import_module(f"rngparity.{_HOMES[name]}")
    globals()[name] = value = module if name == _HOMES[name] else getattr(module, name)
    return value


def __dir__() -> list[str]:
    return __all__
