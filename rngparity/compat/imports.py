"""Acting on a package as soon as the user's code has imported it, and no sooner."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from rngparity.compat.patches import replaced


class AfterImport:
    """Calls `action(module)` now, if the module is imported already, or else right after its import."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._searching = name, action, False
        if sys.modules.get(name) is not None:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        with replaced(self, "_searching", True):
            spec = find_spec(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:  # one loader may serve many modules
                    self.cancel()
                    self._action(module)

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
