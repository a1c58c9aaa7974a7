"""DDP and FSDP2 modules that run without communicating, and are left as they were.

Their hooks still run, so a compiler sees the graph breaks and the buckets that it sees in training.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from rngparity.compat.patches import replaced


def is_data_parallel(thing: object) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return issubclass(type(thing), (DistributedDataParallel, *([fsdp.FSDPModule] if fsdp else [])))


def process_groups_size(module: Any) -> int:
    """The most ranks that it communicates with."""
    if isinstance(module, DistributedDataParallel):
        return int(module.process_group.size())
    return max((group.mesh_info.mesh.size() for group in _groups(module._get_fsdp_state())), default=1)


def _groups(state: Any) -> list[Any]:
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def _kept(owner: object, name: str) -> Any:
    return replaced(owner, name, getattr(owner, name))


@contextmanager
def kept_local(modules: Sequence[Any]) -> Iterator[None]:
    """Gradients stay on this rank, and FSDP2's parameters are whole. Entering is collective."""
    with ExitStack() as stack:
        for ddp in (each for each in modules if isinstance(each, DistributedDataParallel)):
            if ddp.reducer._rebuild_buckets():  # or else its next forward would
                ddp._has_rebuilt_buckets = True
            stack.enter_context(ddp.no_sync())
            stack.enter_context(replaced(ddp, "require_forward_param_sync", False))
            if ddp.static_graph:
                stack.enter_context(replaced(ddp, "_static_graph_delay_allreduce_enqueued", True))
        sharded = [each for each in modules if not isinstance(each, DistributedDataParallel)]
        outermost_first = sorted(sharded, key=lambda module: -len(list(module.modules())))
        states = {module._get_fsdp_state(): module for module in outermost_first}
        _initialise(list(states), stack)
        for state, module in states.items():
            if not all(group.is_unsharded for group in _groups(state)):
                module.unshard()
                stack.callback(module.reshard)
            is_plural = hasattr(state, "_fsdp_param_groups")
            stack.enter_context(
                replaced(state, *(("_fsdp_param_groups", []) if is_plural else ("_fsdp_param_group", None)))
            )
            stack.enter_context(_kept(state, "_training_state"))
            stack.enter_context(_kept(state._state_ctx, "iter_forward_root"))
        yield


def _initialise(states: Sequence[Any], stack: ExitStack) -> None:
    """FSDP2 takes the first module that runs for its root. The user's own first call is to choose again."""
    for state in (each for each in states if each._is_root is None):
        stack.enter_context(_kept(state, "_is_root"))
        stack.enter_context(replaced(state._state_ctx, "all_states", []))
        for group in _groups(state):
            stack.enter_context(_kept(group, "post_forward_mesh_info"))
    for state in states:
        state._lazy_init()
