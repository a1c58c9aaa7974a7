# thunderfx: crashed (AssertionError (in unwrap_return_value))
#
# AssertionError (in unwrap_return_value)
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import torch
from thunder.dynamo import thunderfx


def program(x0):
    # x0: (4, 8)
    v1 = torch.rand_like(x0)
    v2 = x0 * x0
    v3 = v2.reshape(2, -1)
    v4 = x0.reshape(2, -1)
    v5 = v3.add_(v4)
    return (v1,)


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949)]
compiled = thunderfx(program)
torch.manual_seed(756000506)
outputs = compiled(*args)
