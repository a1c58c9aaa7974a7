"""The layouts that eager gives the tensors of a Dynamo graph, whose example values may have others."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rngparity.pinning.common.eager_stream import hint, layout_of, lead_of
from rngparity.pinning.common.real_strides import RealStrides, fakes_with_real_strides
from rngparity.pinning.common.sites import Layouts, has_layout, layouts_of
from rngparity.tracing.catalogue import name_of
from rngparity.tracing.fx_graphs import bodies_of, example, function_of, is_call, is_checkpoint
from rngparity.tracing.kernels import tensors_in

_EAGER_LAYOUT = "rngparity_eager_layout"  # in the meta of a node whose example has another


def note_eager_layouts(module: fx.GraphModule) -> None:
    """Call this before `eager_layouts`, and before the graph is copied."""
    with fakes_with_real_strides() as mode:
        _follow(module, {}, mode)


def eager_layouts(arguments: Any) -> Layouts:
    """One for each leaf of the example values of these nodes and constants."""
    layouts: list[Any] = []
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, fx.Node) and _EAGER_LAYOUT in leaf.meta:
            layouts.append(leaf.meta[_EAGER_LAYOUT]._replace(lead=lead_of(example(leaf))))
        else:
            layouts += layouts_of([example(leaf) if isinstance(leaf, fx.Node) else leaf], {})
    return layouts


def _static(value: Any) -> Any:
    """An example value with the sizes that it has in this call, in the present fake mode."""
    if has_layout(value):
        shape, strides = (list(map(hint, each)) for each in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    return hint(value) if isinstance(value, torch.SymInt) else value


def _follow(module: fx.GraphModule, given: Mapping[fx.Node, Any], mode: RealStrides) -> Any:
    """Run the graph again wherever strides are in doubt, and give its outputs."""
    values = dict(given)
    for node in module.graph.nodes:
        if node not in values:
            values[node] = _value_of(node, values, mode)
        value, own = values[node], example(node)
        if has_layout(value) and has_layout(own) and value.stride() != tuple(map(hint, own.stride())):
            node.meta[_EAGER_LAYOUT] = layout_of(value)
    return fx.map_arg(module.graph.output_node().args[0], values.__getitem__)


def _value_of(node: fx.Node, values: Mapping[fx.Node, Any], mode: RealStrides) -> Any:
    args: Any = fx.map_arg(node.args, values.__getitem__)
    kwargs: Any = fx.map_arg(node.kwargs, values.__getitem__)
    if is_call(node) and is_checkpoint(node):
        body = bodies_of(node)[0]
        return _follow(body, dict(zip(body.graph.find_nodes(op="placeholder"), args[1:], strict=False)), mode)
    expected, operands = tree_map(_static, example(node)), tensors_in((args, kwargs))
    results, name = tensors_in(expected), name_of(node.target)
    if not is_call(node) or bodies_of(node) or not results or not all(map(has_layout, operands + results)):
        return expected
    if name.endswith("_") and not name.endswith("__"):
        return args[0] if args and _shapes(args[0]) == _shapes(expected) else expected
    is_item = name == "getitem" and not isinstance(args[0], Tensor)
    has_other_operands = is_item or any(_EAGER_LAYOUT in each.meta for each in node.all_input_nodes)
    if has_other_operands or not all(map(Tensor.is_contiguous, operands)):
        with suppress(Exception):  # it needs the data, or a context such as autocast
            before, result = mode.corrections, function_of(node)(*args, **kwargs)
            # Otherwise the example knows better, as it was made inside the graph's contexts.
            if (has_other_operands or mode.corrections > before) and _shapes(result) == _shapes(expected):
                return _with_strides_of(result, expected)
    return expected


def _with_strides_of(result: Any, expected: Any) -> Any:
    """The dtypes stay as expected, since the result was computed without the graph's autocast."""
    strides = (each.stride() for each in tensors_in(result))
    return tree_map_only(Tensor, lambda each: each.new_empty_strided(each.shape, next(strides)), expected)


def _shapes(value: Any) -> list[Any]:
    return [each.shape for each in tensors_in(value) if has_layout(each)]
