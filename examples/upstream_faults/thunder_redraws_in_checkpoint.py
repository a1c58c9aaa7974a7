# thunder: backward, redrawn (in a checkpoint)
#
# other draws between forward and backward change the gradient
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import thunder
import torch
from torch.utils.checkpoint import checkpoint


def program_block1(x0):
    v1 = torch.rand_like(x0)
    v2 = x0 * v1
    return v2


def program(x0):
    # x0: (4, 8) requires grad
    v2 = checkpoint(program_block1, x0, use_reentrant=False)
    return (v2,)


def gradients(outputs, inputs):
    roots = {at: output for at, output in enumerate(outputs) if output.requires_grad}
    cotangents = [example(root.shape, at).to(root) for at, root in roots.items()]
    torch.autograd.backward(list(roots.values()), cotangents)
    return [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs if x.requires_grad]


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).requires_grad_()]
compiled = thunder.jit(program, executors=[])
torch.manual_seed(69331730)
outputs = compiled(*args)
expected = gradients(outputs, args)

args = [example((4, 8), 1917743949).requires_grad_()]
compiled = thunder.jit(program, executors=[])
torch.manual_seed(69331730)
outputs = compiled(*args)
torch.rand(100, device=args[0].device)  # other code draws between forward and backward
torch.testing.assert_close(gradients(outputs, args), expected, rtol=0.0002, atol=0.0002)
