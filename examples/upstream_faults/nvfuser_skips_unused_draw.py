# nvfuser_direct: segmentation, dropped
#
# v2 differs by 40% of its scale
#              returning v1, v2        returning v2
# segment 1    pointwise(1 draw): v1   pointwise(1 draw): v2
# segment 2    pointwise(1 draw): v2
# v1 uniform   offset 0                unused
# v2 uniform   offset 1                offset 0
#
# torch 2.10.0, thunder 0.2.7.dev20260201, nvfuser 0.2.36.dev20260301, Python 3.12.1
# Seen on a simulated H100, not on a GPU. Without one: rngparity simulate THIS_FILE
import torch
from nvfuser_direct import DataType, FusionDefinition


def first():
    with FusionDefinition() as fd:
        x0 = fd.define_tensor(sizes=[4, 8], strides=[8, 1], dtype=DataType.Float, static_sizes=True)
        t1 = fd.ops.uniform(fd.define_scalar(0.0), fd.define_scalar(1.0), [4, 8], dtype=DataType.Float)
        t2 = fd.ops.uniform(fd.define_scalar(0.0), fd.define_scalar(1.0), [4, 8], dtype=DataType.Float)
        fd.add_output(t1)
        fd.add_output(t2)
    return fd


def second():
    with FusionDefinition() as fd:
        x0 = fd.define_tensor(sizes=[4, 8], strides=[8, 1], dtype=DataType.Float, static_sizes=True)
        t1 = fd.ops.uniform(fd.define_scalar(0.0), fd.define_scalar(1.0), [4, 8], dtype=DataType.Float)
        t2 = fd.ops.uniform(fd.define_scalar(0.0), fd.define_scalar(1.0), [4, 8], dtype=DataType.Float)
        fd.add_output(t2)
    return fd


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949).to("cuda")]
compiled = first().execute
torch.manual_seed(138936606)
one = compiled(args)

args = [example((4, 8), 1917743949).to("cuda")]
compiled = second().execute
torch.manual_seed(138936606)
two = compiled(args)

torch.testing.assert_close(two[0], one[1], rtol=0.0002, atol=0.0002)
