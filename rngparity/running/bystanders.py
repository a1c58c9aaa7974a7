"""Tensors that a program can reach, but was not seen to use. A backward pass or another seed's path may."""

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from rngparity.core.errors import ProgramError
from rngparity.core.shelf import Shelved
from rngparity.core.tensor_kinds import is_dense
from rngparity.tracing.flow import memory_of

_MOST_BYTES = 2**26
"""For the copies of them all. Most of what lies within reach is data that the program never writes to."""


@dataclass(frozen=True)
class _Bystander:
    tensor: Tensor
    version: int
    copy: Shelved | None
    grad: Tensor | None


class Bystanders:
    def __init__(self) -> None:
        self._known: dict[int, _Bystander] = {}
        self._bytes = 0

    def add(self, tensor: Tensor) -> None:
        if id(tensor) in self._known or not is_dense(tensor) or tensor.is_inference() or tensor.is_meta:
            return
        fits = self._bytes + tensor.nbytes <= _MOST_BYTES
        self._bytes += tensor.nbytes if fits else 0
        grad = tensor.grad if tensor.is_leaf else None
        self._known[id(tensor)] = _Bystander(
            tensor, tensor._version, Shelved(tensor.detach().clone()) if fits else None, grad
        )
        if grad is not None:  # a backward pass would add to it in place
            self.add(grad)

    def restore(self, but_for: Container[int]) -> None:
        """Undo what the last run did to them. `but_for` has the ids of those that have been saved since."""
        for key, each in self._known.items():
            tensor = each.tensor
            if key in but_for:
                continue
            if tensor.is_leaf and tensor.grad is not each.grad:
                tensor.grad = each.grad
            if tensor._version != each.version and each.copy is not None:
                tensor.data.copy_(each.copy.load())
                torch._C._autograd._unsafe_set_version_counter((tensor,), (each.version,))

    def require_unchanged(self, but_for: Container[int], saved_memory: Container[int]) -> None:
        for key, each in self._known.items():
            is_saved = key in but_for or memory_of(each.tensor) in saved_memory
            if each.tensor._version != each.version and not is_saved:
                raise ProgramError(
                    f"the function has written to a captured tensor of shape {tuple(each.tensor.shape)}, in "
                    "its backward pass or on a rare path. It was too large to be saved beforehand, and is "
                    "left changed: pass it as an argument"
                )
