# nvfuser_direct+explicit: crashed (RuntimeError: INTERNAL ASSERT FAILED at # fusion_segmenter.cpp:3420, #
# Expected signature == nullptr || !signature->has_reduction_ (in execute))
#
# RuntimeError: INTERNAL ASSERT FAILED at csrc/fusion_segmenter.cpp:3420, please report a bug
# with repro script to NVFuser at https://github.com/NVIDIA/Fuser/issues. Expected signature == nullptr ||
# !signature->has_reduction_ || !new_signature->has_reduction_ || signature->sameAs(new_signature.get()) .
# Conflicting signature found in this group (in execute)
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
# Seen on a simulated H100, not on a GPU. Without one: rngparity simulate THIS_FILE
import torch
from nvfuser_direct import DataType, FusionDefinition


def program():
    with FusionDefinition() as fd:
        x0 = fd.define_tensor(sizes=[8, 16], strides=[16, 1], dtype=DataType.Float, static_sizes=True)
        seed, offset = (fd.define_scalar(None, DataType.Int) for _ in range(2))
        t2 = fd.ops.uniform(
            fd.define_scalar(0.0),
            fd.define_scalar(1.0),
            [8, 16],
            dtype=DataType.Float,
            rng_seed=seed,
            rng_offset=fd.ops.add(offset, fd.define_scalar(0)),
        )
        t3 = fd.ops.lt(t2, fd.define_scalar(0.5))
        t4 = fd.ops.cast(t3, DataType.Float)
        t5 = fd.ops.mul(x0, t4)
        t6 = fd.ops.mul(t5, fd.define_scalar(2.0))
        t7 = fd.ops.sum(t6, [1], keepdim=True)
        t8 = fd.ops.broadcast_in_dim(t7, [8, 16], [0, 1])
        t9 = fd.ops.mul(x0, t8)
        t10 = fd.ops.sum(t9, [0], keepdim=False)
        t11 = fd.ops.sum(x0, [1], keepdim=True)
        fd.add_output(t10)
        fd.add_output(t11)
    return fd


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((8, 16), 3768265484).to("cuda")]
compiled = program().execute
torch.manual_seed(911925190)
outputs = compiled([*args, 911925190, 0])
