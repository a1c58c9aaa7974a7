"""Getting at the values of any kind of tensor, unseen by the training and in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

CHUNK = 2**22  # elements of scratch memory

_PLAIN_TYPES = {Tensor, nn.Parameter}
_kind = attrgetter("dtype", "is_cpu", "is_nested")


def call_unobserved(function: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Neither autograd nor the user's modes see the ops of the call."""
    had_grad = torch.is_grad_enabled()
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(False)
        try:
            if torch._C._len_torch_dispatch_stack():
                with _disable_current_modes():
                    function(*args, **kwargs)
            else:
                function(*args, **kwargs)
        finally:
            torch._C._set_grad_enabled(had_grad)


def addresses_of(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[int] | None:
    """Where their values lie in order in the CPU's memory, or None unless all do and have this dtype."""
    if not _PLAIN_TYPES.issuperset(map(type, tensors)) or set(map(_kind, tensors)) != {(dtype, True, False)}:
        return None
    try:
        if not all(map(Tensor.is_contiguous, tensors)) or any(map(Tensor.is_neg, tensors)):
            return None
        addresses = list(map(Tensor.data_ptr, tensors))
    except RuntimeError:  # one has no memory of its own: it is sparse, or inside `vmap`
        return None
    # A view of memory that was freed, as FSDP frees its parameters, has its mere offset for an address.
    is_allocated = min(addresses) > dtype.itemsize * max(map(Tensor.storage_offset, tensors))
    return addresses if is_allocated else None


def readable(tensor: Tensor) -> Tensor | None:
    """The values that this rank holds, as a plain real tensor, or None if they cannot be had.

    It is dense, unless that would take more than the scratch memory. Then it is in COO form.
    """
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return readable(tensor._local_tensor) if hasattr(tensor, "_local_tensor") else None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    if tensor.layout is not torch.strided:
        if tensor.numel() > CHUNK and not tensor.is_mkldnn:
            return _as_real_coo(tensor)
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def all_readable(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [each for each in map(readable, tensors) if each is not None]


def _as_real_coo(tensor: Tensor) -> Tensor:
    coo = tensor if tensor.is_sparse else tensor.to_sparse_coo()
    if not coo.is_complex():
        return coo
    values = torch.view_as_real(coo._values().resolve_conj())
    return torch.sparse_coo_tensor(coo._indices(), values, (*coo.shape, 2), check_invariants=False)


def stored_parts(tensor: Tensor) -> list[Tensor]:
    """A readable tensor itself, or the indices and values of a sparse one, such as a graph's edges."""
    if not tensor.is_sparse:
        return [tensor]
    merged = tensor.coalesce()
    return [merged._indices(), merged._values()]


def pieces_of(tensor: Tensor) -> Iterator[Tensor]:
    """A readable tensor's elements in their order, in dense pieces that fit the scratch memory."""
    if tensor.is_sparse:
        yield from (_dense_slice(tensor, start, CHUNK) for start in range(0, tensor.numel(), CHUNK))
    elif tensor.numel() <= CHUNK:
        yield tensor
    else:
        yield from tensor.reshape(-1).split(CHUNK)


def first_elements(tensor: Tensor, length: int) -> Tensor:
    if tensor.is_sparse:
        return _dense_slice(tensor, 0, length)
    if not tensor.is_contiguous():  # flattening copies, so only the rows that are needed
        tensor = tensor[: math.ceil(length * len(tensor) / tensor.numel())]
    return tensor.reshape(-1)[:length]


def _dense_slice(coo: Tensor, start: int, length: int) -> Tensor:
    """Entries outside the slice go to a spare row, since picking the others would wait for the GPU."""
    stop, width = min(start + length, coo.numel()), math.prod(coo.shape[coo.sparse_dim() :])
    first, rows = start // width, (stop - 1) // width - start // width + 1
    indices, values = coo._indices(), coo._values().reshape(coo._nnz(), width)
    places = indices.new_zeros(coo._nnz())
    for index, size in zip(indices, coo.shape, strict=False):
        places = places * size + index
    places = torch.where((places >= first) & (places < first + rows), places - first, rows)
    dense = values.new_zeros(rows + 1, width)
    if coo.is_cpu:  # each device has one of these that adds repeated entries in a fixed order
        dense.index_add_(0, places, values)
    else:
        dense.index_put_((places,), values, accumulate=True)
    return dense.view(-1)[start - first * width : stop - first * width]
