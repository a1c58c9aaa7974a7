"""A quick snapshot of NumPy's global state, for the guard.

`get_state` and `set_state` move the Mersenne Twister's words one Python object at a time, which
would be the larger part of a guard's cost. This copies them as bytes, through the address that
NumPy publishes for its C interface. A global bit generator that the user installed takes the slow way.
"""

import ctypes
from dataclasses import replace
from typing import Any

import numpy as np

from rngparity.generator_kinds import NUMPY_GLOBAL, kind_of

_KEY_WORDS = 624
_MT19937State = ctypes.c_uint32 * (_KEY_WORDS + 1)  # struct { uint32_t key[624]; int pos; }
_ANY_KEY = [0] * _KEY_WORDS
_SLOW = kind_of(NUMPY_GLOBAL)

_twister: Any = np.random.get_bit_generator()  # this reference keeps the memory alive
if type(_twister) is not np.random.MT19937:
    _twister = np.random.MT19937()
_memory = memoryview(_MT19937State.from_address(_twister.ctypes.state_address)).cast("B")


def _get(generator: np.random.RandomState) -> Any:
    if np.random.get_bit_generator() is not _twister:
        return _SLOW.get(generator)
    words = bytes(_memory)
    # The cached Gaussian lies outside that memory. If there is one, it is drawn without using a word.
    gaussian = generator.standard_normal()
    state = words, gaussian if bytes(_memory) == words else None
    _set(generator, state)
    return state


def _set(generator: np.random.RandomState, state: Any) -> None:
    if isinstance(state, dict):
        _SLOW.set(generator, state)
        return
    words, gaussian = state
    if gaussian is None:
        generator.seed(0)  # the quickest way to empty the cache
    else:
        generator.set_state(("MT19937", _ANY_KEY, 0, 1, gaussian))  # type: ignore[arg-type]
    _memory[:] = words


NUMPY_GLOBAL_KIND = replace(_SLOW, get=_get, set=_set)
