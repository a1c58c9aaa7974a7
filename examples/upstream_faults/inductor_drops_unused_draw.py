# inductor: outputs, dropped
#
# v2 differs by 43% of its scale
#              returning v2, v1    returning v2
# v1 uniform   Inductor's seed 0   unused
# v2 uniform   Inductor's seed 1   Inductor's seed 0
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import torch


def first(x0):
    # x0: (72,)
    v1 = torch.rand_like(x0)
    v2 = torch.rand_like(x0)
    return v2, v1


def second(x0):
    # x0: (72,)
    v1 = torch.rand_like(x0)
    v2 = torch.rand_like(x0)
    return (v2,)


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((72,), 3309278519)]
compiled = torch.compile(first)
torch.manual_seed(40512721)
one = compiled(*args)

args = [example((72,), 3309278519)]
compiled = torch.compile(second)
torch.manual_seed(40512721)
two = compiled(*args)

torch.testing.assert_close(two[0], one[0], rtol=0.0002, atol=0.0002)
