"""Everything that a program touches besides its arguments: kept as it was found, and put back.

A program can reach a model through a closure or a global, so nothing is assumed about where state
lives. Each object is saved when an eager run first uses it.
"""

import copy
import inspect
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rngparity.compat.patches import replaced
from rngparity.core.errors import ProgramError
from rngparity.core.trees import walk
from rngparity.generators import is_generator, set_state, state_of
from rngparity.tracing.flow import memory_of
from rngparity.tracing.kernels import same_generator, tensors_in
from rngparity.tracing.recording import generator_name


def _bytes_of(tensor: Tensor) -> Tensor:
    """All the memory behind a tensor. Writing to it does not disturb the tensor's version counter."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return tensor.data
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@dataclass(frozen=True)
class SavedTensor:
    tensor: Tensor
    data: Tensor
    requires_grad: bool
    grad: Tensor | None
    version: int | None


class CapturedState:
    """The tensors, modules, optimizers and generators that a program uses without being given them.

    Attributes:
        generators: The private generators that the program uses.
    """

    def __init__(self) -> None:
        self.generators: list[object] = []
        self.tensors: dict[int, SavedTensor] = {}
        self._names: dict[int, str] = {}
        self._states: list[object] = []
        self._memory: dict[int, tuple[Tensor, Tensor]] = {}
        self._owners: dict[int, object] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._saving = False

    def notice(self, thing: Any) -> None:
        """Save `thing` if it is state, and new."""
        if self._saving:
            return
        # The saving is no part of the program, and may happen in the middle of it.
        no_function_modes, no_dispatch_modes = torch._C.DisableTorchFunction, torch._C._DisableTorchDispatch
        with replaced(self, "_saving", True), no_function_modes(), no_dispatch_modes():
            self._save(thing)

    def notice_references(self, fn: Any, inputs: Any) -> None:
        """Save what can be found without running anything. NumPy's generators are found no other way."""
        roots = [fn, getattr(fn, "__self__", None), getattr(fn, "args", ()), getattr(fn, "keywords", ())]
        fn = getattr(fn, "__func__", fn)
        if inspect.isfunction(fn):
            roots += [fn.__defaults__, *(fn.__globals__.get(name) for name in fn.__code__.co_names)]
            roots += [cell.cell_contents for cell in fn.__closure__ or () if cell != type(cell)()]
        for root in roots:
            for thing in (root, *(root if isinstance(root, tuple | list) else _attributes(root))):
                if not isinstance(thing, Tensor):
                    self.notice(thing)
        for _, leaf in walk(inputs):
            if not isinstance(leaf, Tensor):
                self.notice(leaf)

    @property
    def modules(self) -> list[torch.nn.Module]:
        """The modules, each before its submodules, unless one of those was met first."""
        return [owner for owner in self._owners.values() if isinstance(owner, torch.nn.Module)]

    def name(self, saved: SavedTensor) -> str:
        position = list(self.tensors).index(id(saved.tensor))
        return self._names.get(id(saved.tensor), f"captured tensor {position}")

    def written(self) -> Iterator[SavedTensor]:
        changed = {memory for memory, (now, before) in self._memory.items() if not torch.equal(now, before)}
        return (saved for saved in self.tensors.values() if memory_of(saved.data) in changed)

    def reset(self) -> None:
        """Make ready for another run. Generators are left as they are."""
        for container, contents in self._containers:
            _refill(container, contents)
        for now, before in self._memory.values():
            if not torch.equal(now, before):
                now.copy_(before)
        for saved in self.tensors.values():
            if not _same_view(saved.tensor, saved.data):
                saved.tensor.data = saved.data
            if saved.tensor.is_leaf:
                saved.tensor.grad = None if saved.grad is None else saved.grad.clone()
        torch.clear_autocast_cache()

    def restore(self) -> None:
        """Leave everything as it was found."""
        self.reset()
        for generator, state in zip(self.generators, self._states, strict=True):
            set_state(generator, state)
        for saved in self.tensors.values():
            if saved.tensor.is_leaf:
                saved.tensor.requires_grad_(saved.requires_grad).grad = saved.grad
            if saved.version is not None:  # or a backward pass that the caller has yet to run would refuse
                torch._C._autograd._unsafe_set_version_counter((saved.tensor,), (saved.version,))

    def _save(self, thing: Any) -> None:
        if isinstance(thing, Tensor):
            self._save_tensor(thing)
        elif is_generator(thing) and not isinstance(thing, random.SystemRandom):
            known = any(same_generator(thing, generator) for generator in self.generators)
            if not known and generator_name(thing) == "private":
                self.generators.append(thing)
                self._states.append(state_of(thing))
        elif isinstance(thing, torch.nn.Module | torch.optim.Optimizer) and id(thing) not in self._owners:
            self._save_owner(thing)

    def _save_tensor(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise ProgramError("the model has lazy parameters: call it once before checking it")
        if id(tensor) in self.tensors or tensor.is_meta:
            return
        grad = tensor.grad if tensor.is_leaf else None
        version = None if tensor.is_inference() else tensor._version
        self.tensors[id(tensor)] = SavedTensor(tensor, tensor.data, tensor.requires_grad, grad, version)
        if grad is not None:
            tensor.grad = grad.clone()
        if memory_of(tensor) not in self._memory and tensor.layout == torch.strided:
            now = _bytes_of(tensor)
            self._memory[memory_of(tensor)] = (now, now.clone())

    def _save_owner(self, owner: torch.nn.Module | torch.optim.Optimizer) -> None:
        self._owners[id(owner)] = owner
        self._save_container(vars(owner), depth=3)
        if isinstance(owner, torch.nn.Module):
            for name, tensor in (*owner.named_parameters(), *owner.named_buffers()):
                taken = name in self._names.values()
                self._names.setdefault(id(tensor), f"{name} ({len(self._names)})" if taken else name)
            held: list[Any] = [*owner.parameters(recurse=False), *owner.buffers(recurse=False)]
            held += owner.children()
        else:
            held = tensors_in([owner.param_groups, list(owner.state.values())])
        for thing in (*held, *vars(owner).values()):
            self._save(thing)

    def _save_container(self, container: Any, depth: int) -> None:
        if isinstance(container, dict | list | set):
            self._containers.append((container, copy.copy(container)))
            for item in _items(container) if depth > 1 else ():
                self._save_container(item, depth - 1)


def _attributes(thing: Any) -> list[Any]:
    if isinstance(thing, dict):
        return list(thing.values())
    if inspect.ismodule(thing) or inspect.isclass(thing):
        return []
    return list(getattr(thing, "__dict__", {}).values())


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _refill(container: Any, contents: Any) -> None:
    if list(map(id, _items(container))) == list(map(id, _items(contents))):
        return  # an untouched dict keeps the version that compilers guard on
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def _same_view(a: Tensor, b: Tensor) -> bool:
    return a.layout != torch.strided or a.is_nested or (memory_of(a), a.shape) == (memory_of(b), b.shape)
