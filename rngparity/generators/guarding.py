"""The guard: snapshot, seed and restore every generator that a program can draw from."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, SupportsIndex, TypeVar, overload

import numpy as np
import torch

from rngparity.core.errors import UsageError
from rngparity.generators.cuda import CudaBlock, default_generators
from rngparity.generators.kinds import (
    NUMPY_GLOBAL,
    NUMPY_GLOBAL_KIND,
    PYTHON_GLOBAL,
    GeneratorKind,
    is_generator,
    kind_of,
)

P = ParamSpec("P")
R = TypeVar("R")

GLOBALS = {"torch": torch.default_generator, "python": PYTHON_GLOBAL, "numpy": NUMPY_GLOBAL}
_GLOBAL_KINDS: list[tuple[object, GeneratorKind]] = [
    (torch.default_generator, kind_of(torch.default_generator)),
    (PYTHON_GLOBAL, kind_of(PYTHON_GLOBAL)),
    (NUMPY_GLOBAL, NUMPY_GLOBAL_KIND),
]

# 2**64 over the golden ratio. It is odd, so seeds at different positions differ from each other and
# from the guard's in their low 32 bits, which are all that a Mersenne Twister of torch or NumPy takes.
_SEED_STRIDE = 0x9E3779B97F4A7C15


def state_of(generator: object) -> object:
    """A picklable copy of the generator's state, cached values included."""
    return kind_of(generator).get(generator)


def set_state(generator: object, state: object) -> None:
    """Put back a state from `state_of`. It can be used again."""
    kind_of(generator).set(generator, state)


def fingerprints(generators: Iterable[object] = ()) -> dict[str, bytes]:
    """The state of every generator, by name. Equal fingerprints mean the same future numbers.

    The names are "torch", "python", "numpy", "cuda:0"... once CUDA has started, and "private 0"...
    """
    kinds = {name: (generator, kind_of(generator)) for name, generator in GLOBALS.items()}
    kinds |= {f"cuda:{i}": (g, kind_of(g)) for i, g in enumerate(default_generators())}
    kinds |= {f"private {i}": pair for i, pair in enumerate(checked_generators(generators))}
    return {name: kind.encode(kind.get(generator)) for name, (generator, kind) in kinds.items()}


def _uncompiled(method: Callable[P, R]) -> Callable[P, R]:
    """The method, hidden from Dynamo, which would compile it anew for each state that it meets.

    The public `torch.compiler.disable` would import Dynamo, which takes seconds, for every user.
    """
    hidden = torch._disable_dynamo(method)

    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        return (hidden if "torch._dynamo" in sys.modules else method)(*args, **kwargs)

    return wrapper


class _Block:
    """One entry into a guard: what it found, and so must put back."""

    def __init__(self, generators: list[tuple[object, GeneratorKind]], seed: int | None) -> None:
        self.states = [(generator, kind, kind.get(generator)) for generator, kind in generators]
        self.numpy_bits = np.random.get_bit_generator()
        self.cuda = CudaBlock(seed)  # last: it is the one step that would need undoing

    def reinstall_numpy_bits(self) -> None:
        if np.random.get_bit_generator() is not self.numpy_bits:
            np.random.set_bit_generator(self.numpy_bits)

    def restore_states(self) -> None:
        """A generator that fails does not keep the others from being restored."""
        self.reinstall_numpy_bits()
        errors = []
        for generator, kind, state in self.states:
            try:
                kind.set(generator, state)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]


class Guard:
    """What `guard` returns. It can be entered any number of times, also while it is entered."""

    def __init__(self, seed: SupportsIndex | None, generators: Iterable[object]) -> None:
        self._seed = None if seed is None else checked_seed(seed)
        private = checked_generators(generators)
        self._generators = private + _GLOBAL_KINDS
        self._seeding = [] if self._seed is None else _seeding_order(self._seed, private)
        self._blocks: list[_Block] = []

    @property
    def seed(self) -> int | None:
        return self._seed

    def __repr__(self) -> str:
        return f"<rngparity.guard seed={self._seed}>"

    @_uncompiled
    def __enter__(self) -> "Guard":
        self._blocks.append(_Block(self._generators, self._seed))
        if self._seed is not None:
            try:
                self.rewind()
            except BaseException:
                self.__exit__()
                raise
        return self

    @_uncompiled
    def __exit__(self, *exception: object) -> None:
        block = self._blocks.pop()
        try:
            block.restore_states()
        finally:
            block.cuda.restore()

    @_uncompiled
    def rewind(self) -> None:
        """Put every generator back to its state at the start of the block."""
        if not self._blocks:
            raise UsageError("rewind() works only inside the guard's block: `with guard() as g: g.rewind()`")
        block = self._blocks[-1]
        if self._seed is None:
            block.restore_states()
        else:
            block.reinstall_numpy_bits()
            for generator, kind, seed in self._seeding:
                kind.seed(generator, seed)
        block.cuda.rewind()

    def __call__(self, fn: Callable[P, R]) -> Callable[P, R]:
        """Decorate `fn`, so that each call is a guarded block."""
        _check_decoratable(fn)

        @functools.wraps(fn)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return fn(*args, **kwargs)

        return guarded


@overload
def guard(seed: SupportsIndex | None = 0, generators: Iterable[object] = ()) -> Guard: ...


@overload
def guard(seed: Callable[P, R]) -> Callable[P, R]: ...


def guard(seed: Any = 0, generators: Iterable[object] = ()) -> Any:
    """Seed every generator for a block or a function, and restore them all afterwards.

    It covers torch's CPU generator, each CUDA device's, Python's `random` and NumPy's global state.
    It never starts CUDA, yet a block that does is seeded.

        with guard(seed=0) as g:
            eager = f(x)
            g.rewind()
            compiled = compiled_f(x)

    Args:
        seed: Any integer that `torch.manual_seed` takes, or None to go on from the current state.
        generators: More generators to cover: `torch.Generator`, `random.Random`, or NumPy's
            `RandomState`, `Generator` or `BitGenerator`. Each gets a seed of its own, derived from
            `seed` and its position.
    """
    if callable(seed) or isinstance(seed, classmethod):  # a bare `@guard`
        return Guard(0, generators)(seed)
    return Guard(seed, generators)


def checked_seed(seed: Any) -> int:
    """The seed as a plain int, or a UsageError."""
    try:
        value = operator.index(seed)
    except TypeError:
        value = None
    if value is None or isinstance(seed, bool):
        hint = "; pass generators as generators=[...]" if is_generator(seed) else ""
        raise UsageError(f"seed must be an integer, not {type(seed).__name__}{hint}")
    if not -(2**63) <= value < 2**64:
        raise UsageError("seed must lie between -2**63 and 2**64 - 1, as for torch.manual_seed")
    return value


def _seeding_order(
    seed: int, private: list[tuple[object, GeneratorKind]]
) -> list[tuple[object, GeneratorKind, int]]:
    """Each generator with its seed. Where entries share a state, a default one or else the first wins."""
    order = [(generator, kind, seed) for generator, kind in _GLOBAL_KINDS]
    for position, (generator, kind) in enumerate(private, start=1):
        order.insert(0, (generator, kind, (seed + position * _SEED_STRIDE) % 2**64))
    return order


def checked_generators(generators: Iterable[object]) -> list[tuple[object, GeneratorKind]]:
    if isinstance(generators, tuple) and not generators:  # the usual case, kept quick
        return []
    if isinstance(generators, set | frozenset):
        raise UsageError(
            "generators must be a list or tuple, not a set: each one's position decides its seed"
        )
    if not isinstance(generators, Iterable):
        raise UsageError(
            f"generators must be a list or tuple, as in generators=[g], not {type(generators).__name__}"
        )
    return [(generator, kind_of(generator, f"generators[{i}]")) for i, generator in enumerate(generators)]


def _check_decoratable(fn: object) -> None:
    if isinstance(fn, classmethod | staticmethod):
        raise UsageError(f"put @guard below @{type(fn).__name__}, directly on the function")
    if isinstance(fn, type) or not callable(fn):
        raise UsageError(f"guard decorates functions and methods, not {fn!r}")
    if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        raise UsageError(
            f"guard cannot decorate {getattr(fn, '__qualname__', fn)}: the body of a generator function or "
            "coroutine runs after the call has returned, in turns with other code. "
            "Put `with guard():` around the code that runs it to its end."
        )
