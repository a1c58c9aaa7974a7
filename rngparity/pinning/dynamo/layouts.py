"""The layouts that eager gives the tensors of a Dynamo graph, whose example values may have others."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rngparity.pinning.common.eager_stream import Layout, empty_at, hint, layout_of
from rngparity.pinning.common.real_strides import (
    RealStrides,
    fakes_with_real_strides,
    is_row_major,
    warn_of_lost_layout,
)
from rngparity.pinning.common.sites import Layouts, has_layout, layouts_of
from rngparity.tracing.catalogue import ATTENTIONS, name_of
from rngparity.tracing.fx_graphs import (
    bodies_of,
    count_draws,
    example,
    example_arguments,
    function_of,
    is_call,
    is_checkpoint,
)
from rngparity.tracing.kernels import tensors_in

_CORRECTIONS = "rngparity_eager_layouts"  # in a node's meta, for its arguments whose examples are wrong
_RUN_ONCE = "tag_activation_checkpoint", "autograd_function_apply", "cond"
_RESTRIDES = "t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"


def note_eager_layouts(module: fx.GraphModule, *, ends_in_break: bool) -> None:
    """Call this before `eager_layouts`, and before the graph is copied."""
    with fakes_with_real_strides() as mode:
        follower = _LayoutFollower(mode, module.graph.output_node() if ends_in_break else None)
        follower.follow(module, ())
    for name in dict.fromkeys(name_of(node.target) for node in follower.culprits):
        warn_of_lost_layout("vmap" if name == "_add_batch_dim" else name)


def eager_layouts(node: fx.Node) -> Layouts:
    """One for each leaf of the arguments of a draw, or of the graph's output."""
    own = layouts_of(*example_arguments(node))
    return [new or old for new, old in zip(node.meta.get(_CORRECTIONS, own), own, strict=False)]


def _lead(tensor: Tensor) -> int:
    return hint(tensor.storage_offset()) if tensor.is_cuda else 0


def _form(tensor: Tensor) -> tuple[int, list[int], list[int]]:
    return _lead(tensor), list(map(hint, tensor.shape)), list(map(hint, tensor.stride()))


def _static(value: Any) -> Any:
    """An example value with the sizes that it has in this call, in the present fake mode."""
    if has_layout(value):
        return empty_at(*_form(value), dtype=value.dtype, device=value.device)
    return hint(value) if isinstance(value, torch.SymInt) else value


def _corrections(values: Any, examples: Any) -> list[Layout | None]:
    pairs = zip(tree_leaves(values), tree_leaves(examples), strict=False)
    return [
        layout_of(a) if has_layout(a) and has_layout(b) and _form(a) != _form(b) else None for a, b in pairs
    ]


def _shapes(value: Any) -> list[Any]:
    return [each.shape for each in tensors_in(value) if has_layout(each)]


def _has_one_layout(value: Any) -> bool:
    return all(has_layout(each) and sum(size > 1 for size in each.shape) < 2 for each in tensors_in(value))


def _in_place_of(expected: Any, results: Iterable[Tensor]) -> Any:
    """The dtypes stay as expected, since the results were computed without the graph's autocast."""
    remaining = iter(results)

    def replacing(old: Tensor) -> Tensor:
        new = next(remaining)
        return new if new.dtype == old.dtype else empty_at(*_form(new), dtype=old.dtype, device=old.device)

    return tree_map_only(Tensor, replacing, expected)


class _LayoutFollower:
    """Runs a graph again wherever strides are in doubt.

    Attributes:
        culprits: The calls that could not be followed, and on which a draw or `followed_output` depends.
    """

    def __init__(self, mode: RealStrides, followed_output: fx.Node | None) -> None:
        self.culprits: list[fx.Node] = []
        self._mode, self._followed_output = mode, followed_output
        self._lost: dict[fx.Node, fx.Node] = {}  # each node whose layout is unknown, with its culprit
        self._outdated: set[int] = set()  # the examples that Dynamo has since given other strides in place

    def follow(self, module: fx.GraphModule, inputs: Any) -> Any:
        """Give the graph's outputs. `inputs` are for its last placeholders."""
        nodes = module.graph.nodes
        self._outdated |= {id(example(n)) for n in nodes if is_call(n) and name_of(n.target) in _RESTRIDES}
        values = dict(zip(module.graph.find_nodes(op="placeholder")[::-1], inputs[::-1], strict=False))
        for node in nodes:
            arguments: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            corrections = _corrections(arguments, example_arguments(node))
            if any(corrections):
                node.meta[_CORRECTIONS] = corrections
            culprit = next(filter(None, map(self._lost.get, node.all_input_nodes)), None)
            if culprit is not None and name_of(node.target) != "contiguous":
                self._lost[node] = culprit
                self.culprits += [culprit] * (node is self._followed_output or count_draws(node) > 0)
            if node not in values:
                values[node] = self._value_of(node, *arguments)
        return fx.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _value_of(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        expected, name = tree_map(_static, example(node)), name_of(node.target)
        if not is_call(node) or not tensors_in(expected):
            return expected
        if name.endswith("_") and not name.endswith("__") and name not in _RESTRIDES:
            return args[0] if args and example(node) is example_arguments(node)[0][0] else expected
        if name == "max_pool1d" and has_layout(own := example(node)) and own.is_cpu and not own.requires_grad:
            return expected.contiguous()  # there it has a kernel of its own, which fake tensors never reach
        is_outdated = any(id(each) in self._outdated for each in tensors_in(example(node)))
        is_in_doubt = _CORRECTIONS in node.meta or is_outdated
        results = (
            self._of_bodies(node, args) if bodies_of(node) else self._of_call(node, args, kwargs, is_in_doubt)
        )
        if results is not None and (is_outdated or _shapes(results) == _shapes(expected)):
            return _in_place_of(expected, results)
        if is_in_doubt and not _has_one_layout(expected):
            self._lost.setdefault(node, node)
        return expected

    def _of_bodies(self, node: fx.Node, args: Any) -> list[Tensor] | None:
        name, bodies = name_of(node.target), bodies_of(node)
        if name not in _RUN_ONCE:
            return None
        if _CORRECTIONS in node.meta and count_draws(node) and not is_checkpoint(node):
            self.culprits.append(node)  # its draws are pinned as one call, in the layouts that they get
        count = len(tensors_in(example(node)))  # a Function's body also returns what it saves
        if name != "cond":
            return tensors_in(self.follow(bodies[0], args[len(bodies) :]))[:count]
        first, second = (tensors_in(self.follow(body, args[-1])) for body in bodies)
        return first if list(map(_form, first)) == list(map(_form, second)) else None

    def _of_call(self, node: fx.Node, args: Any, kwargs: Any, is_in_doubt: bool) -> list[Tensor] | None:
        operands, name, mode = tensors_in((args, kwargs)), name_of(node.target), self._mode
        if not all(map(has_layout, operands + tensors_in(example(node)))):
            return None
        if is_in_doubt or "fft" in name or "stft" in name or not all(map(is_row_major, operands)):
            for given in (args, kwargs), tree_map_only(Tensor, _as_under_autocast, (args, kwargs)):
                with suppress(Exception):  # it needs the data, or a context such as autocast
                    mode.calls = mode.corrections = 0
                    result = function_of(node)(*given[0], **given[1])
                    # A composite's example knows better, as it chose its kernels inside the graph's contexts.
                    is_kernel = mode.calls == 1 and name not in ATTENTIONS
                    return tensors_in(result) if is_in_doubt or is_kernel or mode.corrections else None
        return None


def _as_under_autocast(tensor: Tensor) -> Tensor:
    """All floats in one dtype, with their layouts kept."""
    is_float = tensor.is_floating_point()
    return empty_at(*_form(tensor), dtype=torch.float32, device=tensor.device) if is_float else tensor
