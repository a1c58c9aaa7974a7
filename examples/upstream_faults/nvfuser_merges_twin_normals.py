# nvfuser: independence, merged (normal)
#
# v1 and v3 get the same stream
#
# segment 1   pointwise(0 draws)
# v1 normal   offset 0, by PyTorch
# v3 normal   offset 0, by PyTorch
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
# Seen on a simulated H100, not on a GPU. Without one: rngparity simulate THIS_FILE
import thunder
import torch


def program(x0):
    # x0: (4, 8)
    v1 = torch.randn_like(x0)
    v2 = v1 * x0
    v3 = torch.randn_like(x0)
    return v1, v3


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).to("cuda")]
compiled = thunder.jit(program, executors=["nvfuser"])
torch.manual_seed(1500828992)
outputs = compiled(*args)
assert not torch.equal(outputs[0], outputs[1]), "two draws got the same numbers"
