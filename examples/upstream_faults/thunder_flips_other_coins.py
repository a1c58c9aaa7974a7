# thunder: eager, algorithm (bernoulli)
#
# v1 differs by 64% of its scale
#                eager      thunder
# v1 bernoulli   stream 0   stream 0
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import thunder
import torch


def program(x0):
    # x0: (4, 8) bfloat16
    v1 = torch.bernoulli(torch.full_like(x0, 1 - 0.25))
    return (v1,)


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).to(torch.bfloat16)]
torch.manual_seed(920805770)
expected = program(*args)

args = [example((4, 8), 1917743949).to(torch.bfloat16)]
compiled = thunder.jit(program, executors=[])
torch.manual_seed(920805770)
outputs = compiled(*args)
torch.testing.assert_close(outputs, expected, rtol=0.03, atol=0.03)
