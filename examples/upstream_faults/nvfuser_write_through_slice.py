# nvfuser: values, miscompiled (outputs, alias, write)
#
# given the draws that it returns, v3 is off by 61.50% of its scale
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
# Seen on a simulated H100, not on a GPU. Without one: rngparity simulate THIS_FILE
import thunder
import torch


def program(x0, x1):
    # x0: (4, 8), x1: (8,)
    v2 = torch.rand_like(x1)
    v3 = x0 * v2
    v4 = v3[2:]
    v5 = v4.add_(x1)
    return v3, v2


def reference(x0, x1, s2):
    v2 = s2
    v3 = x0 * v2
    v4 = v3[2:]
    v5 = v4.add_(x1)
    return v3, v2


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).to("cuda"), example((8,), 2648561154).to("cuda")]
compiled = thunder.jit(program, executors=["nvfuser"])
torch.manual_seed(1602152474)
outputs = compiled(*args)

wide = [x.detach().double().requires_grad_(x.requires_grad) for x in args]
s2 = wide[0].new_tensor([0.634845, 0.718064, 0.326788, 0.176690, 0.825710, 0.894776, 0.869251, 0.325177])
expected = reference(*wide, s2)
torch.testing.assert_close(list(outputs), list(expected), rtol=0.0002, atol=0.0002, check_dtype=False)
