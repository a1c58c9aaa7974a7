"""Find, explain and mend the random-number faults of compiled PyTorch executors.

Names are imported on first use: every pytest run loads the plugin, and must not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rngparity.generators import guard as guard

_HOMES = {
    "guard": "generators",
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
