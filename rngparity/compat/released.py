"""The paths at which earlier releases defined public names. Users' imports and pickles still hold them."""

import sys
from collections.abc import Callable, MutableSequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_MOVED_MODULES = {
    "rngparity.errors": "rngparity.core.errors",
    "rngparity.pinning.refusals": "rngparity.pinning.common.refusals",
    "rngparity.plugin": "rngparity.pytest_plugin.hooks",
    "rngparity.portable": "rngparity.core.portable",
    "rngparity.reporting.accepted": "rngparity.report.accepted",
    "rngparity.reporting.accuracy": "rngparity.report.accuracy",
    "rngparity.reporting.findings": "rngparity.report.findings",
    "rngparity.reporting.report": "rngparity.report.report",
    "rngparity.running.evidence": "rngparity.core.evidence",
    "rngparity.tracing.draw": "rngparity.core.draws",
}
_MOVED_NAMES = {
    "rngparity.backends.executor.Traits": "types:SimpleNamespace",  # `Executor.__setstate__` reads it
    "rngparity.backends.pytorch._coverage": "rngparity.backends.pytorch:graph_coverage",  # in pickles
    "rngparity.backends.registry.executor": "rngparity.pinning.executors:executor",
    "rngparity.report.report.ExecutorReport": "rngparity.report.results:ExecutorReport",
    "rngparity.report.report.Outcome": "rngparity.report.results:Outcome",
}
_MOVED_PACKAGE = "rngparity.reporting"


class _OldModules(Loader):
    """Finds them at the entry of a package's `__path__` that is this file, so it sees no other import."""

    def __init__(self, entry: str) -> None:
        if entry != __file__:
            raise ImportError(entry)

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        is_package = name == _MOVED_PACKAGE
        return ModuleSpec(name, self, is_package=is_package) if is_package or name in _MOVED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _MOVED_PACKAGE:
            keep_old_modules_importable(module.__path__)
        else:
            sys.modules[module.__name__] = import_module(_MOVED_MODULES[module.__name__])


def keep_old_modules_importable(package_path: MutableSequence[str]) -> None:
    """Make each old path in a package give the very module that took its place."""
    if _OldModules not in sys.path_hooks:
        sys.path_hooks.append(_OldModules)
    package_path.append(__file__)


def moved_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module from which a released name has moved."""

    def find(name: str) -> Any:
        if f"{module}.{name}" not in _MOVED_NAMES:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return resolve_name(_MOVED_NAMES[f"{module}.{name}"])

    return find
