# nvfuser: requires_grad, reordered
#
# v5 differs by 60% of its scale
#              returning v5, v4    returning v5, v4; x1 with grad
# segment 1    pointwise(1 draw)   pointwise(1 draw)
# segment 2    pointwise(1 draw)   pointwise(1 draw)
# v2 uniform   offset 1            offset 0
# v5 dropout   offset 0            offset 1
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
# Seen on a simulated H100, not on a GPU. Without one: rngparity simulate THIS_FILE
import thunder
import torch


def first(x0, x1):
    # x0: (4, 8), x1: (4, 1)
    v2 = torch.rand_like(x0)
    v3 = x1 * v2
    v4 = -v3
    v5 = torch.nn.functional.dropout(x0, 0.25)
    return v5, v4


def second(x0, x1):
    # x0: (4, 8), x1: (4, 1) requires grad
    v2 = torch.rand_like(x0)
    v3 = x1 * v2
    v4 = -v3
    v5 = torch.nn.functional.dropout(x0, 0.25)
    return v5, v4


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).to("cuda"), example((4, 1), 1430332037).to("cuda")]
compiled = thunder.jit(first, executors=["nvfuser"])
torch.manual_seed(1599774649)
one = compiled(*args)

args = [
    example((4, 8), 1917743949).to("cuda"),
    example((4, 1), 1430332037).to("cuda").requires_grad_(),
]
compiled = thunder.jit(second, executors=["nvfuser"])
torch.manual_seed(1599774649)
two = compiled(*args)

torch.testing.assert_close(two[0], one[0], rtol=0.0002, atol=0.0002)
torch.testing.assert_close(two[1], one[1], rtol=0.0002, atol=0.0002)
