# inductor: values, miscompiled
#
# backward overwrites an output, with a graph that was cached for a program without that output
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import torch
from torch._inductor.utils import fresh_cache


def program(x):
    return x * torch.rand_like(x)


def with_its_noise(x):
    noise = torch.rand_like(x)
    return x * noise, noise


x, cotangent = torch.ones(4, 8, requires_grad=True), torch.full((4, 8), 2.0)
with fresh_cache():
    torch.compile(program)(x).backward(cotangent)
    result, noise = torch.compile(with_its_noise)(x)
    expected = noise.clone()
    result.backward(cotangent)
torch.testing.assert_close(noise, expected)
