"""Torch's structured control flow as plain Python, for the reference.

As higher-order ops, `cond`, `while_loop`, `scan` and `map` hide their bodies from every dispatch mode, and
their gradients need Dynamo. As Python, their draws are seen, and autograd keeps forward's numbers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import generic_scan
from torch.utils._pytree import tree_map

from rngparity.compat.patches import patched

Body = Callable[..., Any]


def _cond(pred: Any, true_fn: Body, false_fn: Body, operands: Sequence[Any]) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _while_loop(cond_fn: Body, body_fn: Body, carried: Sequence[Any], additional: Sequence[Any]) -> Any:
    values = tuple(value.clone() if isinstance(value, Tensor) else value for value in carried)
    while cond_fn(*values, *additional):
        values = body_fn(*values, *additional)
    return values


def _scan(combine_fn: Body, init: Any, xs: Any, additional_inputs: Sequence[Any]) -> Any:
    # Torch's own loop, as some releases call the body once more to learn its shapes, and that call draws.
    return generic_scan(combine_fn, init, xs, additional_inputs=additional_inputs)


def _map(body: Body, xs: Sequence[Tensor], shared: Sequence[Any]) -> Any:
    results = [body(*row, *shared) for row in zip(*xs, strict=True)]
    return tree_map(lambda *rows: torch.stack(rows), *results)


_IN_PYTHON: dict[str, Body] = {"cond": _cond, "while_loop": _while_loop, "scan": _scan, "map_impl": _map}


def _call(in_python: Body, original: Body, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return in_python(*args, **kwargs)


@contextmanager
def plain_control_flow() -> Iterator[None]:
    """A block in which this thread's control flow is plain Python."""
    with ExitStack() as stack:
        for name, in_python in _IN_PYTHON.items():
            op = getattr(torch.ops.higher_order, name)
            stack.enter_context(patched(type(op), "__call__", partial(_call, in_python)))
        yield
