# nvfuser_direct: segmentation, reordered
#
# v5 differs by 110% of its scale
#              returning v5, v3, v2           returning v5, v2
# segment 1    pointwise(1 draw): v4          pointwise(1 draw): v1
# segment 2    reduction(inner, 1 draw): v1   pointwise(1 draw): v4
# segment 3    expr_eval(0 draws)
# v1 uniform   offset 1                       offset 0
# v4 dropout   offset 0                       offset 1
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
# Seen on a simulated H100, not on a GPU. Without one: rngparity simulate THIS_FILE
import torch
from nvfuser_direct import DataType, FusionDefinition


def first():
    with FusionDefinition() as fd:
        x0 = fd.define_tensor(sizes=[4, 8], strides=[8, 1], dtype=DataType.Float, static_sizes=True)
        t1 = fd.ops.uniform(fd.define_scalar(0.0), fd.define_scalar(1.0), [4, 8], dtype=DataType.Float)
        t2 = fd.ops.mul(t1, x0)
        t3 = fd.ops.sum(t2, [1], keepdim=True)
        t4 = fd.ops.uniform(fd.define_scalar(0.0), fd.define_scalar(1.0), [4, 8], dtype=DataType.Float)
        t5 = fd.ops.lt(t4, fd.define_scalar(0.5))
        t6 = fd.ops.cast(t5, DataType.Float)
        t7 = fd.ops.mul(x0, t6)
        t8 = fd.ops.mul(t7, fd.define_scalar(2.0))
        t9 = fd.ops.segment_set(t8)
        fd.add_output(t9)
        fd.add_output(t3)
        fd.add_output(t2)
    return fd


def second():
    with FusionDefinition() as fd:
        x0 = fd.define_tensor(sizes=[4, 8], strides=[8, 1], dtype=DataType.Float, static_sizes=True)
        t1 = fd.ops.uniform(fd.define_scalar(0.0), fd.define_scalar(1.0), [4, 8], dtype=DataType.Float)
        t2 = fd.ops.mul(t1, x0)
        t3 = fd.ops.sum(t2, [1], keepdim=True)
        t4 = fd.ops.uniform(fd.define_scalar(0.0), fd.define_scalar(1.0), [4, 8], dtype=DataType.Float)
        t5 = fd.ops.lt(t4, fd.define_scalar(0.5))
        t6 = fd.ops.cast(t5, DataType.Float)
        t7 = fd.ops.mul(x0, t6)
        t8 = fd.ops.mul(t7, fd.define_scalar(2.0))
        t9 = fd.ops.segment_set(t8)
        fd.add_output(t9)
        fd.add_output(t2)
    return fd


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).to("cuda")]
compiled = first().execute
torch.manual_seed(1296230467)
one = compiled(args)

args = [example((4, 8), 1917743949).to("cuda")]
compiled = second().execute
torch.manual_seed(1296230467)
two = compiled(args)

torch.testing.assert_close(two[0], one[0], rtol=0.0002, atol=0.0002)
torch.testing.assert_close(two[1], one[2], rtol=0.0002, atol=0.0002)
