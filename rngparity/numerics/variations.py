"""Other inputs that are as valid as the given ones.

Nothing is known of what a program requires, so a variation keeps all that it cheaply can: each tensor's
shape, strides, range, zeros and infinities, and its order if it is sorted. Integers, and floats that hold
only whole numbers, may be indices, lengths or labels, and stay as they are.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from rngparity.numerics.float64 import is_dense

_MOST_BEND = 0.5
"""Up to 2/3 the bend keeps the order of the values."""


def vary(arguments: Iterable[Tensor], parameters: Iterable[Tensor], variation: int) -> None:
    """Edit the tensors in place, in the same way for the same variation. Number 0 leaves them alone."""
    if variation:
        generator = torch.Generator().manual_seed(variation)
        for tensor in arguments:
            _vary(tensor, generator, shuffle=variation % 2 == 0)
        for tensor in parameters:
            _vary(tensor, generator, shuffle=False)


def _vary(tensor: Tensor, generator: torch.Generator, shuffle: bool) -> None:
    if not is_dense(tensor) or not tensor.is_floating_point() or 0 in tensor.stride():
        return
    values = tensor.detach().to("cpu", torch.float64 if tensor.itemsize == 8 else torch.float32)
    finite = values.nan_to_num(0, 0, 0)
    if not finite.frac().any():
        return
    bend = _MOST_BEND * (2 * float(torch.rand((), generator=generator, device="cpu")) - 1)
    varied = _bend(finite, bend).add_(values)
    if shuffle and not _is_sorted(values):
        free = finite != 0
        varied[free] = varied[free][torch.randperm(int(free.sum()), generator=generator, device="cpu")]
    tensor.data.copy_(varied)


def _bend(values: Tensor, bend: float) -> Tensor:
    """What to add to the values so that they keep their order, and the lowest, the highest and zero stay."""
    low, high = map(float, values.aminmax())
    if not 0 < high - low < torch.finfo(values.dtype).max:
        return torch.zeros_like(values)
    hump = (values - low).div_(high - low).mul_(high - values)
    return hump.div_(max(-low, high)).mul_(values).mul_(bend)


def _is_sorted(values: Tensor) -> bool:
    steps = values.diff()
    return bool(steps.numel() and ((steps >= 0).all() or (steps <= 0).all()))
