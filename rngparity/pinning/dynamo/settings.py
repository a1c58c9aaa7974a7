"""How Dynamo is set while it compiles a frame of a pinned call."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import fx
from torch._dynamo import trace_rules
from torch._dynamo.variables import SkipFunctionVariable
from torch.utils._python_dispatch import _disable_current_modes

from rngparity.compat.patches import patched, replaced
from rngparity.generators.cuda import default_generators, quiet_alias
from rngparity.pinning.common.refusals import Unpinnable, refusal
from rngparity.pinning.common.rows.following import is_watching
from rngparity.pinning.common.shards import attention_on_shard, distributed_in
from rngparity.pinning.dynamo.row_plans import rows_as_a_symbol
from rngparity.tracing.catalogue import draws_with
from rngparity.tracing.fx_graphs import line_of

_HANDLING_GENERATORS = (
    torch.seed,
    torch.cuda.seed,
    torch.cuda.seed_all,
    torch.cuda.manual_seed,
    torch.cuda.manual_seed_all,
    torch.cuda.get_rng_state_all,
    torch.cuda.set_rng_state_all,
)
"""Dynamo would put these in a graph, where a compiler runs them once or never."""


def _handles_generators(function: Any) -> bool:
    return any(function is each for each in _HANDLING_GENERATORS)


def _rule(lookup: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return SkipFunctionVariable if _handles_generators(function) else lookup(function, *args, **kwargs)


def _example(run_node: Any, tracer: Any, node: fx.Node, args: Any, kwargs: Any, module: Any) -> Any:
    """DTensor has no rule for the unfused attention that dropout may need, so this runs on the shard."""
    attention = torch.nn.functional.scaled_dot_product_attention
    if node.target is attention and distributed_in((args, kwargs)) and draws_with(attention, args, kwargs):
        with suppress(Unpinnable):  # the backend says so, with the line
            return attention_on_shard(lambda _, args, kwargs: attention(*args, **kwargs), args, kwargs)
    return run_node(tracer, node, args, kwargs, module)


@contextmanager
def pinning_settings(pins: int, *, constant_floats: bool) -> Iterator[None]:
    """`pins` is how many pinned functions Dynamo has been given.

    Args:
        constant_floats: Recompile for a float that varies. Only AOTAutograd can ask for that as it needs it.
    """
    config = torch._dynamo.config
    # After a graph break all pins share the program's code objects, so each brings an allowance of its own.
    limit = config.recompile_limit
    limit = min(limit * (pins + 1), max(limit, config.accumulated_recompile_limit))
    changes = config.patch(
        recompile_limit=limit,
        specialize_float=constant_floats or config.specialize_float,
        use_numpy_random_stream=True,  # or else NumPy's draws would become torch's
        skip_nnmodule_hook_guards=False,  # or else a hook that is added later would never run
    )
    # Under DDPOptimizer, Dynamo would leave the call's dispatch mode on.
    with changes, _disable_current_modes(), patched(trace_rules, "lookup_inner", _rule), ExitStack() as stack:
        stack.enter_context(patched(torch._dynamo.utils, "run_node", _example))
        if dtensor := sys.modules.get("torch.distributed.tensor"):
            # On a GPU, DTensor would move the generator for the examples, and torch 2.10 cannot trace that.
            stack.enter_context(replaced(dtensor._random, "_rng_tracker", None))
            stack.enter_context(patched(dtensor._dispatch, "is_rng_supported_mesh", lambda *_: False))
        if is_watching():
            stack.enter_context(rows_as_a_symbol())
        if generators := default_generators():  # a compile saves and restores them, which cuDNN must not see
            stack.enter_context(
                replaced(torch.cuda, "default_generators", tuple(map(quiet_alias, generators)))
            )
        yield


def refuse_seeding(module: fx.GraphModule) -> None:
    """For a backend that was used without these settings."""
    for node in module.graph.nodes:
        if _handles_generators(node.target):
            reason = "Dynamo has put it inside a graph; rngparity.pin keeps it outside"
            raise refusal(node.name, line_of(node), reason)
