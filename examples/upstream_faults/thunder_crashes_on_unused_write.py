# thunder: crashed (AssertionError (in backward))
#
# AssertionError (in backward)
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import thunder
import torch


def program(x0, x1):
    # x0: (4, 8), x1: (4, 1) requires grad
    v2 = -x0
    v3 = -v2
    v4 = v3.add_(x1)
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


args = [example((4, 8), 1917743949), example((4, 1), 1430332037).requires_grad_()]
compiled = thunder.jit(program, executors=[])
torch.manual_seed(245288807)
outputs = compiled(*args)
gradients(outputs, args)
