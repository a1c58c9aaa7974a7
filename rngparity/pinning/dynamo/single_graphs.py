"""The short way through a pinned call that is one compiled graph and nothing else.

Most of a pinned call's fixed cost is for the Python between graphs, which may draw, set generators or be
recomputed. A function that Dynamo compiles whole has none. So while every call of it has been one such
graph, the next is only looked up in Dynamo's cache. If it is not there, none of the program has run yet, and
the call starts again the long way.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from rngparity.compat.dynamo import is_compile_wrapper
from rngparity.compat.patches import replaced
from rngparity.core.errors import PinError
from rngparity.tracing.fx_graphs import calls_foreign_code

# As torch's wrapper does in its newer versions, so that an error inside autocast does not leave that on.
_restoring_dispatch_keys: Any = (
    torch._C._PreserveDispatchKeyGuard
    if hasattr(torch._C, "_dynamo_save_local_dispatch_key_set")
    else nullcontext
)


class NeedsLongWay(Exception):
    """Dynamo has no graph for these arguments, and nothing has run."""


def function_wholly_in(module: fx.GraphModule) -> CodeType | None:
    """For a backend: the function that Dynamo is compiling, if this graph does all that it does."""
    output = InstructionTranslator.current_tx().output
    is_part = output.compile_subgraph_reason.graph_break or TracingContext.get().ddp_optimizer_ctx is not None
    calls_afterwards = output.side_effects.tensor_hooks or output.root_tx.debug_locals  # hooks, and loggers
    if is_part or calls_afterwards or calls_foreign_code(module):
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
class _LongCalls:
    """The calls of one code object that went the long way. Only those can change Dynamo's cache for it."""

    unfinished: int = 0
    were_single: bool | None = None


_histories: WeakKeyDictionary[CodeType, _LongCalls] = WeakKeyDictionary()
_lock = threading.Lock()


class _LookupOnly:
    """A callback for Dynamo's frame evaluation, which finds the graphs of a backend and compiles none."""

    def __init__(self, code: CodeType, backend: Any) -> None:
        self._code, self._torchdynamo_orig_backend = code, backend

    def __call__(self, frame: Any, *_: Any, **__: Any) -> ConvertFrameReturn:
        if frame.f_code is self._code:
            raise NeedsLongWay
        return ConvertFrameReturn(apply_to_code=False)  # such as a finalizer's frame


class SingleGraph:
    """The short way to call `entry`, a function or a module whose code object only pins use.

    Args:
        is_allowed: If not, it only keeps the history, which other pins of this code object rely on.
    """

    def __init__(self, entry: Any, backend: Any, *, is_allowed: bool) -> None:
        self._function = type(entry).forward.__get__(entry) if isinstance(entry, nn.Module) else entry
        self._code = self._function.__code__
        self._history = _histories.setdefault(self._code, _LongCalls())
        self._lookup = _LookupOnly(self._code, backend)
        self._is_allowed = is_allowed and not hasattr(backend, "backend_ctx_ctor")

    def is_ready(self) -> bool:
        history = self._history
        return bool(self._is_allowed and history.were_single and not history.unfinished and _is_plain_call())

    def run(self, args: Any, kwargs: Any) -> Any:
        """What torch's wrapper does, less its settings for compiling."""
        depth = torch._C._functorch.get_dynamic_layer_stack_depth()
        ran: list[CodeType | None] = []
        with replaced(_local, "ran", ran), _restoring_dispatch_keys():
            prior = set_eval_frame(self._lookup)
            try:
                result = self._function(*args, **kwargs)
            except TypeError:
                if not ran:  # the arguments do not fit, and the long way takes a key before it says so
                    raise NeedsLongWay from None
                raise
            finally:
                set_eval_frame(prior)
                torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)  # after an error in vmap
        if ran != [self._code]:
            self._history.were_single = False
            raise PinError(
                "this call was not pinned, since Dynamo stopped running the function as one graph just as it "
                "began, perhaps for another thread's call: call it again"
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


def _is_plain_call() -> bool:
    """Whether `torch.compile` would now only look up a graph, with no tracer, mode or hook around it."""
    stance = eval_frame._stance
    return (stance.stance, stance.backend) == ("default", None) and not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or is_fx_symbolic_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
        or nn.modules.module._has_any_global_hook()
    )


def is_bare_compile(entry: Any, compiled: Any) -> bool:
    """Whether an executor made `torch.compile(entry, ...)` of it, with nothing of its own around either."""
    if isinstance(entry, nn.Module):
        if type(compiled) is not eval_frame.OptimizedModule or compiled._orig_mod is not entry:
            return False
        has_hooks = any(each._forward_hooks or each._forward_pre_hooks for each in (entry, compiled))
        has_hooks |= any(each._backward_hooks or each._backward_pre_hooks for each in (entry, compiled))
        return not has_hooks and "forward" not in vars(entry) and _is_torchs_wrapper(compiled.forward)
    return _is_torchs_wrapper(compiled) and compiled._torchdynamo_orig_callable is entry


def _is_torchs_wrapper(function: Any) -> bool:
    return is_compile_wrapper(getattr(function, "__code__", None))
