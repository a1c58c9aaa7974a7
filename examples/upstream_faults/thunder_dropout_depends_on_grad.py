# thunderfx: requires_grad, algorithm (dropout)
#
# v1 differs by 84% of its scale
#              returning v1   returning v1; x0 with grad
# v1 dropout   stream 0       stream 0
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import torch
from thunder.dynamo import thunderfx


def first(x0):
    # x0: (4, 8)
    v1 = torch.nn.functional.dropout(x0, 0.5)
    return (v1,)


def second(x0):
    # x0: (4, 8) requires grad
    v1 = torch.nn.functional.dropout(x0, 0.5)
    return (v1,)


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949)]
compiled = thunderfx(first)
torch.manual_seed(474322523)
one = compiled(*args)

args = [example((4, 8), 1917743949).requires_grad_()]
compiled = thunderfx(second)
torch.manual_seed(474322523)
two = compiled(*args)

torch.testing.assert_close(two[0], one[0], rtol=0.0002, atol=0.0002)
