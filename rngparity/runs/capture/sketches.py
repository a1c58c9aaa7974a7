"""Fingerprints of tensors, computed on their own device with no wait for it.

A *sketch* is a fixed random projection onto a few numbers. It is linear, so two sketches lie about as far
apart, for their size, as the tensors do: that tells rounding from a real difference. A *checksum* or a
*digest* tells only whether any bit differs. The projections are a part of the format, and must not change.
"""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from rngparity.runs.capture.tensors import CHUNK, pieces_of

FOLD = 127  # no less than any sketch's width
MOST_ROWS = 2**13
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MASKED = -1e30


@cache
def random_words() -> list[int]:
    """Odd, and of 64 bits with a sign."""
    data = hashlib.shake_128(b"rngparity run record 1").digest(8 * MOST_ROWS)
    return [word | 1 for (word,) in struct.iter_unpack("<q", data)]


@cache
def random_signs() -> list[int]:
    """Each prefix adds up to about the root of its length, so that a constant tensor keeps its norm too."""
    signs, total = [], 0
    for length, word in enumerate(random_words(), start=1):
        sign = 1 if total - 1 < length**0.5 / 2 else -1 if total + 1 > length**0.5 * 2 else word // abs(word)
        signs.append(sign)
        total += sign
    return signs


class _ScratchViews(NamedTuple):
    """Views of the scratch memory, for tensors of given shapes."""

    places: list[Tensor]
    padding: Tensor
    filled: Tensor
    bits: Tensor
    matrix: Tensor
    signs: Tensor


class Sketcher:
    """For one device. Tensors are copied side by side into scratch memory, and projected in one product."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._scratch = torch.empty(CHUNK + FOLD**2, dtype=torch.float32, device=device)
            self._signs = torch.tensor(random_signs(), dtype=torch.float32, device=device)
            self._words = torch.tensor(random_words(), dtype=torch.int64, device=device)
        self._layout = lru_cache(64)(self._layout_for)

    def sketch(
        self, tensors: Sequence[Tensor], width: int, *, with_checksum: bool, may_be_masked: bool
    ) -> tuple[Tensor, Tensor | None]:
        """A sketch, and the sum of the bits, which sees a last place that the sketch can round away.

        Args:
            width: A prime, so that the sketch does not line up with a matrix's own rows.
            may_be_masked: The -inf of a mask counts as 0.
        """
        sketches, sums = [], []
        for bucket in buckets(tensors):
            layout = self._layout(width, *(tensor.shape for tensor in bucket))
            torch._foreach_copy_(layout.places, bucket)
            layout.padding.zero_()
            if with_checksum:
                sums.append(layout.bits.sum(dtype=torch.int32))
                sums += [sum_of_bits(each).int() for each in bucket if each.dtype is torch.float64]
            if may_be_masked:
                torch.threshold_(layout.filled, _MASKED, 0)
            sketches.append(self.folded(_product(layout.matrix, layout.signs), width))
        checksum = torch.stack(sums).sum(dtype=torch.int32) if len(sums) > 1 else next(iter(sums), None)
        return self.folded(torch.cat(sketches), width) if len(sketches) > 1 else sketches[0], checksum

    def digest(self, tensor: Tensor) -> Tensor:
        """A hash of the elements in their order, whatever the shape, the strides and the width of integers.

        Of many floats, all count in the sum of their bits, and a sample in its order.
        """
        flat = tensor.reshape(-1)
        if flat.is_floating_point():
            stride = flat.numel() // MOST_ROWS + 1
            sample = self.digest(flat.view(_INTEGERS[flat.itemsize])[::stride])
            return sample if stride == 1 else sample + sum_of_bits(flat)
        if flat.numel() <= MOST_ROWS:
            return (flat.long() * self._words[: flat.numel()]).sum()
        whole = flat.numel() // MOST_ROWS * MOST_ROWS
        chunks = flat[:whole].reshape(-1, MOST_ROWS).split(CHUNK // MOST_ROWS)
        hashes = [(chunk.long() * self._words).sum(1) for chunk in chunks]
        return self.digest(torch.cat([*hashes, self.digest(flat[whole:]).view(1)]))

    def folded(self, flat: Tensor, width: int) -> Tensor:
        rows = flat.numel() // width
        return flat if rows == 1 else _product(flat.as_strided((width, rows), (1, width)), self._signs[:rows])

    def _layout_for(self, width: int, *shapes: torch.Size) -> _ScratchViews:
        """Many elements are folded twice, since one long sum would round too coarsely."""
        lengths = [shape.numel() for shape in shapes]
        total = sum(lengths)
        lanes = width if total <= width * FOLD else width * FOLD
        rows = max(1, -(-total // lanes))
        with torch.inference_mode(False), torch.no_grad():
            filled, padded = self._scratch[:total], self._scratch[: rows * lanes]
            places = [part.view(shape) for part, shape in zip(filled.split(lengths), shapes, strict=True)]
            matrix = padded.view(rows, lanes).T
            return _ScratchViews(
                places, padded[total:], filled, filled.view(torch.int32), matrix, self._signs[:rows]
            )


def _product(matrix: Tensor, vector: Tensor) -> Tensor:
    with torch._C._DisableAutocast():
        return torch.mv(matrix, vector)


def sum_of_bits(tensor: Tensor) -> Tensor:
    kind = _INTEGERS[tensor.itemsize]
    return tensor.view(kind).sum(dtype=kind)


def buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    room = CHUNK
    for tensor in tensors:
        for piece in pieces_of(tensor):
            if piece.numel() > room:
                yield bucket
                bucket, room = [], CHUNK
            bucket.append(piece)
            room -= piece.numel()
    yield bucket
