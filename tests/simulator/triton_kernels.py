"""Users' own Triton kernels. Import this only once the simulated device is installed."""

import triton
import triton.language as tl


@triton.jit
def dropout(x, out, size, p, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    kept = tl.rand(seed, at) > p
    tl.store(out + at, tl.where(kept, tl.load(x + at, mask=at < size) / (1 - p), 0), mask=at < size)


@triton.jit
def matmul(a, b, out, DEPTH: tl.constexpr, N: tl.constexpr):
    rows, columns = tl.arange(0, N)[:, None], tl.arange(0, N)[None, :]
    total = tl.zeros((N, N), tl.float32)
    for start in range(0, DEPTH, N):
        total += tl.dot(
            tl.load(a + rows * DEPTH + start + columns), tl.load(b + (start + rows) * N + columns)
        )
    tl.store(out + rows * N + columns, total)


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[], reset_to_zero=["counts"])
@triton.jit
def histogram(values, counts, N: tl.constexpr):
    tl.atomic_add(counts + tl.load(values + tl.arange(0, N)), 1)


@triton.jit
def poke(x, distance):
    tl.store(x + distance, 1.0)


@triton.jit
def multiply(a, b, out, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, tl.load(a + at) * tl.load(b + at))
