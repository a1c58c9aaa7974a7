# inductor_fallback: eager, reordered
#
# v2 differs by 39% of its scale
#              eager      inductor_fallback
# v1 uniform   stream 0   stream 1
# v2 uniform   stream 1   stream 0
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import torch


def program(x0):
    # x0: (4, 8)
    v1 = torch.rand_like(x0)
    v2 = torch.rand_like(x0)
    return v2, v1


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949)]
torch.manual_seed(36788340)
expected = program(*args)

args = [example((4, 8), 1917743949)]
compiled = torch.compile(program, options={"fallback_random": True})
torch.manual_seed(36788340)
outputs = compiled(*args)
torch.testing.assert_close(outputs, expected, rtol=0.0002, atol=0.0002)
