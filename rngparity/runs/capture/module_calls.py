"""Swapping `nn.Module.__call__` quickly, as the hooks must around each compiled call."""

import ctypes
import gc
from collections.abc import Callable
from typing import Any

from torch import nn

_NAMESPACE: dict[str, Any] = gc.get_referents(vars(nn.Module))[0]
_type_modified = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))


def set_module_call(function: Callable[..., Any]) -> None:
    """As `nn.Module.__call__ = function`, which takes a microsecond for each subclass that exists.

    That time goes to choosing each one's call slot anew, and the slot is the same for any Python function.
    """
    _NAMESPACE["__call__"], replaced = function, _NAMESPACE["__call__"]
    _type_modified(nn.Module)
    del replaced  # not sooner: the interpreter's caches point to it until then
