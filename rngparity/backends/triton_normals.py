"""`tl.randn` on the device itself. It is approximate, so no model of it has its last bits."""

import torch
import triton
import triton.language as tl

_BLOCK = 128


@triton.jit  # type: ignore[untyped-decorator]
def _fill(out: tl.tensor, seed: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.randn(tl.load(seed), at.to(tl.uint32)))


def triton_normals(seed: int, count: int, device: torch.device) -> torch.Tensor:
    blocks = triton.cdiv(count, _BLOCK)
    out = torch.empty(blocks * _BLOCK, dtype=torch.float32, device=device)
    with torch.cuda.device(device):
        _fill[(blocks,)](out, torch.tensor([seed - (seed >> 63 << 64)], device=device), _BLOCK)
    return out[:count]
