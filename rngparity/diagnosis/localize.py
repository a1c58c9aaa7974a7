"""The first op or module at which a value goes wrong.

The program is rewritten with taps. A tap shows a value as one more output, or a gradient as that of a zero
which is added to the value. Taps change what a compiler can fuse, and so can hide a fault: they say where
one is, never whether there is one.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from rngparity.compare.reference_runs import CallSpec
from rngparity.core.blame import Raised
from rngparity.core.codegen import function_from_source
from rngparity.core.draws import spread
from rngparity.core.errors import HarnessError
from rngparity.core.trees import follow
from rngparity.core.wording import describe
from rngparity.diagnosis.call_graph import CallGraph, RecordedCall
from rngparity.diagnosis.value_check import check_values
from rngparity.running.inputs import Inputs
from rngparity.running.reference import Reference, reference_for
from rngparity.running.subject import Conditions, gradient_name
from rngparity.running.trial import Trial
from rngparity.tracing.flow import memory_of
from rngparity.tracing.kernels import tensors_in

MAX_TAPS = 1000
"""A larger program is tapped at even intervals."""


@dataclass(frozen=True)
class Tapped:
    """A program with taps, and its inputs.

    Attributes:
        places: What runs just before each tap, by the tap's name among the outputs or gradients, in order.
    """

    fn: Callable[..., Any]
    inputs: Inputs
    places: dict[str, str]


def _module_paths(reference: Reference) -> dict[torch.nn.Module, str]:
    """The path of each module. The outermost ones have none, and go by the name of their class."""
    paths: dict[torch.nn.Module, str] = {}
    for root in reference.subject.captured.modules:
        if root not in paths:
            paths |= {module: path or type(module).__name__ for path, module in root.named_modules()}
    return paths


def tapped_ops(reference: Reference, spec: CallSpec) -> Tapped:
    """The torch calls that the program made, as straight-line code with a tap after each."""
    calls, returned, paths = CallGraph(), list[fx.Node](), _module_paths(reference)

    def after(_: Inputs, outputs: dict[str, Any]) -> None:
        returned.extend(map(calls.node_of, tensors_in(outputs)))

    def words(step: RecordedCall) -> str:
        line, module = step.place.line, next((paths[m] for m in step.place.modules if m in paths), None)
        op = step.op.strip("_") if step.op.startswith("__") else step.op
        return f"{op}  {Path(line.file).name}:{line.number}" + (f" ({module})" if module else "")

    conditions = replace(spec.conditions(reference.subject, after=after), backward=None)
    reference.run_under(spec.seed, conditions, lambda: calls)
    taps = _tap_gradients(calls, returned) if spec.backward else _tap_values(calls)
    code = calls.graph.python_code("self")
    source = re.sub(r"\(self,? ?", "(", code.src[code.src.index("def forward") :], count=1)
    fn = function_from_source(source, "forward", dict(code.globals))
    sparse = "or a few ops before " if len(taps) >= MAX_TAPS * 0.9 else ""
    places = {name: sparse + words(step) for name, step in taps.items()}
    return Tapped(fn, (tuple(calls.arguments.values()), {}), places)


def _tap_values(calls: CallGraph) -> dict[str, RecordedCall]:
    sites = [(step, node) for step in calls.steps if "empty" not in step.op for node in step.results]
    taps, copies = {}, list[fx.Node]()
    for step, node in spread(sites, MAX_TAPS):
        with calls.graph.inserting_after(step.last):
            taps[f"output {len(copies)}"] = step
            copies.append(calls.graph.call_method("clone", (node,)))
    calls.graph.output(tuple(copies))
    return taps


def _tap_gradients(calls: CallGraph, returned: Sequence[fx.Node]) -> dict[str, RecordedCall]:
    """Each use of a tensor has its own tap, whose gradient is what that op's backward gave."""
    graph, taps = calls.graph, {}
    written = {memory_of(tensor) for step in calls.steps for tensor in step.written}
    sites = [(step, *each) for step in calls.steps for each in step.operands.items() if each[1].requires_grad]
    for step, node, tensor in spread(sites, MAX_TAPS)[::-1]:
        is_written = any(tensor is each for each in step.written)
        is_viewed = memory_of(tensor) in map(memory_of, step.results.values())
        if is_viewed and memory_of(tensor) in written and not is_written:
            continue  # a sum is a copy, and a write through the view would miss the original
        taps[gradient_name(f"argument {len(calls.arguments)}")] = step
        zero = calls.argument(torch.zeros_like(tensor, requires_grad=True))
        with graph.inserting_before(step.node):
            tapped = graph.call_method("add_" if is_written else "add", (node, zero))
            step.node.replace_input_with(node, tapped)
    graph.output(tuple(returned))
    return taps


@dataclass(frozen=True)
class _ModuleEdge:
    """Where a tensor enters or leaves a module."""

    module: torch.nn.Module
    leaving: bool


@contextmanager
def _hooked(edges: Sequence[_ModuleEdge], tap: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
    """At each edge, `tap` is given the edge's position and the first tensor to pass, if that is a float."""

    def hook_for(position: int) -> Callable[..., Any]:
        def hook(_: torch.nn.Module, *given: Any) -> Any:
            passing = given[-1]
            first = passing[0] if type(passing) is tuple and passing else passing
            if not isinstance(first, Tensor) or not first.dtype.is_floating_point:
                return None
            return (tap(position, first), *passing[1:]) if type(passing) is tuple else tap(position, first)

        return hook

    with ExitStack() as stack:
        for position, edge in enumerate(edges):
            module = edge.module
            register = module.register_forward_hook if edge.leaving else module.register_forward_pre_hook
            stack.enter_context(register(hook_for(position)))
        yield


@contextmanager
def tapped_modules(reference: Reference, spec: CallSpec) -> Iterator[Tapped]:
    """The program itself, with hooks on both sides of each module that it calls once."""
    paths, subject = _module_paths(reference), reference.subject
    every = [_ModuleEdge(module, leaving) for module in paths for leaving in (False, True)]
    passed: list[tuple[_ModuleEdge, Tensor]] = []

    def note(position: int, tensor: Tensor) -> Tensor:
        passed.append((every[position], torch.zeros_like(tensor, requires_grad=spec.backward)))
        return tensor

    reference.run_under(spec.seed, Conditions(spec.grad, spec.call), lambda: _hooked(every, note))
    visits = Counter(edge for edge, _ in passed)
    zeros = dict(spread([(edge, zero) for edge, zero in passed if visits[edge] == 1], MAX_TAPS))
    fn, results, backward = subject.fn, list(reference.paths.values()), spec.backward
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
    for position, edge in enumerate(zeros):
        between = "" if edge.leaving != backward else f"what comes {'after' if backward else 'before'} "
        name = gradient_name(f"argument 0[{position}]") if backward else f"output {position}"
        places[name] = f"{between}the module {paths[edge.module]} ({type(edge.module).__name__})"
    args, kwargs = subject.inputs[spec.call]
    subject.captured.reset()
    in_order = dict(reversed(places.items())) if backward else places
    with _hooked(list(zeros), tap):
        yield Tapped(program, ((list(zeros.values()), *args), kwargs), in_order)


_CALLS = 3


def locate(trial: Trial, spec: CallSpec) -> list[str]:
    """A finding's line on where an output, or with `spec.backward` a gradient, first goes wrong."""
    if not trial.executor.front_end.takes_any_function:
        return []
    reference, direction = trial.reference, "in backward, " if spec.backward else ""
    obstacles = []
    # Ops first, as they say more. A fault that needs the program's own Python shows only between modules.
    for tapping in (lambda *given: nullcontext(tapped_ops(*given)), tapped_modules):
        try:
            with tapping(reference, spec) as tapped:
                place = _first_wrong(trial, spec, tapped)
        except HarnessError:
            raise
        except Exception as error:  # not every program can be tapped, nor does every executor take the result
            obstacles.append(describe(error.error if isinstance(error, Raised) else error))
            continue
        if place is not None:
            return [f"{direction}it first goes wrong at {place}"]
    if obstacles:
        return [f"where it goes wrong is unknown: returning intermediates raises {obstacles[0]}"]
    return ["where it goes wrong is unknown: the fault does not show once intermediates are returned"]


def _first_wrong(trial: Trial, spec: CallSpec, tapped: Tapped) -> str | None:
    if not tapped.places:
        return None
    if any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors_in(tapped.inputs))):
        raise RuntimeError("they cannot leave a transform of torch.func")
    device = trial.reference.subject.default_device
    with reference_for(tapped.fn, [tapped.inputs], spec.seed, default_device=device) as reference:
        first = replace(spec, call=0, variation=0)
        found = check_values(trial.for_probe(reference), first, _CALLS, measure=False)
    wrong = {each.name for each in found.mismatches if each.is_numeric}
    return next((place for name, place in tapped.places.items() if name in wrong), None)
