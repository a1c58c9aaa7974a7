# inductor: outputs, unknown (checkpoint, dropout)
#
# v2 differs by 38% of its scale
#              returning v2, v1; x0 with grad   returning v2; x0 with grad
# v1 dropout   no known stream                  unused
# v2 uniform   no known stream                  Inductor's seed 0
#
# torch 2.16.0, Python 3.12.1
import torch
from torch.utils.checkpoint import checkpoint


def first_block1(x0):
    v1 = torch.nn.functional.dropout(x0, 0.5)
    return v1


def first(x0):
    # x0: (4, 8) requires grad
    v1 = checkpoint(first_block1, x0, use_reentrant=False)
    v2 = torch.rand_like(x0)
    return v2, v1


def second_block1(x0):
    v1 = torch.nn.functional.dropout(x0, 0.5)
    return v1


def second(x0):
    # x0: (4, 8) requires grad
    v1 = checkpoint(second_block1, x0, use_reentrant=False)
    v2 = torch.rand_like(x0)
    return (v2,)


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).requires_grad_()]
compiled = torch.compile(first)
torch.manual_seed(433793730)
one = compiled(*args)

args = [example((4, 8), 1917743949).requires_grad_()]
compiled = torch.compile(second)
torch.manual_seed(433793730)
two = compiled(*args)

torch.testing.assert_close(two[0], one[0], rtol=0.0002, atol=0.0002)
