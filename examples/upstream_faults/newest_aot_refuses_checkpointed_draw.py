# aot_eager: crashed (RuntimeError: Activation checkpoint rematerialization in `forward-loss-backward` graph
# does not support RNG ops in recompute regio (in remat_using_tags_for_fwd_loss_bwd_graph))
#
# BackendCompilerFailed: backend='aot_eager' raised: RuntimeError: Activation checkpoint rematerialization in
# `forward-loss-backward` graph does not support RNG ops in recompute regions. Please move RNG operations
# outside of recompute regions, or use joint graph mode (where partitioner handles RNG). (in
# remat_using_tags_for_fwd_loss_bwd_graph)
#
# torch 2.16.0, Python 3.12.1
import torch
from torch.utils.checkpoint import checkpoint


def program_block1(x0):
    v1 = torch.rand_like(x0)
    return v1


def program(x0):
    # x0: (4, 8)
    v1 = checkpoint(program_block1, x0, use_reentrant=False)
    return (v1,)


def example(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    centred = 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1
    return centred + 0.5 * centred.sign()


args = [example((4, 8), 1917743949)]
compiled = torch.compile(program, backend="aot_eager")
torch.manual_seed(1934567515)
outputs = compiled(*args)
