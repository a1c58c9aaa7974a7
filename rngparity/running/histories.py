"""Captured tensors that have a grad history.

A backward pass through one would go on into the caller's graph, write its gradients and free it. So for the
length of a check each is a leaf on the same memory, and gets a gradient as a parameter does.
"""

from typing import Any

import torch
from torch import Tensor

from rngparity.core.errors import ProgramError
from rngparity.core.wording import describe


def _refusal(tensor: Tensor, why: str) -> ProgramError:
    return ProgramError(
        f"the function captures a tensor of shape {tuple(tensor.shape)} that has a grad history, and {why}: "
        "pass it as an argument, or detach it"
    )


class Histories:
    """The tensors that are cut from their histories, and those that will be before the next run."""

    def __init__(self) -> None:
        self._cut: dict[int, tuple[Tensor, Tensor]] = {}  # each with the object that holds its history
        self._waiting: list[tuple[Tensor, Any, Any]] = []

    def has_one(self, tensor: Tensor) -> bool:
        return id(tensor) in self._cut or not tensor.is_leaf

    def cut(self, tensor: Tensor) -> str | None:
        """Gives the reason if it cannot be done, which matters only if the program uses the tensor."""
        if tensor.is_leaf:
            return None
        if type(tensor) is not Tensor:
            return f"is a {type(tensor).__name__}"
        other = tensor.detach().requires_grad_()
        try:
            # The program may hold it anywhere, so the object must stay the same.
            torch._C._swap_tensor_impl(tensor, other)
        except RuntimeError as error:
            return "retains its gradient" if tensor.retains_grad else f"is in use ({describe(error)})"
        self._cut[id(tensor)] = tensor, other
        return None

    def cut_later(self, tensor: Tensor) -> None:
        """For a tensor that is met inside an op, which autograd has linked to its history already."""

        def refuse(_: object) -> None:
            raise _refusal(tensor, "runs a backward pass into that history")

        node = tensor.grad_fn
        assert node is not None
        self._waiting.append((tensor, node, node.register_prehook(refuse)))

    def cut_waiting(self) -> None:
        for tensor, node, _ in self._stop_waiting():
            if tensor.grad_fn is not node:
                raise _refusal(tensor, "has changed that history by writing to it")
            if why := self.cut(tensor):
                raise _refusal(tensor, f"it cannot be parted from that history, since it {why}")

    def give_back(self) -> None:
        self._stop_waiting()
        while self._cut:
            torch._C._swap_tensor_impl(*self._cut.popitem()[1])

    def _stop_waiting(self) -> list[tuple[Tensor, Any, Any]]:
        waiting, self._waiting = self._waiting, []
        for _, _, hook in waiting:
            hook.remove()
        return waiting
