# thunder: values, miscompiled (gradients, write)
#
# the gradient of x0 is off by 180.52% of its scale
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import thunder
import torch


def program(x0):
    # x0: (4, 8) requires grad
    v1 = x0 * x0
    v2 = v1.div_(x0)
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
torch.manual_seed(2072261390)
expected = program(*args)
expected = gradients(expected, args)

args = [example((4, 8), 1917743949).requires_grad_()]
compiled = thunder.jit(program, executors=[])
torch.manual_seed(2072261390)
outputs = compiled(*args)
torch.testing.assert_close(gradients(outputs, args), expected, rtol=0.0002, atol=0.0002)
