# thunder: values, miscompiled (outputs, alias, write)
#
# given the draws that it returns, v3 is off by 74.51% of its scale
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import thunder
import torch


def program(x0, x1):
    # x0: (4, 8) requires grad, x1: (4, 1)
    v2 = torch.rand_like(x0)
    v3 = x0 * v2
    v4 = v3[..., 2:]
    v5 = v4.add_(x1)
    return v3, v2


def reference(x0, x1, s2):
    v2 = s2
    v3 = x0 * v2
    v4 = v3[..., 2:]
    v5 = v4.add_(x1)
    return v3, v2


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).requires_grad_(), example((4, 1), 1430332037)]
compiled = thunder.jit(program, executors=[])
torch.manual_seed(1632795011)
outputs = compiled(*args)

wide = [x.detach().double().requires_grad_(x.requires_grad) for x in args]
s2 = wide[0].new_tensor(
    [
        [0.107342, 0.230274, 0.661622, 0.861969, 0.763310, 0.234773, 0.375955, 0.693003],
        [0.804618, 0.608292, 0.128649, 0.472695, 0.317482, 0.180451, 0.500533, 0.544812],
        [0.176158, 0.627594, 0.966803, 0.572312, 0.002830, 0.469169, 0.056950, 0.558159],
        [0.895823, 0.614953, 0.592521, 0.248038, 0.418058, 0.284231, 0.906483, 0.565703],
    ]
)
expected = reference(*wide, s2)
torch.testing.assert_close(list(outputs), list(expected), rtol=0.0002, atol=0.0002, check_dtype=False)
