"""Calling a pinned graph once it is compiled."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, distributed, fx
from torch.utils._pytree import tree_map_only

from rngparity.compat.patches import replaced
from rngparity.core.errors import PinError, RngParityError
from rngparity.generators.cuda import quiet_alias
from rngparity.pinning.common import keys
from rngparity.pinning.common.eager_stream import laid_out, layout_of
from rngparity.pinning.common.keyed_blocks import may_be_recomputed, refuse_eager_streams
from rngparity.pinning.common.ledger import note
from rngparity.pinning.common.loose_draws import paused
from rngparity.pinning.common.refusals import Unpinnable, refusal, refuse_under_capture, without_draws
from rngparity.pinning.common.rows.batch_part import NOT_FOLLOWED, WHOLE
from rngparity.pinning.common.rows.counts import RowCount
from rngparity.pinning.common.rows.following import current_flow, unfollowed
from rngparity.pinning.common.sites import Layouts
from rngparity.pinning.dynamo.graphs import PinnedGraph
from rngparity.pinning.dynamo.row_plans import Planner
from rngparity.pinning.dynamo.single_graphs import note_graph
from rngparity.tracing.catalogue import name_of
from rngparity.tracing.flow import memory_of
from rngparity.tracing.fx_graphs import line_of
from rngparity.tracing.kernels import default_generator, state_bytes, tensors_in

_COMPILED_AND_CHECKPOINTED = (
    "it lies in a part that is compiled already, which backward would recompute unpinned. "
    "Leave that part uncompiled, or pin it in the place of torch.compile"
)
_SHARED_IN_ANOTHER_LAYOUT = (
    "the executor gave a graph's output another layout than eager's, and a copy would part it from "
    "its views. A later draw on it may not get eager's numbers: make it contiguous, or pin with "
    "streams='philox'"
)


class _GraphLocal(threading.local):
    is_running = False


_local = _GraphLocal()


def is_in_pinned_graph() -> bool:
    return _local.is_running


def _copies(args: tuple[Any, ...]) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), args)


@dataclass(eq=False)
class CompiledGraph:
    """Gives a compiled graph its states, and under "eager" puts the last ones back in their generators.

    Attributes:
        original: The graph before it was pinned.
        unchecked: The devices whose generators the first run must leave alone.
        is_borrowed: It is that of a part which the user has compiled, and is pinned for this call only.
        planner: It was compiled for a part of a batch.
        whole_of: The function, if any, of which it is all that runs.
        layouts: Eager's, for the outputs that a later draw may get. Its numbers depend on them.
    """

    original: fx.GraphModule
    pinned: PinnedGraph
    compiled: Any
    state_devices: list[torch.device]
    unchecked: list[torch.device]
    is_borrowed: bool
    planner: Planner | None
    whole_of: CodeType | None
    layouts: Layouts

    def named_children(self) -> Any:
        return self.compiled.named_children()

    def __call__(self, *args: Any) -> Any:
        if torch._guards.active_fake_mode() is not None:
            return self._rehearse(args)
        note(self.pinned.summary)
        note_graph(self.whole_of)
        for draw in self.pinned.summary.draws if self.is_borrowed and may_be_recomputed() else ():
            raise refusal(draw.op, draw.line, _COMPILED_AND_CHECKPOINTED)
        if self.pinned.streams == "philox":
            with paused():
                return self._run_for_rows(args, self.planner) if self.planner else self._run_whole(args)
        refuse_under_capture()
        refuse_eager_streams()
        generators = list(map(default_generator, self.pinned.devices))
        try:
            results = self._run(args, [generator.get_state() for generator in generators])
        except Exception as error:
            if generators and not isinstance(error, RngParityError | torch.OutOfMemoryError):
                self._draw_up_to_the_failure(args)
            raise
        own = len(results) - len(generators)
        for generator, state in zip(generators, results[own:], strict=True):
            quiet_alias(generator).set_state(state)
        return self._as_in_eager(results[:own], args)

    def _as_in_eager(self, outputs: Any, args: tuple[Any, ...]) -> Any:
        for position, layout in enumerate(self.layouts):
            if layout is None or layout_of(output := outputs[position]) == layout:
                continue
            if list(map(memory_of, tensors_in((args, outputs)))).count(memory_of(output)) > 1:
                warnings.warn(_SHARED_IN_ANOTHER_LAYOUT, stacklevel=1)
            else:
                with torch.set_grad_enabled(output.requires_grad):  # the break may lie inside `enable_grad`
                    outputs = (*outputs[:position], laid_out(output, layout), *outputs[position + 1 :])
        return outputs

    def _run_whole(self, args: tuple[Any, ...]) -> Any:
        if current_flow() is not None:  # even with no draw, the graph would hide the rows from later ones
            raise PinError(f"cannot pin this call: {NOT_FOLLOWED}")
        state = keys.state_for(self.pinned.draws, self.pinned.devices, meshes=self.pinned.meshes)
        return self._run(args, [state.to(device, non_blocking=True) for device in self.state_devices])

    def _run_for_rows(self, args: tuple[Any, ...], planner: Planner) -> Any:
        pinned, count, flow = self.pinned, keys.current_count(), current_flow()
        part = count.part if count is not None and count.applies() else None
        plan = planner.plan(flow, args) if flow else None
        with unfollowed():
            key, first = keys.take(pinned.draws, pinned.devices, meshes=pinned.meshes, has_rows=True)
            if count is not None and plan:
                count.require_same_rows(plan.meshes)
            numbers = [key, first]
            for n in range(pinned.draws):
                sweeps = plan.sweeps[n] if plan and flow and flow.part is part else None
                try:
                    numbers += part.span(key, first + n, sweeps) if part else WHOLE
                except Unpinnable as reason:
                    raise refusal(pinned.summary.draws[0].op, pinned.summary.draws[0].line, reason) from None
            state = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            plain = tuple(arg.real if isinstance(arg, RowCount) else arg for arg in args)
            results = self._run(plain, [state.to(device, non_blocking=True) for device in self.state_devices])
        if plan and flow:
            plan.finish(flow, args, results)
        return results

    def _rehearse(self, args: tuple[Any, ...]) -> Any:
        """DDPOptimizer runs each part of a graph on fake tensors, to learn the strides of its results."""
        forms = zip(self.pinned.examples.values(), self.state_devices, strict=True)
        states = [torch.empty(each.shape, dtype=each.dtype, device=device) for each, device in forms]
        results = self.compiled(*args, *states)
        own = len(results) - len(states)
        return results if self.pinned.streams == "philox" else self._as_in_eager(results[:own], args)

    def _run(self, args: tuple[Any, ...], states: list[Tensor]) -> Any:
        # Pinned draws leave the generators alone. If one moves in the first run, a draw was missed.
        with replaced(_local, "is_running", True):
            if not self.unchecked:
                return self.compiled(*args, *states)
            generators = list(map(default_generator, self.unchecked))
            before = list(map(state_bytes, generators))
            results = self.compiled(*args, *states)
        if list(map(state_bytes, generators)) != before:
            self._find_missed_draw(args, states, generators)
        self.unchecked = []
        return results

    def _find_missed_draw(
        self, args: tuple[Any, ...], states: list[Tensor], generators: list[torch.Generator]
    ) -> None:
        class Search(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                run = partial(super().run_node, node)
                return without_draws(run, generators, name_of(node.target), partial(line_of, node))

        search = Search(self.pinned.module)
        search.extra_traceback = False
        search.run(*_copies(args), *states)

    def _draw_up_to_the_failure(self, args: tuple[Any, ...]) -> None:
        """Only eager knows which draws precede the op that raised, so the graph is run again, on copies."""
        # A checkpoint ends each recomputation with an exception, and a collective must not run on one rank.
        if torch._C._current_graph_task_id() != -1 or _has_other_ranks():
            return
        autocasts = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")]

        def run() -> None:
            for device, is_enabled, dtype in autocasts:
                torch.set_autocast_enabled(device, is_enabled)
                torch.set_autocast_dtype(device, dtype)
            with suppress(Exception):
                self.original(*_copies(args))

        with ThreadPoolExecutor(1) as thread:  # whatever mode the graph enters and never leaves ends with it
            thread.submit(run)


def _has_other_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
