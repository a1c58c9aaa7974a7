"""Everything that a program touches besides its arguments: kept as it was found, and put back.

A program can reach a model through a closure or a global, so nothing is assumed about where state
lives. Each tensor is saved when an eager run first uses it.
"""

import inspect
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rngparity.compat.patches import replaced
from rngparity.core.errors import ProgramError
from rngparity.core.shelf import unobserved
from rngparity.core.tensor_kinds import is_dense
from rngparity.core.trees import tensors_of, walk
from rngparity.core.wording import describe
from rngparity.generators import is_generator, set_state, state_of
from rngparity.running.bystanders import Bystanders
from rngparity.running.histories import Histories
from rngparity.running.inputs import require_covered_device, require_found
from rngparity.running.python_state import PythonState
from rngparity.running.saved_memory import SavedMemory
from rngparity.tracing.flow import memory_of
from rngparity.tracing.kernels import same_generator, tensors_in
from rngparity.tracing.recording import generator_name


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
        self._memory: dict[int, SavedMemory] = {}
        self._owners: dict[int, object] = {}
        self._sparse: dict[int, _SparseCopy] = {}
        self._python, self._histories = PythonState(self._found), Histories()
        self._arguments: set[int] = set()
        self._bystanders, self._stored_names = Bystanders(), dict[tuple[int, str], str]()
        self._unhooked: list[tuple[Tensor, str]] = []
        self._saving = self._carries_python = False

    def notice(self, thing: Any) -> None:
        """Save `thing` if it is state, and new."""
        if self._saving:
            return
        with replaced(self, "_saving", True), unobserved():
            self._save(thing)

    def notice_references(self, fn: Any, inputs: Any) -> None:
        """Save what can be found without running anything. NumPy's generators are found no other way."""
        self._arguments = set(map(id, tensors_of(inputs)))  # each run gets copies of these
        program = fn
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
        self._python.save((program, inputs))

    @property
    def modules(self) -> list[torch.nn.Module]:
        """The modules, each before its submodules, unless one of those was met first."""
        return [owner for owner in self._owners.values() if isinstance(owner, torch.nn.Module)]

    def name(self, saved: SavedTensor) -> str:
        key = id(saved.tensor)
        return self._names.get(key) or f"captured tensor {list(self.tensors).index(key)}"

    def written(self) -> Iterator[SavedTensor]:
        changed = {key for key, memory in self._memory.items() if memory.is_written}
        sparse = {key for key, each in self._sparse.items() if each.is_written}
        return (s for key, s in self.tensors.items() if key in sparse or memory_of(s.data) in changed)

    def stored(self) -> dict[str, Tensor]:
        """The tensors that the last run has left in variables, attributes, buffers and containers."""
        found = {}
        for number, key, tensor in self._python.stored:
            if is_dense(tensor) and (number, key) not in self._stored_names:
                namesakes = sum(other == key for _, other in self._stored_names)
                self._stored_names[number, key] = f"stored {key}" + (
                    f" ({namesakes + 1})" if namesakes else ""
                )
            if is_dense(tensor):
                found[self._stored_names[number, key]] = tensor
        return found

    def reset(self) -> None:
        """Make ready for another run. Generators are left as they are."""
        self._histories.cut_waiting()
        if not self._carries_python:
            self._python.restore()
        self._reset_tensors()

    def carrying_python(self) -> AbstractContextManager[None]:
        """A block in which each run finds the Python state as the last one left it."""
        return replaced(self, "_carries_python", True)

    def _reset_tensors(self) -> None:
        self._bystanders.restore(self.tensors)
        for tensor, name in self._unhooked:
            (getattr(tensor, name) or {}).clear()
        for memory in self._memory.values():
            memory.put_back()
        for saved in self.tensors.values():
            if not _same_view(saved.tensor, saved.data):
                saved.tensor.data = saved.data
            if saved.tensor.is_leaf:
                saved.tensor.grad = None if saved.grad is None else saved.grad.clone()
        torch.clear_autocast_cache()
        for each in self._sparse.values():
            each.put_back()

    def restore(self) -> None:
        """Leave everything as it was found, but for the grad histories, which `release` gives back."""
        self._python.restore()
        self._reset_tensors()
        for generator, state in zip(self.generators, self._states, strict=True):
            set_state(generator, state)
        for saved in self.tensors.values():
            if saved.tensor.is_leaf:
                saved.tensor.requires_grad_(saved.requires_grad).grad = saved.grad
            if saved.version is not None:  # or a backward pass that the caller has yet to run would refuse
                torch._C._autograd._unsafe_set_version_counter((saved.tensor,), (saved.version,))

    def release(self) -> None:
        """Leave everything as it was found. No run may follow."""
        try:
            self.restore()
        finally:
            self._histories.give_back()
        self._bystanders.require_unchanged(self.tensors, self._memory)
        self._memory, self._bystanders = {}, Bystanders()  # the copies may hold a large file open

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
        require_covered_device(tensor.device, "the function uses a tensor")
        require_found(tensor)
        # This comes first, as it fails on a full disk, and the tensor must not then count as saved.
        if memory_of(tensor) not in self._memory and tensor.layout == torch.strided:
            self._memory[memory_of(tensor)] = SavedMemory(tensor)
        if not tensor.is_leaf:
            self._histories.cut_later(tensor)
        grad = tensor.grad if tensor.is_leaf else None
        version = None if tensor.is_inference() else tensor._version
        self.tensors[id(tensor)] = SavedTensor(tensor, tensor.data, tensor.requires_grad, grad, version)
        if grad is not None:
            tensor.grad = grad.clone()
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks") if tensor.is_leaf else ():
            if getattr(tensor, name) is None:
                self._unhooked.append((tensor, name))
            self._python.save(getattr(tensor, name))  # a hook may step an optimizer
        if tensor.layout != torch.strided and version is not None:
            self._sparse[id(tensor)] = _SparseCopy(tensor, tensor.detach().to("cpu", copy=True), version)

    def _save_owner(self, owner: torch.nn.Module | torch.optim.Optimizer) -> None:
        self._owners[id(owner)] = owner
        if isinstance(owner, torch.nn.Module):
            for name, tensor in (*owner.named_parameters(), *owner.named_buffers()):
                taken = name in self._names.values()
                self._names.setdefault(id(tensor), f"{name} ({len(self._names)})" if taken else name)
            held: list[Any] = [*owner.parameters(recurse=False), *owner.buffers(recurse=False)]
            held += owner.children()
        else:
            held = tensors_in([owner.param_groups, list(owner.state.values())])
        for thing in (*held, *vars(owner).values()):
            # An output that a module has kept from an earlier call is nothing that it trains.
            if not isinstance(thing, Tensor) or not self._histories.has_one(thing):
                self._save(thing)
        self._python.save(owner)

    def _found(self, thing: Any) -> None:
        """A tensor that is merely within reach may never be used, so it does not count as captured yet."""
        if not isinstance(thing, Tensor):
            self._save(thing)
        elif id(thing) not in self._arguments:
            self._histories.cut(thing)
            if id(thing) not in self.tensors:
                self._bystanders.add(thing)


def _attributes(thing: Any) -> list[Any]:
    if isinstance(thing, dict):
        return list(thing.values())
    if inspect.ismodule(thing) or inspect.isclass(thing):
        return []
    return list(getattr(thing, "__dict__", {}).values())


def _same_view(a: Tensor, b: Tensor) -> bool:
    if a.layout != torch.strided or a.is_nested:
        return True
    first, second = ((memory_of(t), t.shape, t.stride(), t.storage_offset(), t.dtype) for t in (a, b))
    return first == second


@dataclass
class _SparseCopy:
    """A sparse tensor has no one storage to compare, so a write shows only in its version."""

    tensor: Tensor
    copy: Tensor
    version: int

    @property
    def is_written(self) -> bool:
        return self.tensor._version != self.version

    def put_back(self) -> None:
        if not self.is_written:
            return
        try:
            with torch.no_grad():
                self.tensor.copy_(self.copy.to(self.tensor.device))
        except RuntimeError as error:
            raise ProgramError(
                f"the function writes to a captured {self.tensor.layout} tensor, which cannot be restored "
                f"({describe(error)}): pass it as an argument"
            ) from error
        self.version = self.tensor._version
