# thunderfx: crashed (AssertionError (in split_into_forward_and_backward))
#
# AssertionError (in split_into_forward_and_backward)
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import torch
from thunder.dynamo import thunderfx


def program(x0):
    # x0: (4, 8) requires grad
    v1 = -x0
    v2 = v1.view(-1)
    v3 = x0.view(-1)
    v4 = v2.add_(v3)
    v5 = -x0
    return (v5,)


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).requires_grad_()]
compiled = thunderfx(program)
torch.manual_seed(1184424925)
outputs = compiled(*args)
