"""Following the rows of a batch through one of Dynamo's graphs, in which their number is a symbol."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.guards import install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import builder
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from rngparity.compat.patches import patched
from rngparity.pinning.common.refusals import Unpinnable, refusal
from rngparity.pinning.common.rows.counts import count_of
from rngparity.pinning.common.rows.following import GRAPH_BREAK, RowFlow, carried_over, current_flow
from rngparity.pinning.common.rows.history import History
from rngparity.pinning.common.rows.shadows import ROWS, Axis, Lost, map_leaves
from rngparity.pinning.common.rows.steps import Operand, RowStep, Tag, scaled
from rngparity.pinning.common.shards import meshes_in
from rngparity.tracing.catalogue import name_of
from rngparity.tracing.fx_graphs import bodies_of, count_draws, example, function_of, is_call, line_of
from rngparity.tracing.kernels import tensors_in

_CALL_THEIR_BODY = ("tag_activation_checkpoint", "wrap", "autograd_function_apply", "invoke_subgraph")
_BETWEEN_RANKS = ("redistribute", "to_local", "from_local", "full_tensor")
_SPECIALISED = "a graph that was compiled for just this number"
_DATA_DEPENDENT = Tag(Lost("a size depends on the data"))


@contextmanager
def rows_as_a_symbol() -> Iterator[None]:
    """For one compile. The number of rows stays a symbol of its own, even if it is 1.

    Should the frame make a constant of it all the same, no graph may show that. So a guard tells the flow.
    """
    sizes: list[tuple[Any, Any]] = []

    def made_fake(wrap: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        fake, flow = wrap(value, *args, **kwargs), current_flow()
        if flow and isinstance(value, Tensor) and kwargs.get("source") is not None:
            with torch._C.DisableTorchFunction():
                if isinstance(mark := flow.tag(value).mark, Axis):
                    sizes.append((fake.shape[mark.dim], kwargs["source"]))
        return fake

    def finished(compile_subgraph: Any, /, *args: Any, **kwargs: Any) -> Any:
        for source in [source for size, source in sizes if not has_free_symbols(size)][:1]:
            install_guard(source.make_guard(_add_telling_guard))
            _tell_of_specialisation()
        return compile_subgraph(*args, **kwargs)

    with (
        shapes_config.patch(backed_size_oblivious=True, use_duck_shape=False),  # type: ignore[attr-defined]
        patched(builder, "wrap_to_fake_tensor_and_record", made_fake),
        patched(OutputGraph, "compile_subgraph", finished),
    ):
        yield


def _tell_of_specialisation() -> bool:
    if flow := current_flow():
        flow.escapes(_SPECIALISED)
    return True


def _add_telling_guard(guards: Any, _: Any) -> None:
    guards.add_python_lambda_leaf_guard_to_root(["tell()"], ["tell()"], {"tell": _tell_of_specialisation})


@dataclass(frozen=True)
class RowPlan:
    """For one graph and the sizes of its inputs: each draw's sweeps, and what becomes of the rows.

    Attributes:
        meshes: Those of the draws that have rows and are on DTensors.
    """

    sweeps: tuple[int, ...]
    outputs: tuple[Tag | None, ...]
    inputs: tuple[Tag | None, ...]
    history: History
    meshes: tuple[Any, ...]

    def finish(self, flow: RowFlow, args: Sequence[Any], results: Sequence[Any]) -> None:
        with torch._C.DisableTorchFunction():
            for value, tag in (
                *zip(args, self.inputs, strict=True),
                *zip(results, self.outputs, strict=True),
            ):
                if tag is not None:
                    flow.set_tag(value, tag)
        flow.history = replace(self.history)


class Planner:
    """Makes the plans of one graph."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._draws = _draws_by_node(module)  # only while Dynamo compiles can the examples be run
        self._plan = lru_cache(maxsize=256)(self._made)

    def plan(self, flow: RowFlow, args: Sequence[Any]) -> RowPlan:
        def described(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return (value.real, getattr(value, "shadow", value)) if isinstance(value, int) else None
            is_parameter = isinstance(value, torch.nn.Parameter)
            return Operand(tuple(value.shape), value.dtype, flow.tag(value), is_parameter)

        flow.note_sizes_left_over(args)
        with torch._C.DisableTorchFunction():
            return self._plan(tuple(map(described, args)), flow.part.rows, replace(flow.history))

    def _made(self, inputs: tuple[Any, ...], rows: int, history: History) -> RowPlan:
        walk = _Walk(self._draws, rows, replace(history))
        placeholders = self._module.graph.find_nodes(op="placeholder")
        walk.bind(placeholders, inputs)
        outputs = walk.through(self._module, inputs)
        if any(hasattr(value, "shadow") for value in outputs):
            walk.escapes(GRAPH_BREAK)
        after = [walk.values[node] for node in placeholders]
        written = [new if new != old else None for old, new in zip(inputs, after, strict=True)]
        return RowPlan(tuple(walk.sweeps), _tags(outputs), _tags(written), walk.history, tuple(walk.meshes))


def _tags(values: Sequence[Any]) -> tuple[Tag | None, ...]:
    return tuple(value.tag if isinstance(value, Operand) else None for value in values)


def _draws_by_node(module: fx.GraphModule) -> dict[fx.Node, int]:
    found = {node: count_draws(node) for node in module.graph.nodes}
    for node in module.graph.nodes:
        for body in bodies_of(node)[:1]:
            found |= _draws_by_node(body)
    return found


class _Walk:
    """The graph's values as `RowStep` takes them. Each symbol has a real value, and one in the shadow."""

    def __init__(self, draws: dict[fx.Node, int], rows: int, history: History) -> None:
        self.sweeps: list[int] = []
        self.values: dict[fx.Node, Any] = {}
        self.meshes: list[Any] = []
        self.history, self._draws, self._rows = history, draws, rows
        self._real: dict[Any, int] = {}
        self._shadow: dict[Any, int] = {}

    def escapes(self, how: str) -> None:
        self.history.escapes(how)

    def bind(self, placeholders: Sequence[fx.Node], inputs: Sequence[Any]) -> None:
        for node, value in zip(placeholders, inputs, strict=True):
            if isinstance(value, Operand) and isinstance(example(node), Tensor):
                self._bind_sizes(example(node).shape, value)
            elif isinstance(example(node), torch.SymInt) and example(node).node.expr.is_symbol:
                self._real[symbol := example(node).node.expr] = value[0]
                if value[0] != value[1]:
                    self._shadow[symbol] = value[1]

    def _bind_sizes(self, sizes: Sequence[Any], operand: Operand) -> None:
        mark = operand.tag.mark
        if isinstance(mark, Lost):
            self.history.reads_size_of_lost_rows(mark.reason)
        in_shadow = scaled(operand.shape, mark, self._rows, ROWS)
        for size, real, shadow in zip(sizes, operand.shape, in_shadow, strict=True):
            symbol = size.node.expr if isinstance(size, torch.SymInt) else None
            if symbol is not None and symbol.is_symbol:
                self._real[symbol] = real
                if not isinstance(mark, Lost) and self._shadow.setdefault(symbol, shadow) != shadow:
                    self._shadow[symbol] = real
                    self.escapes("a size that Dynamo takes for the same as another")
            elif real != shadow and (symbol is None or symbol.is_number):
                self.escapes(_SPECIALISED)

    def _number(self, value: Any) -> Any:
        """None if it depends on the data."""
        if not isinstance(value, torch.SymInt):
            return value.node.hint if isinstance(value, torch.SymFloat | torch.SymBool) else value
        real = value.node.expr.subs(self._real)
        if not real.is_number:
            return None
        return count_of(int(real), int(value.node.expr.subs(self._real | self._shadow)), self.escapes)

    def _shape(self, tensor: Tensor) -> tuple[Any, ...]:
        return tuple(getattr(self._number(size), "real", None) for size in tensor.shape)

    def through(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        placeholders = module.graph.find_nodes(op="placeholder")
        given = dict(zip(reversed(placeholders), reversed(inputs), strict=False))  # a context may come first
        for node in module.graph.nodes:
            if node.op == "output":
                return fx.map_arg(node.args[0], self.values.__getitem__)
            if not tensors_in(example(node)) and not (bodies_of(node) or self._draws[node] or _writes(node)):
                self.values[node] = map_leaves(self._number, example(node))
            elif is_call(node):
                self.values[node] = self._called(node)
            else:
                self.values[node] = given.get(node) or self._tagged(example(node), lambda _: Tag())

    def _tagged(self, examples: Any, tag_of: Any) -> Any:
        def operand(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return self._number(leaf)
            shape = self._shape(leaf)
            tag = tag_of(shape)
            if None in shape:
                return Operand(tuple(size or 2 for size in shape), leaf.dtype, _DATA_DEPENDENT)
            is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(leaf)
            return Operand(shape, leaf.dtype, Tag(Lost("vmap hides the rows")) if is_wrapped else tag)

        return map_leaves(operand, examples)

    def _called(self, node: fx.Node) -> Any:
        name = name_of(node.target)
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        if name == "getitem" and not isinstance(args[0], Operand):
            return args[0][args[1]]
        if bodies_of(node):
            return self._higher_order(node, args)
        if any(word in name for word in _BETWEEN_RANKS) and isinstance(args[0], Operand):
            return self._tagged(example(node), lambda shape: carried_over(args[0].tag, args[0].shape, shape))
        step = RowStep(function_of(node), args, kwargs, self._rows, self.history)
        for _ in range(self._draws[node]):
            step.drawn = name, line_of(node)
            try:
                self.sweeps.append(step.sweeps_of_next_draw())
            except Unpinnable as reason:
                raise refusal(*step.drawn, reason) from None
            self.meshes += meshes_in(example(node)) if self.sweeps[-1] else []
        if _writes(node) and isinstance(args[0], Operand):
            (tag,) = step.tags([args[0].shape], of_first=True)
            self.values[node.all_input_nodes[0]] = Operand(args[0].shape, args[0].dtype, tag)
        shapes = [self._shape(tensor) for tensor in tensors_in(example(node))]
        tags = iter(step.tags(shapes) if shapes else ())
        return self._tagged(example(node), lambda _: next(tags))

    def _higher_order(self, node: fx.Node, args: Sequence[Any]) -> Any:
        name = name_of(node.target)
        if not name.startswith(_CALL_THEIR_BODY):
            return self._tagged(example(node), lambda _: Tag(Lost(f"{name} hides the rows")))
        results = self.through(bodies_of(node)[0], args)
        return results[0] if name == "autograd_function_apply" else results


def _writes(node: fx.Node) -> bool:
    name = name_of(node.target)
    return is_call(node) and (name == "setitem" or (name.endswith("_") and not name.endswith("__")))
