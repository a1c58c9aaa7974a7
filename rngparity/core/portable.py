"""`uniform_like` for every executor.

Thunder's interpreter cannot fetch a module's lazy names, so the package imports this file at once.
It must therefore not import torch until it is used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def uniform_like(
    a: Tensor,
    minval: float = 0.0,
    maxval: float = 1.0,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A contiguous tensor of `a`'s shape, uniform on [minval, maxval).

    While Thunder traces, this is `thunder.torch.uniform_like`. Anywhere else it is plain torch.
    """
    if type(a).__name__ == "TensorProxy":  # Thunder makes `isinstance(a, Tensor)` true while it traces
        import thunder

        return thunder.torch.uniform_like(a, minval, maxval, device=device, dtype=dtype)  # type: ignore[no-any-return]
    import torch

    device, dtype = a.device if device is None else device, a.dtype if dtype is None else dtype
    if (minval, maxval) == (0, 1):
        return torch.rand(a.shape, device=device, dtype=dtype)
    # Scaling `rand` could round up to maxval, which the kernel knows to avoid.
    return torch.empty(a.shape, device=device, dtype=dtype).uniform_(minval, maxval)
