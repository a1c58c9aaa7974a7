"""The float64 reference.

The program runs as it is, in its own dtypes, so that it draws what it always draws and `finfo(x.dtype)` is
what it was. Beside each op the same op runs on float64 twins of its operands. A cast between float types,
hard-coded or autocast's, leaves the twin as it is. Twins belong to memory and not to tensors, so that views
and in-place ops need no rules of their own.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from rngparity.compat.patches import patched, setting, shared
from rngparity.core.shelf import SMALL, Shelved
from rngparity.core.tensor_kinds import is_dense, is_plain
from rngparity.core.wording import describe
from rngparity.tracing import fused_attention
from rngparity.tracing.catalogue import KERNELS, canonical, name_of
from rngparity.tracing.flow import local_of
from rngparity.tracing.kernels import KernelCall, tensors_in, wraps_local_tensors


class NoReference(Exception):
    """No float64 reference can be built. The message says why."""


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _unit(tensor: Tensor) -> torch.dtype:
    """The dtype of one number in memory. A complex element is two of them."""
    return tensor.dtype.to_real()


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if not hasattr(op, "_schema"):
        return []
    if name_of(op) == "native_batch_norm":  # its schema hides that it writes the running statistics
        return tensors_in(args[3:5])
    call = KernelCall(op, args, kwargs)
    return tensors_in([call.arguments.get(name) for name in call.written])


def _only_describes_memory(op: Any) -> bool:
    is_view = getattr(op, "is_view", False) or torch.Tag.inplace_view in getattr(op, "tags", ())
    is_undeclared_view = name_of(op) in ("_unsafe_view", "_wrap_tensor_autograd")
    return is_view or is_undeclared_view or getattr(op, "namespace", "") == "profiler"


def _makes_its_own_values(op: Any) -> bool:
    """A draw is the same draw in the reference, and fresh memory holds nothing to compute."""
    name = canonical(name_of(op))
    return "empty" in name or (name in KERNELS and KERNELS[name].family != "hidden")


_default_float64 = partial(setting, torch.get_default_dtype, torch.set_default_dtype, torch.float64)


@contextmanager
def _float64_kernels() -> Iterator[None]:
    """Steers composite ops away from the fused kernels that have no float64."""
    no_mkldnn = setting(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False)
    no_cudnn = setting(torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled, False)
    with no_mkldnn, no_cudnn:
        yield


class Float64(TorchDispatchMode):
    """Runs each op on float64 twins too. Where that fails, `failure` says why, and the program runs on.

    If `decides`, comparisons, indices and the numbers that Python reads come from the twins too. Otherwise
    they are eager's, which keeps the reference on eager's path when a shape depends on a close call.
    """

    supports_higher_order_operators = True

    def __init__(self, *, decides: bool) -> None:
        super().__init__()
        self.failure: str | None = None
        self._decides = decides
        self._twins: WeakKeyDictionary[Any, tuple[torch.dtype, Tensor | Shelved]] = WeakKeyDictionary()

    @contextmanager
    def running(self) -> Iterator[None]:
        jit = sys.modules.get("triton.runtime.jit")
        launches = nullcontext() if jit is None else patched(jit.JITFunction, "run", self._launch)
        with shared(_float64_kernels, _float64_kernels), launches, self:
            yield

    def _launch(self, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A user's Triton kernel has no float64 form, so the reference goes on from what it writes."""
        with _disable_current_modes():
            before = [(tensor, tensor.clone()) for tensor in tensors_in((args, kwargs))]
            result = run(*args, **kwargs)
            for tensor, former in before:
                if not tensor.equal(former):
                    self._store(tensor, tensor.detach().to(wide_dtype(tensor.dtype)))
        return result

    def shelve_twin(self, tensor: Tensor | None) -> None:
        """Put the tensor's twin away until an op needs it again."""
        if tensor is not None and is_plain(tensor) and tensor.nbytes >= SMALL:
            unit, numbers = self._twins.get(memory := tensor.untyped_storage(), (None, None))
            if unit is not None and isinstance(numbers, Tensor):
                self._twins[memory] = (unit, Shelved(numbers))

    def wide(self, tensor: Tensor) -> Tensor:
        """The tensor as the reference has it."""
        twin = self._twin(tensor := local_of(tensor))
        return tensor.detach().to(wide_dtype(tensor.dtype)) if twin is None else twin

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if wraps_local_tensors(types):
            return NotImplemented
        kwargs = kwargs or {}
        if self.failure is not None or _only_describes_memory(op):
            return op(*args, **kwargs)
        if fused_attention.is_fused_attention(op):
            return self._unfused(KernelCall(op, args, kwargs))
        written = _written(op, args, kwargs)
        if _makes_its_own_values(op):
            result = op(*args, **kwargs)
            for tensor in written:
                self._store(tensor, tensor.to(wide_dtype(tensor.dtype)))
            return result

        operands = tensors_in((args, kwargs))
        if not all(map(is_dense, operands)):
            self.failure = f"{name_of(op)} takes a sparse, nested or quantized tensor, or a subclass"
            return op(*args, **kwargs)
        copies = {id(tensor): self.wide(tensor).clone() for tensor in written}
        result = op(*args, **kwargs)
        narrow = any(t.dtype != wide_dtype(t.dtype) for t in (*operands, *tensors_in(result)))
        if not narrow and all(self._twin(tensor) is None for tensor in operands):
            return result
        try:
            wide_result = self._run_wide(op, args, kwargs, copies)
            for tensor in written:
                self._store(tensor, copies[id(tensor)])
            for own, wide in zip(tree_leaves(result), tree_leaves(wide_result), strict=True):
                if isinstance(own, Tensor) and not any(own is operand for operand in operands):
                    self._store(own, wide)
        except NoReference as reason:
            self.failure = f"{op} {reason}"
        except Exception as error:
            self.failure = f"{op} does not run in float64 ({describe(error)})"
        else:
            if self._decides and isinstance(result, bool | int | float | complex):
                return wide_result
        return result

    def _unfused(self, call: KernelCall) -> Any:
        """Plain ops have twins. With dropout it is the replay that recomputes the results, from its mask."""
        result = call.run()
        if not call.arguments["dropout_p"]:
            with self:
                fused_attention.recompute(call.op, call.arguments, result, None)
        return result

    def _run_wide(self, op: Any, args: Any, kwargs: dict[str, Any], copies: dict[int, Tensor]) -> Any:
        def widen(thing: Any) -> Any:
            if isinstance(thing, Tensor):
                return copies[id(thing)] if id(thing) in copies else self.wide(thing)
            return wide_dtype(thing) if isinstance(thing, torch.dtype) else thing

        args, kwargs = tree_map(widen, (args, kwargs))
        if name_of(op) in ("_softmax", "_log_softmax"):
            args = (*args[:2], False)  # half_to_float
        with shared(_default_float64, _default_float64):
            return op(*args, **kwargs)

    def _twin(self, tensor: Tensor) -> Tensor | None:
        if not is_dense(tensor) or not torch._C._has_storage(tensor):
            return None
        memory = tensor.untyped_storage()
        unit, numbers = self._twins.get(memory, (None, None))
        if unit is not None and isinstance(numbers, Shelved):
            numbers = numbers.load()  # ours alone, so it may be written to
            self._twins[memory] = (unit, numbers)
        # Memory that was resized, viewed as other bits or lent to NumPy may have changed unseen.
        if not isinstance(numbers, Tensor) or unit != _unit(tensor):
            return None
        if len(numbers) != memory.nbytes() // unit.itemsize or not memory.resizable():
            return None
        if tensor.is_complex():
            numbers = numbers[: len(numbers) // 2 * 2].view(torch.complex128)
        twin = numbers.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return twin.conj() if tensor.is_conj() else torch._neg_view(twin) if tensor.is_neg() else twin

    def _store(self, tensor: Tensor, wide: Tensor) -> None:
        if not is_dense(tensor):
            raise NoReference("gives a sparse, nested or quantized tensor, or a subclass")
        if not tensor.numel() or tensor.is_meta or tensor._is_zerotensor():
            return
        if wide.shape != tensor.shape:
            raise NoReference("gives another shape in float64")
        if wide.dtype != wide_dtype(tensor.dtype):
            raise NoReference(f"gives {wide.dtype} for float64 operands")
        if not tensor.is_floating_point() and not tensor.is_complex():
            wide = wide if self._decides else tensor
            if self._twin(tensor) is None and torch.equal(wide, tensor):
                self._twins.pop(tensor.untyped_storage(), None)
                return
        if self._twin(tensor) is None:
            memory, unit = tensor.untyped_storage(), _unit(tensor)
            numbers = torch.empty(0, dtype=unit, device=tensor.device).set_(memory)
            self._twins[memory] = (unit, numbers.to(wide_dtype(unit), copy=True))
        if (twin := self._twin(tensor)) is not None:
            first = tuple(slice(None) if stride else slice(1) for stride in twin.stride())  # if expanded
            twin[first].copy_(wide[first])
