"""Following the rows from a pinned call's arguments, through the code that runs eagerly."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from rngparity.compat.patches import replaced
from rngparity.core.blame import is_harness
from rngparity.core.draws import Line
from rngparity.pinning.common.rows.batch_part import BatchPart
from rngparity.pinning.common.rows.counts import RowCount, count_of
from rngparity.pinning.common.rows.history import History
from rngparity.pinning.common.rows.shadows import ROWS, Axis, Lost, map_leaves
from rngparity.pinning.common.rows.steps import Operand, RowStep, Tag, scaled
from rngparity.tracing.catalogue import name_of
from rngparity.tracing.kernels import tensors_in

_SIZES = ("shape", "size", "numel", "nelement")
_ESCAPES = {"__len__": "len()", "tolist": "tolist()", "numpy": "NumPy", "__array__": "NumPy"}
_DYNAMO = str(Path(torch._dynamo.__file__).parent)
_OUT_OF_SIGHT = Tag(Lost("vmap, or code that torch does not see, hides the rows"))
_DYNAMIC = "_dynamo_weak_dynamic_indices"
GRAPH_BREAK = "a graph break"


def _inner(tensor: Tensor) -> list[Tensor]:
    """What a wrapper such as a DTensor holds."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return tensors_in([getattr(tensor, name) for name in names])


def _geometry(tensor: Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _memory(tensor: Tensor) -> StorageWeakRef | None:
    is_plain = torch._C._has_storage(tensor) and not tensor.is_nested and not _inner(tensor)
    return StorageWeakRef(tensor.untyped_storage()) if is_plain else None


def carried_over(tag: Tag, before: Sequence[int], after: Sequence[int]) -> Tag:
    """The tag of a tensor, for its shard or for the whole of which it is one."""
    if isinstance(axis := tag.mark, Axis) and (len(before), before[axis.dim]) != (
        len(after),
        after[axis.dim] if axis.dim < len(after) else None,
    ):
        return Tag(Lost("a DTensor that is sharded by rows is taken apart"))
    return tag


class RowFlow:
    """Where the tensors of one pinned call have their rows.

    Attributes:
        for_compiler: Dynamo runs the call. It needs the rows as a dynamic size, and takes only plain ints.
        step: The call in progress.
        for_graph: The sizes that Dynamo has read since the last graph. If the next does not take one, it has
            gone to the program's own code.
    """

    def __init__(self, part: BatchPart, *, for_compiler: bool) -> None:
        self.part, self.for_compiler = part, for_compiler
        self.history = History()
        self.step: RowStep | None = None
        self.for_graph: list[int] = []
        self.backward_pass = torch._C._current_graph_task_id()
        # The weak references keep an address from being used again.
        self._tags: dict[int, tuple[Any, Tag]] = {}
        self._memories: dict[StorageWeakRef | None, tuple[Any, Tag]] = {}

    def escapes(self, how: str) -> None:
        self.history.escapes(how)

    def note_sizes_left_over(self, taken: Sequence[Any] = ()) -> None:
        if any(all(size is not each for each in taken) for size in self.for_graph):
            self.escapes(GRAPH_BREAK)
        self.for_graph.clear()

    def tag(self, tensor: Tensor) -> Tag:
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return _OUT_OF_SIGHT
        if (known := self._tags.get(tensor._cdata)) is not None:
            return known[1]
        for inner in _inner(tensor):
            if any(tag := self.tag(inner)):
                return carried_over(tag, inner.shape, tensor.shape)
        if (known := self._memories.get(_memory(tensor))) is not None:  # autograd makes aliases by itself
            return known[1] if known[0] == _geometry(tensor) else _OUT_OF_SIGHT
        return Tag()

    def set_tag(self, tensor: Tensor, tag: Tag) -> None:
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor, tag = torch._C._functorch.get_unwrapped(tensor), _OUT_OF_SIGHT
        self._tags[tensor._cdata] = torch._C._WeakTensorRef(tensor), tag  # type: ignore[attr-defined]
        for inner in _inner(tensor):
            self.set_tag(inner, carried_over(tag, tensor.shape, inner.shape))
        if tag.mark and (memory := _memory(tensor)) is not None:
            self._memories[memory] = _geometry(tensor), tag
        if self.for_compiler and isinstance(tag.mark, Axis):
            setattr(tensor, _DYNAMIC, {*getattr(tensor, _DYNAMIC, ()), tag.mark.dim})

    def sweeps_of_next_draw(self, shape: Sequence[int], op: str, line: Line) -> int | None:
        if self.step is None:
            return None
        self.step.drawn = op, line
        return self.step.sweeps_of_next_draw(tuple(shape))

    def _operand(self, leaf: Any) -> Any:
        if isinstance(leaf, RowCount) and leaf.escape != self.escapes:  # an earlier call has left it
            self.escapes("a size that an earlier call has kept")
            return leaf.real
        if not isinstance(leaf, Tensor):
            return leaf
        return Operand(_shape(leaf), leaf.dtype, self.tag(leaf), isinstance(leaf, torch.nn.Parameter))

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = name_of(
            getattr(function, "__self__", function) if name_of(function) == "__get__" else function
        )
        with torch._C.DisableTorchFunction():
            if name in _SIZES or name in _ESCAPES:
                return self._size(name, function, args, kwargs)
            self.note_sizes_left_over()
            operands, keywords = map_leaves(self._operand, (args, kwargs))
            step = RowStep(function, operands, keywords, self.part.rows, self.history)
        with replaced(self, "step", step):
            result = function(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            changed = [args[0]] if name == "__setitem__" else tensors_in(result)
            tags = step.tags(list(map(_shape, changed)), of_first=name == "__setitem__") if changed else ()
            for tensor, tag in zip(changed, tags, strict=True):
                self.set_tag(tensor, tag)
        return result

    def _size(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if (mark := self.tag(tensor := tensors_in((args, kwargs))[0]).mark) is None:
            return result
        reader = _reader()
        if reader.f_code.co_filename == "<string>" and reader.f_back.f_code.co_filename.startswith(_DYNAMO):
            return result  # it explains a guard that has failed
        if isinstance(mark, Lost):
            self.history.reads_size_of_lost_rows(mark.reason)
            return result
        in_shadow = torch.empty(scaled(tensor.shape, mark, self.part.rows, ROWS), device="meta")
        shadow = function(in_shadow, *args[1:], **kwargs) if name in (*_SIZES, "__len__") and args else None
        if shadow is not None and shadow == result:
            return result
        if isinstance(shadow, int) and reader.f_code.co_filename.startswith(_DYNAMO):
            self.for_graph.append(count_of(result, shadow, self.escapes))
            return self.for_graph[-1]
        if shadow is None or name in _ESCAPES or self.for_compiler:
            self.escapes(_ESCAPES.get(name, GRAPH_BREAK))
            if name in _ESCAPES and name != "__len__":
                self.history.picks_rows(_ESCAPES[name])
            return result
        if isinstance(result, int):
            return count_of(result, shadow, self.escapes)
        return torch.Size([count_of(*sizes, self.escapes) for sizes in zip(result, shadow, strict=True)])


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)


def _restore_dynamic(tensor: Tensor, dims: set[int] | None) -> None:
    vars(tensor).pop(_DYNAMIC, None)
    vars(tensor).update({} if dims is None else {_DYNAMIC: dims})


def _reader() -> Any:
    """The frame that has asked for a size."""
    frame: Any = sys._getframe()
    while is_harness(frame.f_code.co_filename) or frame.f_code.co_filename.endswith("eval_frame.py"):
        frame = frame.f_back
    return frame


class _FlowLocal(threading.local):
    flow: RowFlow | None = None
    is_watching = False


_local = _FlowLocal()


def current_flow(part: BatchPart | None = None) -> RowFlow | None:
    """That of this part, or of any. A backward pass has none: its draws repeat forward's."""
    flow = _local.flow
    if flow is None or part not in (None, flow.part):
        return None
    return flow if flow.backward_pass == torch._C._current_graph_task_id() else None


def is_watching() -> bool:
    """Dynamo compiles apart for it, since it guards on function modes."""
    return _local.is_watching


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _followed(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    flow = current_flow()
    return function(*args, **kwargs) if flow is None or flow.step else flow.call(function, args, kwargs)


class _Watcher(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return _followed(func, args, kwargs or {})


skip_code(_Watcher.__torch_function__.__code__)


@contextmanager
def watching() -> Iterator[None]:
    """A recomputation needs it too, or Dynamo would give it other graphs than forward's."""
    is_on = any(isinstance(mode, _Watcher) for mode in torch.overrides._get_current_function_mode_stack())
    with nullcontext() if is_on else _Watcher(), replaced(_local, "is_watching", True):
        yield


def unfollowed() -> Any:
    """A block for a compiled graph, which has been followed as a whole."""
    return replaced(_local, "flow", None)


@contextmanager
def following_rows(
    part: BatchPart,
    parameters: Sequence[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    for_compiler: bool,
) -> Iterator[None]:
    """A pinned call. Inside another, it finds its arguments followed already."""
    with ExitStack() as stack:
        if (outer := current_flow(part)) is not None:
            stack.enter_context(replaced(outer, "for_compiler", outer.for_compiler or for_compiler))
        else:
            flow, dims = (
                RowFlow(part, for_compiler=for_compiler),
                list(part.batch_dims(parameters, args, kwargs)),
            )
            for tensor, dim in dims:
                stack.callback(_restore_dynamic, tensor, vars(tensor).get(_DYNAMIC))
                flow.set_tag(tensor, Tag(None if dim is None else Axis(dim)))
            if all(dim is None for _, dim in dims) and part.default_dim is not None and not part.dims:
                flow.escapes("a call none of whose arguments has the rows")
            if any(type(each) is int and each == part.rows for each in (*args, *kwargs.values())):
                flow.escapes("an int argument")
            stack.enter_context(replaced(_local, "flow", flow))
        with watching():
            yield
