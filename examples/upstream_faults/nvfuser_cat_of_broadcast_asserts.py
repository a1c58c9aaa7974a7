# nvfuser_direct+pin_philox: crashed (RuntimeError: INTERNAL ASSERT FAILED at # compute_at_map.cpp:1239, #
# Expected !maybe_concrete_ids.vector().empty() . No potential  (in execute))
#
# RuntimeError: INTERNAL ASSERT FAILED at csrc/compute_at_map.cpp:1239, please report a bug
# with repro script to NVFuser at https://github.com/NVIDIA/Fuser/issues. Expected
# !maybe_concrete_ids.vector().empty() . No potential concrete_id's found for disjoint set { bS3{1}; bS8{1}rf;
# bS13{1 ex 9}; iS9{( ( 0 + 8 ) + 1 )}rf; iS6{9}rf; iS11{9}; iS15{9} } (in execute)
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
# Seen on a simulated H100, not on a GPU. Without one: rngparity simulate THIS_FILE
import torch
from nvfuser_direct import DataType, FusionDefinition


def program():
    with FusionDefinition() as fd:
        x0 = fd.define_tensor(sizes=[4, 8], strides=[8, 1], dtype=DataType.Float, static_sizes=True)
        x1 = fd.define_tensor(sizes=[4, 1], strides=[1, 1], dtype=DataType.Float, static_sizes=True)
        seed, offset = (fd.define_scalar(None, DataType.Int) for _ in range(2))
        t3 = fd.ops.cat([x0, x1], 1)
        t4 = fd.ops.broadcast_in_dim(x1, [4, 9], [0, 1])
        t5 = fd.ops.mul(t3, t4)
        fd.add_output(t5)
    return fd


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).to("cuda"), example((4, 1), 1430332037).to("cuda")]
compiled = program().execute
torch.manual_seed(832230316)
outputs = compiled([*args, 832230316, 0])
