"""Getting at the values of any kind of tensor, unseen by the training and in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

CHUNK = 2**22  # elements of scratch memory
_LARGEST_SPARSE_MATRIX = 16 * CHUNK
_WRAPPED_ROWS = 65521  # a prime, so that it does not line up with the matrix's own rows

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
    size = dtype.itemsize
    for each in tensors:  # as `_is_allocated`, which is slower
        if each.untyped_storage().nbytes() < size * each.storage_offset() + each.nbytes:
            return None
    return addresses if all(addresses) else None


def _is_allocated(tensor: Tensor) -> bool:
    """FSDP and offloading shrink a storage under its tensors, and not every op of torch's checks for that."""
    if not (tensor.is_cpu or tensor.is_cuda):
        return True
    if tensor.is_contiguous():  # as every empty one is
        extent = tensor.numel()
    else:
        extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = tensor.itemsize * (tensor.storage_offset() + extent)
    return tensor.untyped_storage().nbytes() >= needed or not extent or tensor._is_zerotensor()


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
    if not _is_allocated(tensor):
        return None
    if tensor.is_neg():  # as the imaginary part of a conjugate is; its bits cannot be viewed
        tensor = tensor.resolve_neg()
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
    """A readable tensor's elements in their order, in dense pieces that fit the scratch memory.

    The dense form of a graph's edges would take minutes to read, so such a matrix is wrapped around.
    """
    if tensor.is_sparse and tensor.sparse_dim() > 1 and tensor.numel() > _LARGEST_SPARSE_MATRIX:
        rows = max(1, min(_WRAPPED_ROWS, CHUNK // _row_width(tensor)))
        yield from _summed_into(rows, _row_numbers(tensor) % rows, tensor).split(CHUNK)
    elif tensor.is_sparse:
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
    stop, width = min(start + length, coo.numel()), _row_width(coo)
    first, rows = start // width, (stop - 1) // width - start // width + 1
    places = _row_numbers(coo)
    places = torch.where((places >= first) & (places < first + rows), places - first, rows)
    return _summed_into(rows + 1, places, coo)[start - first * width : stop - first * width]


def _row_width(coo: Tensor) -> int:
    return math.prod(coo.shape[coo.sparse_dim() :])


def _row_numbers(coo: Tensor) -> Tensor:
    """Where each entry lies, with the sparse dimensions flattened."""
    indices = coo._indices()
    places = indices.new_zeros(coo._nnz())
    for index, size in zip(indices, coo.shape, strict=False):
        places = places * size + index
    return places


def _summed_into(rows: int, places: Tensor, coo: Tensor) -> Tensor:
    """Flat rows of zeros, with each entry added at its place."""
    values = coo._values().reshape(coo._nnz(), _row_width(coo))
    dense = values.new_zeros(rows, values.shape[1])
    if coo.is_cpu:  # each device has one of these that adds repeated entries in a fixed order
        dense.index_add_(0, places, values)
    else:
        dense.index_put_((places,), values, accumulate=True)
    return dense.view(-1)
