# dynamo: backward, redrawn (in a checkpoint)
#
# other draws between forward and backward change the gradient
#
# torch 2.16.0, Python 3.12.1
import torch
from torch.utils.checkpoint import checkpoint


def program_block1(x0):
    v1 = torch.nn.functional.dropout(x0, 0.5)
    return v1


def program(x0):
    # x0: (72,) requires grad
    v1 = checkpoint(program_block1, x0, use_reentrant=False)
    return (v1,)


def gradients(outputs, inputs):
    roots = {at: output for at, output in enumerate(outputs) if output.requires_grad}
    cotangents = [example(root.shape, at).to(root) for at, root in roots.items()]
    torch.autograd.backward(list(roots.values()), cotangents)
    return [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs if x.requires_grad]


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((72,), 3309278519).requires_grad_()]
compiled = torch.compile(program, backend="eager")
torch.manual_seed(1983749826)
outputs = compiled(*args)
expected = gradients(outputs, args)

args = [example((72,), 3309278519).requires_grad_()]
compiled = torch.compile(program, backend="eager")
torch.manual_seed(1983749826)
outputs = compiled(*args)
torch.rand(100, device=args[0].device)  # other code draws between forward and backward
torch.testing.assert_close(gradients(outputs, args), expected, rtol=0.0002, atol=0.0002)
