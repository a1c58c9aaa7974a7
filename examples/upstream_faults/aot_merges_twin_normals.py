# aot_eager: independence, merged (normal)
#
# v1 and v3 get the same stream
#
# v1 normal   stream 0
# v3 normal   stream 0
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
import torch


def program(x0):
    # x0: (4, 8) requires grad
    v1 = torch.randn_like(x0)
    v2 = v1 * x0
    v3 = torch.randn_like(x0)
    v4 = v3 * v2
    return (v4,)


def reference(x0, s1, s3):
    v1 = s1
    v2 = v1 * x0
    v3 = s3
    v4 = v3 * v2
    return (v4,)


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).requires_grad_()]
compiled = torch.compile(program, backend="aot_eager")
torch.manual_seed(1112370592)
outputs = compiled(*args)

wide = [x.detach().double().requires_grad_(x.requires_grad) for x in args]
s1 = wide[0].new_tensor(
    [
        [1.621410, 2.245126, -1.887982, -1.574342, -0.215791, 0.578801, 2.131875, 0.392993],
        [0.484094, -1.409940, -1.405361, -0.519170, 0.177200, 1.752863, 1.604467, -0.159045],
        [-0.741096, -1.146995, -0.828210, 0.340458, 1.439756, 1.378776, -0.473146, -0.691171],
        [0.478650, -2.081295, 0.146403, -0.740052, 1.338647, -1.148101, -0.927866, -0.519510],
    ]
)
s3 = wide[0].new_tensor(
    [
        [1.621410, 2.245126, -1.887982, -1.574342, -0.215791, 0.578801, 2.131875, 0.392993],
        [0.484094, -1.409940, -1.405361, -0.519170, 0.177200, 1.752863, 1.604467, -0.159045],
        [-0.741096, -1.146995, -0.828210, 0.340458, 1.439756, 1.378776, -0.473146, -0.691171],
        [0.478650, -2.081295, 0.146403, -0.740052, 1.338647, -1.148101, -0.927866, -0.519510],
    ]
)
expected = reference(*wide, s1, s3)
assert not all(torch.allclose(a.double(), b, rtol=0.0002, atol=0.0002) for a, b in zip(outputs, expected)), (
    "s1 and s3, made of the same random numbers, give the outputs"
)
