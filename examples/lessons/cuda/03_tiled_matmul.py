"""GPU lesson 3: a block multiplies tiles in shared memory, and each thread keeps its sums in registers."""

import sys

import numpy as np

import kscript as ks

M, N, K = ks.sizes("M N K")


@ks.kernel
def matmul(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]


def schedule():
    sch = ks.Schedule(matmul)
    i, j, k = sch.get_loops("C")
    # A block of 16 x 16 threads computes 64 x 64 results, 4 x 4 in each thread.
    block_i, thread_i, row = sch.split(i, [None, 16, 4])
    block_j, thread_j, column = sch.split(j, [None, 16, 4])
    slab, step = sch.split(k, 8)
    sch.reorder(block_i, block_j, thread_i, thread_j, slab, step, row, column)
    sch.bind(block_i, "blockIdx.y")
    sch.bind(block_j, "blockIdx.x")
    sch.bind(thread_i, "threadIdx.y")
    sch.bind(thread_j, "threadIdx.x")
    sch.reverse_compute_at(sch.cache_write("C", "C", "local"), thread_j)
    # As written, every thread fills the whole of each tile. The compiler shares that work and places the barriers.
    for operand in ("A", "B"):
        sch.compute_at(sch.cache_read("C", operand, "shared"), slab)
    # Fetch the tiles of the next two slabs while this one is multiplied.
    sch.pipeline(slab, 3)
    sch.unroll(step)
    return sch


if __name__ == "__main__":
    target = sys.argv[1] if sys.argv[1:] else "cuda-sim"
    sch = schedule()
    sch.show()
    rng = np.random.default_rng(0)
    a, b = rng.random((150, 77), np.float32), rng.random((77, 130), np.float32)
    c = np.empty((150, 130), np.float32)
    sch.build(target)(a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-5)
    print(f"The result is right on {target}.")
