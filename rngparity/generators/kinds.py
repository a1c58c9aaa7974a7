"""How to read, write and seed each kind of generator. A new kind is one row of `_KINDS`."""

import ctypes
import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rngparity.core.errors import UsageError

PYTHON_GLOBAL: random.Random = random._inst
NUMPY_GLOBAL: np.random.RandomState = np.random.mtrand._rand


@dataclass(frozen=True)
class GeneratorKind:
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]  # takes any seed that torch takes, and clears cached values
    encode: Callable[[Any], bytes]  # a state as bytes


def _encode_tensor(state: torch.Tensor) -> bytes:
    # `.numpy()` would dispatch an op, which a caller's dispatch mode would see.
    return ctypes.string_at(state.data_ptr(), state.numel())


def _get_random_state(generator: np.random.RandomState) -> dict[str, Any]:
    state: Any = generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        # NumPy reads the key back word by word, many times faster from a list than from an array.
        state["state"]["key"] = state["state"]["key"].tolist()
    return state  # type: ignore[no-any-return]


def _seed_random_state(generator: np.random.RandomState, seed: int) -> None:
    bits = generator._bit_generator
    if isinstance(bits, np.random.MT19937):
        generator.seed(seed % 2**32)
    else:  # RandomState.seed refuses every other bit generator
        generator.set_state({**_seeded_state(bits, seed), "has_gauss": 0, "gauss": 0.0})


def _seeded_state(bits: np.random.BitGenerator, seed: int) -> Any:
    return type(bits)(seed % 2**64).state


# NumPy leaves a cached value in place once it is spent; its flag says whether it still counts.
_FLAG_OF_CACHED = {"gauss": "has_gauss", "uinteger": "has_uint32"}


def _encode_numpy(state: dict[str, Any]) -> bytes:
    """The state, pickled leaf by leaf, since a whole dict's pickle depends on which objects are identical."""
    return b"".join(
        name.encode() + (_encode_numpy(value) if isinstance(value, dict) else _encode_leaf(value))
        for name, value in sorted(state.items())
        if name not in _FLAG_OF_CACHED or state.get(_FLAG_OF_CACHED[name], True)
    )


def _encode_leaf(value: object) -> bytes:
    return pickle.dumps(value.tolist() if isinstance(value, np.ndarray) else value)


def _bits(generator: Any) -> Any:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


_BIT_GENERATOR = GeneratorKind(
    get=lambda generator: _bits(generator).state,
    set=lambda generator, state: setattr(_bits(generator), "state", state),
    seed=lambda generator, seed: setattr(_bits(generator), "state", _seeded_state(_bits(generator), seed)),
    encode=_encode_numpy,
)
_KINDS: dict[type, GeneratorKind] = {
    torch.Generator: GeneratorKind(
        get=lambda generator: generator.get_state(),
        set=lambda generator, state: generator.set_state(state),
        seed=lambda generator, seed: generator.manual_seed(seed),
        encode=_encode_tensor,
    ),
    random.Random: GeneratorKind(
        get=lambda generator: generator.getstate(),
        set=lambda generator, state: generator.setstate(state),
        seed=lambda generator, seed: generator.seed(seed),
        encode=pickle.dumps,
    ),
    np.random.RandomState: GeneratorKind(
        get=_get_random_state,
        set=lambda generator, state: generator.set_state(state),
        seed=_seed_random_state,
        encode=_encode_numpy,
    ),
    np.random.Generator: _BIT_GENERATOR,
    np.random.BitGenerator: _BIT_GENERATOR,
}


def is_generator(obj: object) -> bool:
    """Whether `obj` is a generator whose state can be saved and restored."""
    return issubclass(type(obj), tuple(_KINDS)) and not isinstance(obj, random.SystemRandom)


def kind_of(generator: object, name: str = "the generator") -> GeneratorKind:
    if isinstance(generator, random.SystemRandom):
        raise UsageError(f"{name} is a random.SystemRandom, which has no state to seed or restore")
    for cls, kind in _KINDS.items():
        if issubclass(type(generator), cls):
            return kind
    raise UsageError(
        f"{name} must be a torch.Generator, a random.Random, or NumPy's RandomState, Generator or "
        f"BitGenerator, not {type(generator).__name__}"
    )


# The guard copies NumPy's global state straight from memory, which is many times faster than `get_state`.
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


def peek(generator: object) -> bytes:
    """A state as bytes, quickly and with no write. That of NumPy's global lacks its cached Gaussian."""
    if generator is NUMPY_GLOBAL and np.random.get_bit_generator() is _twister:
        return bytes(_memory)
    kind = kind_of(generator)
    return kind.encode(kind.get(generator))
