"""The arguments of a check: validating them, and making a fresh copy for each run."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rngparity.compat.collectives import is_without_other_ranks
from rngparity.core.errors import ProgramError, UsageError
from rngparity.core.tensor_kinds import is_dense
from rngparity.core.trees import map_tensors, tensors_of
from rngparity.generators import guard
from rngparity.tracing.flow import is_distributed, memory_of

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

VARYING_CALLS = 3
"""How many calls an `args` function is asked for: enough for a compiler to turn to dynamic shapes."""


def require_covered_device(device: torch.device, what: str) -> None:
    """The generators of any other device would be neither seeded nor restored."""
    if device.type not in ("cpu", "cuda"):
        raise ProgramError(
            f"{what} on the device {device.type!r}, which rngparity does not cover: use the CPU or CUDA"
        )


def require_found(tensor: Tensor) -> None:
    """A program's collectives would be run as often as this rank alone decides."""
    if is_distributed(tensor) and not is_without_other_ranks():
        raise ProgramError(
            "the function uses a DTensor that could not be found beforehand: check the module that holds "
            "it, or pass it as an argument"
        )


def inputs_by_call(args: Any, kwargs: Any, calls: int = VARYING_CALLS) -> list[Inputs]:
    """The inputs of call 0, 1...; just one if `args` is not a function."""
    inputs = _inputs_by_call(args, kwargs, calls)
    for tensor in tensors_of(inputs):
        require_covered_device(tensor.device, "an argument is a tensor")
    return inputs


def _inputs_by_call(args: Any, kwargs: Any, calls: int) -> list[Inputs]:
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(k, str) for k in kwargs)):
        raise UsageError(f"kwargs must be a dict with string keys, not {type(kwargs).__name__}")
    if not callable(args) or isinstance(args, torch.nn.Module):
        return [(_as_tuple(args, "args must be"), dict(kwargs or {}))]
    inputs = []
    for call in range(calls):
        try:
            # Random inputs must neither vary between checks nor use up the caller's numbers.
            with guard(call):
                made = args(call)
        except Exception as error:
            raise ProgramError(
                f"args({call}) raised {type(error).__name__}: {error}. "
                f"It is called with the number of the call, from 0 to {VARYING_CALLS - 1}."
            ) from error
        inputs.append((_as_tuple(made, f"args({call}) must return"), dict(kwargs or {})))
    return inputs


def _as_tuple(args: Any, rule: str) -> tuple[Any, ...]:
    if isinstance(args, Tensor):
        return (args,)
    if isinstance(args, tuple):
        return tuple(args)
    hints: dict[type, str] = {
        list: "write tuple(args) for several arguments, or (args,) for one list",
        dict: "pass keyword arguments as kwargs=",
    }
    hint = hints.get(type(args), "write (x,) for one argument and () for none")
    raise UsageError(f"{rule} a tuple or one tensor, not {type(args).__name__}: {hint}")


def copy_tensors(tree: Any, finish: Callable[[Tensor, Tensor], Tensor] = lambda _, copy: copy) -> Any:
    """Copy each tensor with its strides, and with the memory that it shares with the others.

    `finish(original, copy)` may adjust each copy.
    """
    storages: dict[int, Any] = {}

    def duplicate(tensor: Tensor) -> Tensor:
        if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().clone()
        if memory_of(tensor) not in storages:
            storages[memory_of(tensor)] = tensor.untyped_storage().clone()
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(storages[memory_of(tensor)], tensor.storage_offset(), tensor.shape, tensor.stride())

    def copy(tensor: Tensor) -> Tensor:
        made = finish(tensor, duplicate(tensor))
        vars(made).update(vars(tensor))  # such as the marks of `mark_dynamic`
        return made

    return map_tensors(copy, tree)
