"""The same program in a finer dtype, where less can hide behind rounding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from rngparity.core.errors import UsageError
from rngparity.running.inputs import Inputs, copy_tensors
from rngparity.running.reference import reference_for


@contextmanager
def widened(fn: Callable[..., Any], inputs: Sequence[Inputs], dtype: Any) -> Iterator[Sequence[Inputs]]:
    """Yields the inputs in `dtype`. In the block, so are the floats that `fn` holds, and autocast is off.

    A cast or an autocast block that is written in the program stays as it is.
    """
    if dtype is None:
        yield inputs
        return
    if dtype not in (torch.float32, torch.float64):
        raise UsageError(f"widen must be torch.float32, torch.float64 or None, not {dtype!r}")

    def wide(tensor: Tensor) -> Tensor:
        is_narrow = tensor.is_floating_point() and tensor.itemsize < dtype.itemsize
        return tensor.detach().to(dtype) if is_narrow else tensor.detach()

    with reference_for(fn, inputs, 0, first_mode_only=True) as reference:
        held = [saved.tensor for saved in reference.subject.captured.tensors.values()]
    with ExitStack() as stack:
        for tensor in held:
            if tensor.is_leaf:  # a gradient must have its tensor's dtype
                stack.callback(setattr, tensor, "grad", tensor.grad)
                gradient, tensor.grad = tensor.grad, None
            stack.callback(setattr, tensor, "data", tensor.data)
            tensor.data = wide(tensor)
            if tensor.is_leaf:
                stack.callback(setattr, tensor, "grad", None)
                tensor.grad = None if gradient is None else wide(gradient)
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        yield copy_tensors(list(inputs), lambda given, copy: wide(copy).requires_grad_(given.requires_grad))
