"""The program under check, and how one call of it is made and observed."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from rngparity.compat.patches import patched
from rngparity.compat.thunder_patches import thunder_symbol_made_portable
from rngparity.core.blame import under_test
from rngparity.core.errors import UsageError
from rngparity.core.evidence import Evidence
from rngparity.core.heap import trim_if_due
from rngparity.core.shelf import SMALL, Shelf, Shelved
from rngparity.core.tensor_kinds import is_plain
from rngparity.core.trees import name_of_path, walk
from rngparity.generators import NUMPY_GLOBAL, PYTHON_GLOBAL, fingerprints, guard, set_state, state_of
from rngparity.generators.cuda import default_generators
from rngparity.running.captured_state import CapturedState, SavedTensor
from rngparity.running.inputs import Inputs, copy_tensors
from rngparity.running.variants import Grad
from rngparity.tracing.flow import is_distributed, local_of

Values = Mapping[str, Tensor]
"""Looking one up may read it from disk, so hold few at a time."""
States = list[tuple[object, object]]
Start = int | States
"""A seed, or the states of some generators."""
Invoke = Callable[[tuple[Any, ...], dict[str, Any]], tuple[dict[str, Any], Evidence]]
"""Calls the program one way or another, and gives its outputs by name."""


@dataclass(frozen=True)
class Run:
    """One call, as seen from outside.

    Attributes:
        values: The outputs, and the tensors that the program writes to.
        returned: The names of the outputs.
        before, after: The generators' fingerprints.
    """

    values: Shelf[str]
    returned: tuple[str, ...]
    gradients: Shelf[str]
    start: States
    before: dict[str, bytes]
    after: dict[str, bytes]
    evidence: Evidence

    def moved(self, generator: str) -> bool:
        """Whether the call moved a generator. The name "private" stands for any of the program's own."""
        names = [name for name in self.before if generator in (name, name.split()[0])]
        return any(self.before[name] != self.after.get(name) for name in names)

    def ends_unlike(self, expected: "Run") -> list[str]:
        """The generators that this call leaves elsewhere than `expected` does."""
        return [name for name, end in expected.after.items() if self.after.get(name, end) != end]


@dataclass(frozen=True)
class Conditions:
    """How to make a call.

    Attributes:
        call: Which of the inputs to use.
        backward: Run the backward pass too, inside this context.
        shifts: Added to the differentiable inputs and parameters, by name.
        around: Wraps the call, to see or edit its real tensors. It is also given those that get a gradient.
    """

    grad: Grad
    call: int = 0
    backward: Callable[[], AbstractContextManager[Any]] | None = None
    shifts: Mapping[str, Tensor] = field(default_factory=dict)
    around: Callable[[Invoke, dict[str, Tensor]], Invoke] | None = None


def frozen(value: Any) -> Tensor:
    """An output as a dense CPU tensor that nothing else can write to."""
    if isinstance(value, Tensor):
        local: Tensor = local_of(value)
        dense = local.to_padded_tensor(0.0) if local.is_nested else local.to_dense()
        return dense.detach().to("cpu", copy=True)
    value = sorted(map(repr, value)) if isinstance(value, Set) else value
    array = np.array(value)
    if array.dtype.kind in "biufc":
        return torch.from_numpy(array)
    return torch.tensor(list(repr(value).encode()))


def shelved(value: Any) -> Shelved:
    """The same, put away."""
    is_large = isinstance(value, Tensor) and is_plain(value) and value.nbytes >= SMALL
    return Shelved.copy_of(value) if is_large else Shelved(frozen(value))


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def cotangent(name: str, like: Tensor) -> Tensor:
    """A fixed, irregular cotangent. With ones, the gradient through a softmax or a norm would vanish."""
    generator = torch.Generator().manual_seed(crc32(name.encode()))
    return torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like)


class Subject:
    """The program under test, with its inputs and the state that it captures.

    Attributes:
        written_inputs, written_tensors, written_grads: What the program writes to; these count as outputs.
        all_inputs_grad: Under `Grad.ON` every float input requires grad, not only those that already did.
    """

    def __init__(self, fn: Callable[..., Any], inputs: Sequence[Inputs], default_device: str | None) -> None:
        self.fn, self.inputs, self.default_device = fn, inputs, default_device
        self.captured = CapturedState()
        self.written_inputs: set[str] = set()
        self.written_tensors: dict[str, SavedTensor] = {}
        self.written_grads: dict[str, SavedTensor] = {}
        self.all_inputs_grad = True
        self._given: dict[str, Tensor] = {}  # the arguments of the present call, as it got them

    @property
    def is_on_cuda(self) -> bool:
        captured = [saved.tensor for saved in self.captured.tensors.values()]
        tensors = [*self.named_inputs(self.inputs[0]).values(), *captured]
        return self.default_device is not None or any(tensor.is_cuda for tensor in tensors)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Whatever happens in the block, the caller's state is afterwards what it was."""
        with torch.inference_mode(False), guard(None), thunder_symbol_made_portable():
            try:
                self.captured.notice_references(self.fn, self.inputs)
                yield
            finally:
                self.captured.release()

    @contextmanager
    def starting(self, start: Start) -> Iterator[None]:
        # On CUDA, backward would run in another thread, which no listener or patch of ours reaches.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, guard(start if isinstance(start, int) else None, self.captured.generators):
            for generator, state in () if isinstance(start, int) else start:
                set_state(generator, state)
            yield

    def named_inputs(self, inputs: Inputs) -> dict[str, Tensor]:
        leaves = [*walk(inputs[0]), *walk(inputs[1])]
        return {name_of_path("argument", path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}

    def differentiable(self, call: int) -> dict[str, Tensor]:
        """The inputs and parameters that get a gradient, as the caller has them."""
        inputs = self.named_inputs(self.inputs[call])
        return {name: t for name, t in inputs.items() if self._wants_grad(t)} | self._parameters()

    def observe(self, invoke: Invoke, conditions: Conditions) -> Run:
        """Make one call, from the generators' present state."""
        self.captured.reset()
        trim_if_due()
        inputs, leaves = self._prepare(conditions)
        self._given = self.named_inputs(inputs)
        if conditions.around is not None:
            invoke = conditions.around(invoke, leaves)
        generators = [torch.default_generator, *default_generators(), PYTHON_GLOBAL, NUMPY_GLOBAL]
        start = [(g, state_of(g)) for g in (*generators, *self.captured.generators)]
        before = fingerprints(self.captured.generators)
        with torch.set_grad_enabled(conditions.grad is not Grad.NO_GRAD), self._on_default_device():
            outputs, evidence = invoke(*inputs)
        after = fingerprints(self.captured.generators)
        values = Shelf(
            {name: shelved(value) for name, value in (outputs | self.side_effects(inputs)).items()}
        )
        self._given, gradients = {}, Shelf[str]()
        if conditions.backward is not None:
            with self._on_default_device():
                gradients = _gradients(outputs, leaves, conditions.backward)
        return Run(values, tuple(outputs), gradients, start, before, after, evidence)

    @contextmanager
    def _on_default_device(self) -> Iterator[None]:
        """Torch leaves the default device for a backward pass, but a recomputation needs forward's."""
        if (name := self.default_device) is None:
            yield
            return

        def run_backward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with torch.device(name):
                return run(*args, **kwargs)

        with torch.device(name), patched(torch.autograd, "_engine_run_backward", run_backward):
            yield

    def side_effects(self, inputs: Inputs) -> dict[str, Tensor]:
        """What the call has written to, or has stored in an argument, an attribute or a dict."""
        named = self.named_inputs(inputs).items()
        effects = {
            name: t for name, t in named if name in self.written_inputs or self._given.get(name) is not t
        }
        effects |= self.captured.stored()
        effects |= {name: saved.tensor for name, saved in self.written_tensors.items()}
        grads = {f"{name}.grad": saved.tensor.grad for name, saved in self.written_grads.items()}
        return effects | {name: grad for name, grad in grads.items() if grad is not None}

    def _wants_grad(self, tensor: Tensor) -> bool:
        return is_differentiable(tensor) and (self.all_inputs_grad or tensor.requires_grad)

    def _parameters(self) -> dict[str, Tensor]:
        """What the caller trains or, in a model that is frozen whole, every parameter."""
        leaves = [saved for saved in self.captured.tensors.values() if saved.tensor.is_leaf]
        trained = [saved for saved in leaves if saved.requires_grad]
        if not trained and self.all_inputs_grad:
            parameters = [saved for saved in leaves if isinstance(saved.tensor, torch.nn.Parameter)]
            trained = [saved for saved in parameters if saved.version is not None]
        return {self.captured.name(s): s.tensor for s in trained if is_differentiable(s.tensor)}

    def _prepare(self, conditions: Conditions) -> tuple[Inputs, dict[str, Tensor]]:
        with_grad = conditions.grad is not Grad.OFF
        leaves = self._parameters()
        for name, parameter in leaves.items():
            parameter.requires_grad_(with_grad)
            if name in conditions.shifts:
                local_of(parameter.data).add_(conditions.shifts[name].to(local_of(parameter)))
        names = {id(t): name for name, t in self.named_inputs(self.inputs[conditions.call]).items()}

        def finish(original: Tensor, copy: Tensor) -> Tensor:
            if id(original) not in names:
                raise UsageError(
                    "an argument keeps a tensor that is neither among its items nor its attributes"
                )
            name = names[id(original)]
            if name in conditions.shifts:
                copy = _shifted(copy, conditions.shifts[name])
            written_unseen = name in self.written_inputs and conditions.grad is Grad.NO_GRAD  # by autograd
            if not with_grad or written_unseen or not self._wants_grad(original):
                return copy
            leaves[name] = copy.requires_grad_()
            with torch.enable_grad():  # autograd forbids writing to a leaf
                return copy.clone() if name in self.written_inputs else copy

        return copy_tensors(self.inputs[conditions.call], finish), leaves


def _shifted(copy: Tensor, shift: Tensor) -> Tensor:
    if not is_distributed(copy):
        return copy + shift.to(copy)
    local_of(copy).add_(shift.to(local_of(copy)))
    return copy


def _gradients(
    outputs: dict[str, Any], leaves: dict[str, Tensor], context: Callable[[], AbstractContextManager[Any]]
) -> Shelf[str]:
    roots = {name: out for name, out in outputs.items() if isinstance(out, Tensor) and out.requires_grad}
    roots = {name: out.to_local() if is_distributed(out) else out for name, out in roots.items()}  # type: ignore[attr-defined]
    if not roots:
        return Shelf()
    cotangents = [cotangent(name, root) for name, root in roots.items()]
    for leaf in leaves.values():
        leaf.grad = None
    with context():
        # Reentrant checkpoints refuse `torch.autograd.grad`.
        under_test(torch.autograd.backward, list(roots.values()), cotangents)
    return Shelf(
        {
            gradient_name(name): shelved(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)
            for name, leaf in leaves.items()
        }
    )


def gradient_name(name: str) -> str:
    return f"gradient of {name}"
