"""Telling ordinary tensors from those that need care."""

import torch
from torch import Tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor: a storage, an offset and strides describe it."""
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not tensor.is_nested and not tensor.is_quantized


def is_plain(tensor: Tensor) -> bool:
    """Whether the bytes of a storage and a geometry say all that there is to say of its values."""
    if not is_dense(tensor) or tensor.is_conj() or tensor.is_neg() or tensor.is_meta:
        return False
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not is_wrapped and torch._C._has_storage(tensor) and not tensor._is_zerotensor()
