# inductor+cuda: replay, unseeded
#
# inductor+cuda (simulated H100): one seed gives other numbers on a later call (with grad)
#   draw 0  rand_like  <program_block1 8995551d16a3>:6  takes from a graph-safe generator, which only the first call seeds
#   output 0: 72 of 72 elements differ, first at (0,): 0.83798 and 0.99101
#   cause: unseeded (the compiler gave the draw a generator of its own, which later seeds do not reach); seed 2015515895
#
# torch 2.16.0, Python 3.12.1
# Seen on a simulated H100, not on a GPU. Without one: rngparity simulate THIS_FILE
import torch
from torch.utils.checkpoint import checkpoint


def program_block1(x0):
    v1 = torch.rand_like(x0)
    return v1


def program(x0):
    # x0: (72,) requires grad
    v1 = checkpoint(program_block1, x0, use_reentrant=False)
    v2 = v1 * x0
    return (v2,)


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((72,), 3309278519).to("cuda").requires_grad_()]
compiled = torch.compile(program)
torch.manual_seed(2015515895)
outputs = compiled(*args)
torch.manual_seed(2015515895)
torch.testing.assert_close(compiled(*args), outputs, rtol=0.0002, atol=0.0002)
