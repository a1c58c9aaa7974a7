"""The paths at which earlier releases defined public names. Users' imports and pickles still hold them."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_MOVED_MODULES = {
    "rngparity.errors": "rngparity.core.errors",
    "rngparity.pinning.refusals": "rngparity.pinning.common.refusals",
    "rngparity.plugin": "rngparity.pytest_plugin.hooks",
    "rngparity.portable": "rngparity.core.portable",
    "rngparity.reporting": "rngparity.report",
    "rngparity.reporting.accepted": "rngparity.report.accepted",
    "rngparity.reporting.accuracy": "rngparity.report.accuracy",
    "rngparity.reporting.findings": "rngparity.report.findings",
    "rngparity.reporting.report": "rngparity.report.report",
    "rngparity.running.evidence": "rngparity.core.evidence",
    "rngparity.tracing.draw": "rngparity.core.draws",
}
_MOVED_NAMES = {
    "rngparity.backends.executor.Traits": "types:SimpleNamespace",  # `Executor.__setstate__` reads it
    "rngparity.backends.registry.executor": "rngparity.pinning.executors:executor",
    "rngparity.report.report.ExecutorReport": "rngparity.report.results:ExecutorReport",
    "rngparity.report.report.Outcome": "rngparity.report.results:Outcome",
}


class _OldModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED_MODULES[module.__name__])


def keep_old_modules_importable() -> None:
    """Make each old path give the very module that took its place."""
    sys.meta_path.insert(0, _OldModules())  # first, or an old package's files would be loaded a second time


def moved_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module from which a released name has moved."""

    def find(name: str) -> Any:
        if f"{module}.{name}" not in _MOVED_NAMES:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return resolve_name(_MOVED_NAMES[f"{module}.{name}"])

    return find
