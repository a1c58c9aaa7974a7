# nvfuser: values, miscompiled (outputs, transposed, write)
#
# given the draws that it returns, v4 is off by 134.63% of its scale
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
# Seen on a simulated H100, not on a GPU. Without one: rngparity simulate THIS_FILE
import thunder
import torch


def program(x0, x1):
    # x0: (4, 8) transposed, x1: (8,)
    v2 = torch.rand_like(x0)
    v3 = x0 * v2
    v4 = v3.add_(x1)
    return v4, v2


def reference(x0, x1, s2):
    v2 = s2
    v3 = x0 * v2
    v4 = v3.add_(x1)
    return v4, v2


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [
    example((4, 8), 1917743949).to("cuda").transpose(0, -1).contiguous().transpose(0, -1),
    example((8,), 2648561154).to("cuda"),
]
compiled = thunder.jit(program, executors=["nvfuser"])
torch.manual_seed(1444103772)
outputs = compiled(*args)

wide = [x.detach().double().requires_grad_(x.requires_grad) for x in args]
s2 = wide[0].new_tensor(
    [
        [0.078613, 0.599495, 0.895309, 0.041577, 0.211230, 0.099247, 0.458061, 0.500435],
        [0.758429, 0.545978, 0.830802, 0.195501, 0.883306, 0.972719, 0.439767, 0.507142],
        [0.285659, 0.812123, 0.258227, 0.649316, 0.851203, 0.758928, 0.000875, 0.027126],
        [0.751536, 0.987442, 0.684581, 0.131212, 0.942748, 0.093192, 0.563911, 0.342864],
    ]
)
expected = reference(*wide, s2)
torch.testing.assert_close(list(outputs), list(expected), rtol=0.0002, atol=0.0002, check_dtype=False)
