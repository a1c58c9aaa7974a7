"""What one torch call does with the rows of a batch, learnt from its *shadow*.

The shadow is the same call on meta tensors, in a batch of a large prime number of rows. There a size tells
whether it counts rows, even inside torch's composites, and even if the real batch has just one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from rngparity.tracing.catalogue import name_of
from rngparity.tracing.kernels import KernelCall, is_seeded, tensors_in

ROWS = 100_003


@dataclass(frozen=True)
class Axis:
    """The dimension that holds a tensor's rows, in their order.

    Attributes:
        run: How many neighbouring indices each row has there: T for B * T, and 1 for T * B. None if unknown.
        is_anchored: The data come from the rows. Otherwise the tensor was only made in their number.
        counts: Its values are the rows' numbers, as those of `arange` are.
    """

    dim: int
    run: int | None = 1
    is_anchored: bool = True
    counts: bool = False


@dataclass(frozen=True)
class Lost:
    """The tensor depends on the rows, but they cannot be located in it."""

    reason: str


Mark = Axis | Lost | None
"""None is that of a tensor which is the same for all parts of a batch."""


@dataclass(frozen=True)
class Form:
    """A tensor of a shadow."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    mark: Mark


@dataclass(frozen=True)
class Shadow:
    """A call's tensors: those that it returns, its first operand afterwards, and its draws.

    Attributes:
        error: Why it could not be run. `is_mismatch` says that the sizes were to blame.
        picks_rows: It takes some rows by their numbers.
    """

    results: tuple[Form, ...] = ()
    first: Form | None = None
    draws: tuple[Form, ...] = ()
    error: Lost | None = None
    is_mismatch: bool = False
    picks_rows: bool = False


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Unlike a pytree, it looks inside slices and sizes."""
    if isinstance(tree, slice):
        return slice(*map_leaves(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, dict):
        return {name: map_leaves(function, value) for name, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RESHAPES = _names("view _unsafe_view _reshape_alias view_copy")
_LEAVE_ORDER = _names("transpose permute unsqueeze squeeze stack expand view_as_real")
_JOIN_OR_CUT_SWEEPS = _names(
    "cat repeat slice split split_with_sizes all_gather_into_tensor reduce_scatter_tensor"
)
_REDUCTIONS = _names(
    "sum nansum mean prod amax amin aminmax max min any all var std var_mean std_mean logsumexp median norm "
    "linalg_vector_norm count_nonzero"
)
_IGNORE_DIMENSIONS = _names("as_strided take put")
_KEEP_VALUES = _RESHAPES | _LEAVE_ORDER | _names("_to_copy alias detach slice clone")
_WITHOUT_META_KERNEL = _names("_standard_gamma _sample_dirichlet")
_PICKS = _names("select unbind slice split split_with_sizes")
_MIX_THE_LAST = _names("multinomial _sample_dirichlet")


class _Unfollowable(Exception):
    pass


def _row_dims(shape: Sequence[int]) -> list[int]:
    return [dim for dim, size in enumerate(shape) if size and size % ROWS == 0]


def reshaped(axis: Axis, before: Sequence[int], after: Sequence[int], dim: int, rows: int) -> Axis | None:
    """The axis after a reshape, if `dim` is the dimension that then holds the rows."""
    if axis.run is None:
        return replace(axis, dim=dim, run=1 if after[dim] == rows else None)
    run, rest = divmod(axis.run * math.prod(before[axis.dim + 1 :]), math.prod(after[dim + 1 :]) or 1)
    return replace(axis, dim=dim, run=run) if run and not rest and after[dim] % (rows * run) == 0 else None


class _Rules(TorchDispatchMode):
    """Marks the results of each ATen op from the marks of its operands."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Form] = []
        self.picks_rows = False
        self._marks: dict[int, tuple[Tensor, Mark]] = {}  # holding a tensor keeps its id its own

    def made(self, form: Form) -> Tensor:
        tensor = torch.empty(form.shape, dtype=form.dtype, device="meta")
        self._marks[id(tensor)] = tensor, form.mark
        return tensor

    def mark(self, tensor: Any) -> Mark:
        return self._marks.get(id(tensor), (None, None))[1]

    def form(self, tensor: Tensor) -> Form:
        return Form(tuple(tensor.shape), tensor.dtype, self.mark(tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: "meta" if name == "device" else value for name, value in (kwargs or {}).items()}
        kwargs.pop("pin_memory", None)
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op.decompose(*args, **kwargs)
        call = KernelCall(op, *tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs)))
        name = name_of(op).rstrip("_")
        operands = [self.form(tensor) for tensor in tensors_in((call.args, call.kwargs))]
        if name == "_local_scalar_dense":
            raise NotImplementedError
        loss = self._loss(name, call, operands)
        may_pick = name in _PICKS and isinstance(operands[0].mark, Axis)
        if loss and name in ("unbind", "split"):  # they would make a tensor for each row
            self.picks_rows |= may_pick
            raise _Unfollowable(loss.reason)
        result = torch.empty_like(call.args[0]) if name in _WITHOUT_META_KERNEL else call.run()
        for tensor in tensors_in(result):
            mark = loss or _result_mark(name, operands, tuple(tensor.shape))
            if name == "arange" and isinstance(mark, Axis):
                mark = replace(
                    mark, counts=(call.arguments.get("start", 0), call.arguments.get("step", 1)) == (0, 1)
                )
            self._marks[id(tensor)] = tensor, mark
            self.picks_rows |= may_pick and isinstance(mark, Lost)
        if is_seeded(op):
            self.draws.append(self._drawn(call, operands, self.form(tensors_in(result)[0])))
        return result

    def _drawn(self, call: KernelCall, operands: list[Form], result: Form) -> Form:
        name = call.name
        is_mixed = name in _MIX_THE_LAST and len(operands[0].shape) - 1 in _row_dims(operands[0].shape)
        if name == "multinomial" and not call.arguments["replacement"]:
            is_mixed |= len(result.shape) - 1 in _row_dims(result.shape)
        if is_mixed or (name == "randperm" and result.mark):
            return replace(result, mark=Lost(f"{name} chooses among the rows"))
        return result

    def _loss(self, name: str, call: KernelCall, operands: list[Form]) -> Lost | None:
        """Why the op's results have lost the rows, whatever their shapes."""
        axes = [form.mark for form in operands if isinstance(form.mark, Axis)]
        is_realigned = torch.Tag.pointwise in call.op.tags and any(axis.is_anchored for axis in axes)
        for form in operands:
            if isinstance(form.mark, Lost) and not is_realigned:
                return form.mark
        return Lost(f"{name} moves or picks rows") if axes and self._moves_rows(name, call) else None

    def _moves_rows(self, name: str, call: KernelCall) -> bool:
        a, first = call.arguments, tensors_in((call.args, call.kwargs))[0]
        if not isinstance(axis := self.mark(first), Axis):
            return False
        period = ROWS * (axis.run or first.shape[axis.dim] // ROWS)
        if name in ("index", "index_put", "_unsafe_index"):
            return self._is_out_of_order(a["indices"], axis.dim)
        if name == "embedding":
            return axis.dim == 0
        dims = a.get("dim", a.get("dims", ()))
        dims = [dims] if isinstance(dims, int) else dims or ()
        if name in _LEAVE_ORDER or axis.dim not in [dim % max(first.dim(), 1) for dim in dims]:
            return name in _IGNORE_DIMENSIONS or (name == "roll" and not dims)
        if name == "slice":
            return bool(a["step"] != 1 or (a["start"] or 0) % period)
        if name == "split":
            return bool(a["split_size"] % period)
        if name == "split_with_sizes":
            return any(size % period for size in a["split_sizes"])
        return name != "cat" and name not in _REDUCTIONS

    def _is_out_of_order(self, indices: Sequence[Tensor | None], dim: int) -> bool:
        for index in indices:
            is_mask = index is not None and index.dtype == torch.bool
            dim -= index.dim() if index is not None and is_mask else 1
            if dim < 0:
                return not (index is None or is_mask or getattr(self.mark(index), "counts", False))
        return False


def _result_mark(name: str, operands: list[Form], shape: tuple[int, ...]) -> Mark:
    dims, lost = _row_dims(shape), Lost(f"{name} mixes the rows")
    sources = [(form, form.mark) for form in operands if isinstance(form.mark, Axis)]
    if not dims:
        return lost if name in _JOIN_OR_CUT_SWEEPS and sources else None
    dim, size = dims[0], shape[dims[0]]
    if len(dims) > 1 or size % ROWS**2 == 0:
        return lost
    if name.startswith("new_"):  # only its sizes matter
        sources = [(f, replace(axis, is_anchored=False)) for f, axis in sources if f.shape[axis.dim] == size]
    if not sources:
        return Axis(dim, 1 if size == ROWS else None, is_anchored=False)
    if name in _RESHAPES:
        return reshaped(sources[0][1], sources[0][0].shape, shape, dim, ROWS) or lost
    runs = {axis.run for _, axis in sources} - {None}
    is_resized = any(form.shape[axis.dim] != size for form, axis in sources)
    if len(runs) > 1 or (is_resized and name not in _JOIN_OR_CUT_SWEEPS):
        return lost
    run = runs.pop() if runs else None
    if size % (ROWS * (run or 1)):
        return lost
    is_anchored = any(axis.is_anchored for _, axis in sources)
    return Axis(dim, run, is_anchored, counts=name in _KEEP_VALUES and sources[0][1].counts)


@dataclass(frozen=True)
class _ShadowedCall:
    function: Callable[..., Any]
    signature: str
    arguments: Any = field(compare=False)


def shadow_of(function: Callable[..., Any], args: Any, kwargs: Any) -> Shadow:
    """`args` and `kwargs` have a `Form` for each tensor, and the shadow's value for each size."""
    return _shadow_of(_ShadowedCall(function, repr((args, kwargs)), (args, kwargs)))


@lru_cache(maxsize=4096)
def _shadow_of(call: _ShadowedCall) -> Shadow:
    rules = _Rules()
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        args, kwargs = map_leaves(lambda x: rules.made(x) if isinstance(x, Form) else x, call.arguments)
        try:
            with rules:
                results = tensors_in(call.function(*args, **kwargs))
        except _Unfollowable as reason:
            return Shadow(error=Lost(str(reason)), picks_rows=rules.picks_rows)
        except Exception as error:
            lost = Lost(f"the sizes of {name_of(call.function)} do not follow from the number of rows")
            is_mismatch = not isinstance(error, NotImplementedError)
            return Shadow(error=lost, is_mismatch=is_mismatch, picks_rows=rules.picks_rows)
        first = next(map(rules.form, tensors_in(args)), None)
        return Shadow(tuple(map(rules.form, results)), first, tuple(rules.draws), picks_rows=rules.picks_rows)
