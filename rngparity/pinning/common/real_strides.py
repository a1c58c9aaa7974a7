"""Giving fake tensors the strides that eager's kernels would.

Fake ones are often otherwise where an operand is not contiguous: after a batch norm of a transposed tensor,
say, or a pad in channels last. Eager's numbers depend on them.
"""

import logging
import math
import warnings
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
from rngparity.generators import guard
from rngparity.tracing.kernels import is_seeded, tensors_in

_RESHAPES = torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default


def warn_of_lost_layout(op: str) -> None:
    warnings.warn(
        f"eager's memory layout cannot be followed through {op}, so a later draw may not get eager's "
        "numbers: make that call's tensors contiguous, or pin with streams='philox'",
        stacklevel=1,
    )


def is_row_major(tensor: Tensor) -> bool:
    """Stricter than `is_contiguous`, as kernels also heed the strides of dimensions of size one."""
    return tensor.stride() == tuple(math.prod(tensor.shape[dim + 1 :]) for dim in range(tensor.dim()))


def _may_stray(op: Any, arguments: Any) -> bool:
    """Only for kernels that make new tensors."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return False
    if op.is_view or ((op._schema.is_mutable or is_seeded(op)) and not op.__name__.startswith("rrelu")):
        return False
    return op.__name__.startswith("_fft") or not all(map(is_row_major, tensors_in(arguments)))


def _miniature(tensor: Tensor) -> Tensor:
    """At most two elements along each dimension, with the strides in the same order."""
    shape, old = [min(size, 2) for size in tensor.shape], tensor.stride()
    inner = ([size for size, other in zip(shape, old, strict=True) if 0 < other < own] for own in old)
    strides = [math.prod(sizes) * (own > 0) for sizes, own in zip(inner, old, strict=True)]
    return tensor.new_empty_strided(shape, strides)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def _zeros_like(fake: Tensor) -> Tensor:
    """Zeros are also valid as indices."""
    tensor = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,)).zero_()
    return tensor


class RealStrides(TorchDispatchMode):
    """It tries each doubtful kernel once, on zeros.

    Attributes:
        calls: The ops that have given tensors.
        corrections: The results that it has changed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls = self.corrections = 0
        self._tried: dict[str, list[Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        self.calls += bool(tensors_in(result))
        if op in _RESHAPES:
            return self._as_really_viewed(args[0], result)
        if not tensors_in(result) or not _may_stray(op, (args, kwargs)):
            return result
        if self._is_right_in_miniature(op, args, kwargs):
            return result
        leaves, structure = tree_flatten(result)
        for position, form in enumerate(self._real_forms(op, args, kwargs)):
            fake = leaves[position]
            if isinstance(fake, Tensor) and form and form[0] == fake.shape and form[1] != fake.stride():
                leaves[position] = fake.new_empty_strided(*form[:2])
                self.corrections += 1
        return tree_unflatten(leaves, structure)

    def _as_really_viewed(self, base: Tensor, view: Tensor) -> Tensor:
        """A fake view gives dimensions of size one other strides. A meta tensor's is the real one."""
        with _disable_current_modes():
            strides = torch.empty_strided(base.shape, base.stride(), device="meta").view(view.shape).stride()
        self.corrections += strides != view.stride()
        return view.as_strided(view.shape, strides)

    def _is_right_in_miniature(self, op: Any, args: Any, kwargs: Any) -> bool:
        """These ops' layouts do not depend on sizes. Compilers fuse them, so whole they may not fit."""
        if torch.Tag.pointwise not in op.tags and torch.Tag.reduction not in op.tags:
            return False
        args, kwargs = tree_map_only(Tensor, _miniature, (args, kwargs))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as of a variance of too few elements
            fakes, reals = tensors_in(op(*args, **kwargs)), self._real_forms(op, args, kwargs)
        return all(real == _form(fake) for real, fake in zip(reals, fakes, strict=False))

    def _real_forms(self, op: Any, args: Any, kwargs: Any) -> list[Any]:
        call = repr((op, tree_map_only(Tensor, _form, (args, kwargs))))
        if call not in self._tried:
            self._tried[call] = []
            # It may refuse zeros, or memory may be short.
            with _disable_current_modes(), guard(None), suppress(RuntimeError):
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
