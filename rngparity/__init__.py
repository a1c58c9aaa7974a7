"""Find, explain and mend the random-number faults of compiled PyTorch executors.

Names are imported on first use: every pytest run loads the plugin, and must not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rngparity.portable import uniform_like as uniform_like

if TYPE_CHECKING:
    from rngparity import strategies as strategies
    from rngparity.backends.executor import Executor as Executor
    from rngparity.backends.registry import available_executors as available_executors
    from rngparity.backends.registry import executor as executor
    from rngparity.checking import assert_parity as assert_parity
    from rngparity.checking import check as check
    from rngparity.checking import draws as draws
    from rngparity.errors import ExecutorUnavailable as ExecutorUnavailable
    from rngparity.errors import ParityError as ParityError
    from rngparity.errors import ProgramError as ProgramError
    from rngparity.errors import RngParityError as RngParityError
    from rngparity.errors import UsageError as UsageError
    from rngparity.generators import guard as guard
    from rngparity.pinning.api import pin as pin
    from rngparity.pinning.api import pin_backend as pin_backend
    from rngparity.pinning.api import pin_transform as pin_transform
    from rngparity.pinning.refusals import PinError as PinError
    from rngparity.reporting.findings import Finding as Finding
    from rngparity.reporting.report import Report as Report
    from rngparity.tracing.draw import Draw as Draw

_HOMES = {
    "Draw": "tracing.draw",
    "Executor": "backends.executor",
    "ExecutorUnavailable": "errors",
    "Finding": "reporting.findings",
    "ParityError": "errors",
    "PinError": "pinning.refusals",
    "ProgramError": "errors",
    "Report": "reporting.report",
    "RngParityError": "errors",
    "UsageError": "errors",
    "assert_parity": "checking",
    "available_executors": "backends.registry",
    "check": "checking",
    "draws": "checking",
    "executor": "backends.registry",
    "guard": "generators",
    "pin": "pinning.api",
    "pin_backend": "pinning.api",
    "pin_transform": "pinning.api",
    "strategies": "strategies",
    "uniform_like": "portable",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rngparity' has no attribute {name!r}")
    module = import_module(f"rngparity.{_HOMES[name]}")
    globals()[name] = value = module if name == _HOMES[name] else getattr(module, name)
    return value


def __dir__() -> list[str]:
    return __all__
