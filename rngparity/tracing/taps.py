"""A program rewritten to show what passes between its ops, or between its modules.

A tap shows a value as one more output. It shows a gradient as that of a zero which is added to the value.
Either way the result is an ordinary function, which any executor can compile.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from rngparity.numerics.sides import Occasion
from rngparity.running.inputs import Inputs
from rngparity.running.leaves import follow
from rngparity.running.reference import Reference
from rngparity.running.subject import Conditions, gradient_name
from rngparity.sources import function_from_source
from rngparity.tracing.flow import memory_of
from rngparity.tracing.kernels import tensors_in
from rngparity.tracing.selection import spread
from rngparity.tracing.transcript import Step, Transcript

MAX_TAPS = 1000
"""A larger program is tapped at even intervals."""


@dataclass(frozen=True)
class Tapped:
    """Attributes:
    places: For each tap, by its name among the outputs or gradients, what has just run. In that order.
    """

    fn: Callable[..., Any]
    inputs: Inputs
    places: dict[str, str]


def _module_paths(reference: Reference) -> dict[torch.nn.Module, str]:
    """The outermost modules have no path, and go by their class."""
    paths: dict[torch.nn.Module, str] = {}
    for root in reference.subject.surroundings.modules:
        if root not in paths:
            paths |= {module: path or type(module).__name__ for path, module in root.named_modules()}
    return paths


def tapped_ops(reference: Reference, occasion: Occasion) -> Tapped:
    """The torch calls that the program made, in a straight line. Its Python is gone."""
    transcript, returned, paths = Transcript(), list[fx.Node](), _module_paths(reference)

    def after(_: Inputs, outputs: dict[str, Any]) -> None:
        returned.extend(map(transcript.node_of, tensors_in(outputs)))

    def words(step: Step) -> str:
        line, module = step.place.line, next((paths[m] for m in step.place.modules if m in paths), None)
        op = step.op.strip("_") if step.op.startswith("__") else step.op
        return f"{op}  {Path(line.file).name}:{line.number}" + f" ({module})" * bool(module)

    conditions = replace(occasion.conditions(reference.subject, after=after), backward=None)
    reference.run_under(occasion.seed, conditions, lambda: transcript)
    taps = _tap_gradients(transcript, returned) if occasion.backward else _tap_values(transcript)
    code = transcript.graph.python_code("self")
    source = re.sub(r"\(self,? ?", "(", code.src[code.src.index("def forward") :], count=1)
    fn = function_from_source(source, "forward", dict(code.globals))
    sparse = "or a few ops before " * (len(taps) >= MAX_TAPS * 0.9)
    places = {name: sparse + words(step) for name, step in taps.items()}
    return Tapped(fn, (tuple(transcript.arguments.values()), {}), places)


def _tap_values(transcript: Transcript) -> dict[str, Step]:
    sites = [(step, node) for step in transcript.steps if "empty" not in step.op for node in step.results]
    taps, copies = {}, list[fx.Node]()
    for step, node in spread(sites, MAX_TAPS):
        with transcript.graph.inserting_after(step.last):
            taps[f"output {len(copies)}"] = step
            copies.append(transcript.graph.call_method("clone", (node,)))
    transcript.graph.output(tuple(copies))
    return taps


def _tap_gradients(transcript: Transcript, returned: Sequence[fx.Node]) -> dict[str, Step]:
    """Each use of a tensor has its own tap, whose gradient is what that op's backward gave."""
    graph, taps = transcript.graph, {}
    written = {memory_of(tensor) for step in transcript.steps for tensor in step.written}
    sites = [
        (step, *each) for step in transcript.steps for each in step.operands.items() if each[1].requires_grad
    ]
    for step, node, tensor in spread(sites, MAX_TAPS)[::-1]:
        is_written = any(tensor is each for each in step.written)
        is_viewed = memory_of(tensor) in map(memory_of, step.results.values())
        if is_viewed and memory_of(tensor) in written and not is_written:
            continue  # a sum is a copy, and a write through the view would miss the original
        taps[gradient_name(f"argument {len(transcript.arguments)}")] = step
        zero = transcript.argument(torch.zeros_like(tensor, requires_grad=True))
        with graph.inserting_before(step.node):
            step.node.replace_input_with(
                node, graph.call_method("add_" if is_written else "add", (node, zero))
            )
    graph.output(tuple(returned))
    return taps


@dataclass(frozen=True)
class _Door:
    """Where a tensor enters or leaves a module."""

    module: torch.nn.Module
    leaving: bool


@contextmanager
def _hooked(doors: Sequence[_Door], tap: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
    """At each door, `tap` is given the door's position and the first tensor to pass, if that is a float."""

    def hook_for(position: int) -> Callable[..., Any]:
        def hook(_: torch.nn.Module, *given: Any) -> Any:
            passing = given[-1]
            first = passing[0] if type(passing) is tuple and passing else passing
            if not isinstance(first, Tensor) or not first.dtype.is_floating_point:
                return None
            return (tap(position, first), *passing[1:]) if type(passing) is tuple else tap(position, first)

        return hook

    with ExitStack() as stack:
        for position, door in enumerate(doors):
            register = (
                door.module.register_forward_hook if door.leaving else door.module.register_forward_pre_hook
            )
            stack.enter_context(register(hook_for(position)))
        yield


@contextmanager
def tapped_modules(reference: Reference, occasion: Occasion) -> Iterator[Tapped]:
    """The program itself, with hooks on both sides of each module that it calls once."""
    paths, subject = _module_paths(reference), reference.subject
    every = [_Door(module, leaving) for module in paths for leaving in (False, True)]
    passed: list[tuple[_Door, Tensor]] = []

    def note(position: int, tensor: Tensor) -> Tensor:
        passed.append((every[position], torch.zeros_like(tensor, requires_grad=occasion.backward)))
        return tensor

    reference.run_under(occasion.seed, Conditions(occasion.grad, occasion.call), lambda: _hooked(every, note))
    visits = Counter(door for door, _ in passed)
    zeros = dict(spread([(door, zero) for door, zero in passed if visits[door] == 1], MAX_TAPS))
    fn, results, backward = subject.fn, list(reference.paths.values()), occasion.backward
    values: list[Any] = [None] * len(zeros)

    def tap(position: int, tensor: Tensor) -> Tensor:
        if backward:
            return tensor + values[position]  # type: ignore[no-any-return]
        values[position] = tensor.clone()
        return tensor

    def program(added: Sequence[Tensor], /, *args: Any, **kwargs: Any) -> Any:
        for position in range(len(added)):
            values[position] = added[position]
        result = fn(*args, **kwargs)
        return [follow(result, path) for path in results] if backward else list(values)

    places = {}
    for position, door in enumerate(zeros):
        between = "" if door.leaving != backward else f"what comes {'after' if backward else 'before'} "
        name = gradient_name(f"argument 0[{position}]") if backward else f"output {position}"
        places[name] = f"{between}the module {paths[door.module]} ({type(door.module).__name__})"
    args, kwargs = subject.inputs[occasion.call]
    subject.surroundings.reset()
    with _hooked(list(zeros), tap):
        yield Tapped(
            program,
            ((list(zeros.values()), *args), kwargs),
            dict(reversed(places.items())) if backward else places,
        )
