# inductor+cuda: crashed (RuntimeError: one of the variables needed for gradient computation has been modified
# by an inplace operation: [torch.cuda.FloatTen (in backward))
#
# RuntimeError: one of the variables needed for gradient computation has been modified by an inplace
# operation: [torch.cuda.FloatTensor [72]], which is output 0 of torch::autograd::CopyBackwards, is at version
# 1; expected version 0 instead. Hint: enable anomaly detection to find the operation that failed to compute
# its gradient, with torch.autograd.set_detect_anomaly(True). (in backward)
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
# Seen on a simulated H100, not on a GPU. Without one: rngparity simulate THIS_FILE
import torch


def program(x0, x1):
    # x0: (72,), x1: (1,) requires grad
    v2 = x0 * x0
    torch._dynamo.graph_break()
    v3 = v2[2:]
    v4 = v3.mul_(x1)
    return (v4,)


def gradients(outputs, inputs):
    roots = {at: output for at, output in enumerate(outputs) if output.requires_grad}
    cotangents = [example(root.shape, at).to(root) for at, root in roots.items()]
    torch.autograd.backward(list(roots.values()), cotangents)
    return [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs if x.requires_grad]


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((72,), 3309278519).to("cuda"), example((1,), 138777553).to("cuda").requires_grad_()]
compiled = torch.compile(program)
torch.manual_seed(1656907160)
outputs = compiled(*args)
gradients(outputs, args)
