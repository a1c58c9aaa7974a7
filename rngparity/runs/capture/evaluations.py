"""Telling a validation pass that left gradients on from a part of the model that trains in eval mode."""

import weakref
from collections.abc import Sequence

from torch import Tensor, nn


class _Token:
    """Lives as long as a node of an autograd graph, to which there can be no weak reference."""


class EvalCall:
    """A call of a module in eval mode, with gradients on. It keeps neither the module nor its graph alive."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self._tokens: list[weakref.ref[_Token]] = []

    def note_outputs(self, outputs: Sequence[Tensor]) -> None:
        for node in {each.grad_fn for each in outputs} - {None}:
            self._tokens.append(weakref.ref(node.metadata.setdefault(_Token, _Token())))  # type: ignore[union-attr]

    def was_validation(self) -> bool:
        """Whether the module has gone back to training, or no backward pass can reach this call any more."""
        module = self._module()
        is_unreachable = bool(self._tokens) and not any(each() for each in self._tokens)
        return module is None or module.training or is_unreachable
