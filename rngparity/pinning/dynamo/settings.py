"""How Dynamo is set while it compiles a frame of a pinned call."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx
from torch._dynamo import trace_rules
from torch._dynamo.variables import SkipFunctionVariable

from rngparity.compat.patches import patched, replaced
from rngparity.generators.cuda import default_generators, quiet_alias
from rngparity.pinning.common.refusals import refusal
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


@contextmanager
def pinning_settings(pins: int) -> Iterator[None]:
    """`pins` is how many pinned functions Dynamo has been given."""
    config = torch._dynamo.config
    # After a graph break all pins share the program's code objects, so each brings an allowance of its own.
    limit = config.recompile_limit
    limit = min(limit * (pins + 1), max(limit, config.accumulated_recompile_limit))
    changes = config.patch(
        recompile_limit=limit,
        use_numpy_random_stream=True,  # or else NumPy's draws would become torch's
        skip_nnmodule_hook_guards=False,  # or else a hook that is added later would never run
    )
    with changes, patched(trace_rules, "lookup_inner", _rule), ExitStack() as stack:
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
