# nvfuser: crashed (RuntimeError: INTERNAL ASSERT FAILED at # fusion_segmenter.cpp:4015, # Expected
# scheduler_type != SchedulerType::None . Can not fi (in execute))
#
# RuntimeError: INTERNAL ASSERT FAILED at csrc/fusion_segmenter.cpp:4015, please report a bug
# with repro script to NVFuser at https://github.com/NVIDIA/Fuser/issues. Expected scheduler_type !=
# SchedulerType::None . Can not find a scheduler to schedule fusion segment (in execute)
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
# Seen on a simulated H100, not on a GPU. Without one: rngparity simulate THIS_FILE
import thunder
import torch


def program(x0):
    # x0: (4, 8)
    v1 = torch.rand_like(x0)
    v2 = x0.sum(-1)
    v3 = torch.cat([x0, v1], -1)
    v4 = v3.log_softmax(-1)
    return v4, v2


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).to("cuda")]
compiled = thunder.jit(program, executors=["nvfuser"])
torch.manual_seed(1145204842)
outputs = compiled(*args)
