# thunderfx: requires_grad, reordered
#
# v1 differs by 105% of its scale
#              returning v1, v2; x0 with grad   returning v1, v2
# v1 dropout   stream 0                         stream 1
# v2 uniform   stream 1                         stream 0
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import torch
from thunder.dynamo import thunderfx


def first(x0):
    # x0: (4, 8) requires grad
    v1 = torch.nn.functional.dropout(x0, 0.5)
    v2 = torch.rand_like(x0)
    return v1, v2


def second(x0):
    # x0: (4, 8)
    v1 = torch.nn.functional.dropout(x0, 0.5)
    v2 = torch.rand_like(x0)
    return v1, v2


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).requires_grad_()]
compiled = thunderfx(first)
torch.manual_seed(1989964186)
one = compiled(*args)

args = [example((4, 8), 1917743949)]
compiled = thunderfx(second)
torch.manual_seed(1989964186)
two = compiled(*args)

torch.testing.assert_close(two[0], one[0], rtol=0.0002, atol=0.0002)
torch.testing.assert_close(two[1], one[1], rtol=0.0002, atol=0.0002)
