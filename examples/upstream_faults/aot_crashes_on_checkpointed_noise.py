# aot_eager: crashed (KeyError: # (in functionalize_rng_ops))
#
# BackendCompilerFailed: backend='aot_eager' raised: KeyError: 'rand_like' (in functionalize_rng_ops)
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import torch
from torch.utils.checkpoint import checkpoint


def program_block1(x0):
    v1 = torch.rand_like(x0)
    return v1


def program(x0):
    # x0: (4, 8) requires grad
    v1 = checkpoint(program_block1, x0, use_reentrant=False)
    v2 = v1 - x0
    return (v2,)


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).requires_grad_()]
compiled = torch.compile(program, backend="aot_eager")
torch.manual_seed(1114113748)
outputs = compiled(*args)
