"""Marks in torch's generators, which show a "philox" call what its program does to them.

The CPU generator is given a *bookmark*: a state that spells out a key and a count. Whoever saves that state
and restores it, in backward or in another process, has restored the count. What draws from it unseen, such as
another thread, gets numbers that are sound as long as no bookmark is written twice.
"""

import ctypes
from collections.abc import Iterable, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from rngparity.generators.cuda import default_generators, quiet_alias

_HASH_BITS = 40
_TAG = 0xB00C3A  # the top 24 bits of a bookmark's seed
_BLANK_TAG = _TAG + 1
_WORDS_OFFSET = 24  # in the state's bytes, where the twister's words begin; each takes 64 bits and keeps 32
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_NUDGE = 4 * 1_000_003  # farther than real draws move an offset, so that they do not land on a mark


def _seed_of(key: int, draw: int, writer: int) -> int:
    return _TAG << _HASH_BITS | (key + draw + writer * _GOLDEN_RATIO) % (1 << _HASH_BITS)


def _first_words(state: Tensor) -> "ctypes.Array[ctypes.c_uint64]":
    return (ctypes.c_uint64 * 5).from_address(state.data_ptr() + _WORDS_OFFSET)


def write(key: int, draw: int, writer: int = 0) -> int:
    """Bookmark the CPU generator, and give its new seed. `writer` tells apart threads at the same place."""
    seed = _seed_of(key, draw, writer)
    state = torch.default_generator.manual_seed(seed).get_state()
    _first_words(state)[:] = [*divmod(key, 2**32), *divmod(draw, 2**32), writer]
    torch.default_generator.set_state(state)
    return seed


def write_blank(key: int, draw: int) -> None:
    """Leave a bookmark that is no call's place, for a call that has ended at this one."""
    torch.default_generator.manual_seed(_BLANK_TAG << _HASH_BITS | (key + draw + 1) % (1 << _HASH_BITS))


def is_seeded_as_one() -> bool:
    """Whether the CPU generator holds a bookmark, perhaps a blank one or one that has been drawn from."""
    return torch.default_generator.initial_seed() >> _HASH_BITS in (_TAG, _BLANK_TAG)


def is_blank() -> bool:
    return torch.default_generator.initial_seed() >> _HASH_BITS == _BLANK_TAG


def read() -> tuple[int, int] | None:
    """The key and count of the CPU generator's bookmark. One that has been drawn from is none."""
    if torch.default_generator.initial_seed() >> _HASH_BITS != _TAG:
        return None
    state = torch.default_generator.get_state()
    words = _first_words(state)
    key, draw = words[0] << 32 | words[1], words[2] << 32 | words[3]
    return (key, draw) if _seed_of(key, draw, words[4]) == torch.default_generator.initial_seed() else None


CudaMarks = Mapping[int, tuple[int, int]]
"""By device index, a seed and an offset."""


def cuda_state(index: int) -> tuple[int, int]:
    generator = default_generators()[index]
    return generator.initial_seed(), generator.get_offset()


class CudaNudges:
    """Philox draws do not use CUDA's generators, so it would not show if the program restored one.

    Therefore their offsets are nudged forward while a call runs, and put back afterwards.
    """

    _watched: ClassVar[set[int]] = set()
    _true_offsets: ClassVar[dict[tuple[int, int, int], int]] = {}

    @classmethod
    def nudge(cls, drawn_on: Iterable[int] = ()) -> CudaMarks:
        if not default_generators():
            return {}
        cls._watched.update([torch.cuda.current_device(), *drawn_on])
        marks = {}
        for index in cls._watched:
            seed, offset = cuda_state(index)
            marks[index] = seed, (offset + _NUDGE) % 2**64
            cls._true_offsets[(index, *marks[index])] = cls._true_offsets.get((index, seed, offset), offset)
            quiet_alias(default_generators()[index]).set_offset(marks[index][1])
        return marks

    @classmethod
    def undo(cls) -> None:
        for index in cls._watched if cls._true_offsets else ():
            if (offset := cls._true_offsets.get((index, *cuda_state(index)))) is not None:
                quiet_alias(default_generators()[index]).set_offset(offset)
        cls._true_offsets.clear()


def were_set(marks: CudaMarks) -> list[int]:
    """The devices whose generators have been reseeded or rewound since they were marked."""
    now = {index: cuda_state(index) for index in marks}
    return [i for i, (seed, offset) in marks.items() if now[i][0] != seed or now[i][1] < offset]
