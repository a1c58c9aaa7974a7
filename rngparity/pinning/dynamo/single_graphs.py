"""The short way through a pinned call that is one compiled graph and nothing else.

Most of a pinned call's fixed cost is for the Python between graphs, which may draw, set generators or be
recomputed. A function that Dynamo compiles whole has none. So while every call of it has been one such
graph, the next is only looked up in Dynamo's cache. If it is not there, none of the program has run yet, and
the call starts again the long way.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import eval_frame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn
from torch._guards import TracingContext

from rngparity.compat.patches import replaced
from rngparity.core.errors import PinError
from rngparity.tracing.fx_graphs import calls_foreign_code


class NeedsCompiling(Exception):
    """Dynamo has no graph for these arguments."""


def function_wholly_in(module: fx.GraphModule) -> CodeType | None:
    """For a backend: the function that Dynamo is compiling, if this graph does all that it does."""
    output = InstructionTranslator.current_tx().output
    is_part = output.compile_subgraph_reason.graph_break or TracingContext.get().ddp_optimizer_ctx is not None
    if is_part or output.side_effects.tensor_hooks or calls_foreign_code(module):
        return None
    code: CodeType = output.root_tx.f_code
    return code


class _GraphsLocal(threading.local):
    ran: list[CodeType | None] | None = None


_local = _GraphsLocal()


def note_graph(whole_of: CodeType | None) -> None:
    """Called by each pinned graph as it starts."""
    if _local.ran is not None:
        _local.ran.append(whole_of)


@dataclass
class _History:
    """The calls of one code object that went the long way. Only those can change Dynamo's cache for it."""

    unfinished: int = 0
    were_single: bool | None = None


_histories: WeakKeyDictionary[CodeType, _History] = WeakKeyDictionary()
_lock = threading.Lock()


class _LookupOnly:
    """A callback for Dynamo's frame evaluation, which finds the graphs of a backend and compiles none."""

    def __init__(self, code: CodeType, backend: Any) -> None:
        self._code, self._torchdynamo_orig_backend = code, backend

    def __call__(self, frame: Any, *_: Any, **__: Any) -> ConvertFrameReturn:
        if frame.f_code is self._code:
            raise NeedsCompiling
        return ConvertFrameReturn(apply_to_code=False)  # such as a finalizer's frame


class SingleGraph:
    """The short way to call `entry`, a function or a module whose code object only pins use.

    Args:
        compiled: What the executor made of it.
        backends: Those that it gave to `torch.compile`.
    """

    def __init__(self, entry: Any, compiled: Any, backends: Sequence[Any]) -> None:
        is_module = isinstance(entry, nn.Module)
        self._function = entry.forward if is_module else entry
        self._code = self._function.__code__
        self._history = _histories.setdefault(self._code, _History())
        self._lookup = _LookupOnly(self._code, backends[0])
        # An executor that does anything around torch.compile, or a backend around its calls, must get to.
        is_bare = _is_compile_of(entry, compiled) and not hasattr(backends[0], "backend_ctx_ctor")
        self._is_bare = is_bare and len(backends) == 1

    def is_ready(self) -> bool:
        """Whether calls have been single graphs, and `torch.compile` would now only look one up."""
        stance = eval_frame._stance
        return bool(
            self._is_bare
            and self._history.were_single
            and not self._history.unfinished
            and (stance.stance, stance.backend) == ("default", None)
            and not (torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())
            and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
            and not (torch.compiler.is_compiling() or nn.modules.module._has_any_global_hook())
        )

    def run(self, args: Any, kwargs: Any) -> Any:
        depth = torch._C._functorch.get_dynamic_layer_stack_depth()
        ran: list[CodeType | None] = []
        outer, _local.ran = _local.ran, ran
        prior = set_eval_frame(self._lookup)
        try:
            result = self._function(*args, **kwargs)
        finally:
            set_eval_frame(prior)
            _local.ran = outer
            torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)  # a graph may raise in vmap
        if ran != [self._code]:
            self._history.were_single = False
            raise PinError(
                "this call was not pinned: as it began, Dynamo stopped compiling the function whole, "
                "as it can for another thread's call. Call it again"
            )
        return result

    @contextmanager
    def observing(self) -> Iterator[None]:
        """A block for a call that goes the long way."""
        history = self._history
        ran: list[CodeType | None] = []
        with _lock:
            history.unfinished += 1
        try:
            with replaced(_local, "ran", ran):
                yield
        finally:
            with _lock:
                history.were_single = history.were_single is not False and ran == [self._code]
                history.unfinished -= 1


def _is_compile_of(entry: Any, compiled: Any) -> bool:
    if type(compiled) is eval_frame.OptimizedModule:
        return compiled._orig_mod is entry and not (compiled._forward_hooks or compiled._forward_pre_hooks)
    is_wrapper = getattr(getattr(compiled, "__code__", None), "co_name", None) == "compile_wrapper"
    return is_wrapper and compiled._torchdynamo_orig_callable is entry
