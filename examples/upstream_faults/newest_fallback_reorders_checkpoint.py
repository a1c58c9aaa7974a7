# inductor_fallback: eager, reordered
#
# v2 differs by 57% of its scale
#                eager      inductor_fallback
# v1 uniform     stream 0   stream 0
# v2 bernoulli   stream 1   stream 2
# v3 randn       stream 2   stream 1
#
# torch 2.16.0, Python 3.12.1
import torch
from torch.utils.checkpoint import checkpoint


def program_block3(v1):
    v3 = torch.randn(v1.shape, dtype=v1.dtype, device=v1.device)
    return v3


def program(x0):
    # x0: (72,) float64 requires grad
    v1 = torch.rand_like(x0)
    v2 = torch.bernoulli(torch.full_like(x0, 1 - 0.25))
    v3 = checkpoint(program_block3, v1, use_reentrant=False)
    v4 = v1 * v3
    v5 = v4 * x0
    return v2, v5


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((72,), 3309278519).to(torch.float64).requires_grad_()]
torch.manual_seed(460573661)
expected = program(*args)

args = [example((72,), 3309278519).to(torch.float64).requires_grad_()]
compiled = torch.compile(program, options={"fallback_random": True})
torch.manual_seed(460573661)
outputs = compiled(*args)
torch.testing.assert_close(outputs, expected, rtol=0.0002, atol=0.0002)
