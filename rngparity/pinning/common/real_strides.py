"""Giving fake tensors the strides that eager's kernels would.

Fake ones are often otherwise where an operand is not contiguous: after a batch norm of a transposed tensor,
say, or a pad in channels last. Eager's numbers depend on them.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from rngparity.compat.patches import replaced, shared
from rngparity.tracing.kernels import is_seeded, tensors_in


def _may_stray(op: Any, arguments: Any) -> bool:
    """Only for kernels that can be tried with no effect. The fakes of pointwise ones are right."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return False
    if op.is_view or op._schema.is_mutable or is_seeded(op) or torch.Tag.pointwise in op.tags:
        return False
    return not all(each.is_contiguous() for each in tensors_in(arguments))


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def _zeros_like(fake: Tensor) -> Tensor:
    """Zeros are also valid as indices."""
    tensor = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,)).zero_()
    return tensor


class RealStrides(TorchDispatchMode):
    """It tries each doubtful kernel once, on zeros. `corrections` counts the results that it has changed."""

    def __init__(self) -> None:
        super().__init__()
        self.corrections = 0
        self._tried: dict[str, list[Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if not tensors_in(result) or not _may_stray(op, (args, kwargs)):
            return result
        leaves, structure = tree_flatten(result)
        for position, form in enumerate(self._real_forms(op, args, kwargs)):
            fake = leaves[position]
            if isinstance(fake, Tensor) and form and form[0] == fake.shape and form[1] != fake.stride():
                leaves[position] = fake.new_empty_strided(*form[:2])
                self.corrections += 1
        return tree_unflatten(leaves, structure)

    def _real_forms(self, op: Any, args: Any, kwargs: Any) -> list[Any]:
        call = repr((op, tree_map_only(Tensor, _form, (args, kwargs))))
        if call not in self._tried:
            self._tried[call] = []
            with _disable_current_modes(), suppress(RuntimeError):  # it refuses zeros, or memory is short
                args, kwargs = tree_map_only(Tensor, _zeros_like, (args, kwargs))
                results = tree_leaves(op(*args, **kwargs))
                self._tried[call] = [_form(each) if isinstance(each, Tensor) else None for each in results]
        return self._tried[call]


@contextmanager
def fakes_with_real_strides() -> Iterator[RealStrides]:
    """A block in which tensors are fake. An op that fails there is not logged, as its caller expects some."""
    quiet = partial(replaced, logging.getLogger(FakeTensorMode.__module__), "disabled", True)
    with (
        shared("fake log", quiet),
        _disable_current_modes(),
        FakeTensorMode(),
        RealStrides() as mode,
        torch.no_grad(),
    ):
        yield mode
