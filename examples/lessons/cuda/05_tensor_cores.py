"""GPU lesson 5: tensor cores multiply tiles of 16-bit floats. It needs sm_80 or later."""

import sys

import numpy as np

import kscript as ks

M, N, K = ks.sizes("M N K")


@ks.kernel
def matmul(A: ks.float16[M, K], B: ks.float16[K, N], C: ks.float32[M, N]):
    assert K % 8 == 0 and N % 8 == 0  # Every row then starts at a multiple of 128 bits.
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]


def schedule(intrinsic="mma"):
    """A worker multiplies 64 x 64 results. With "mma" it is a warp, and with "wgmma" on sm_90a it is four warps."""
    sch = ks.Schedule(matmul)
    i, j, k = sch.get_loops("C")
    block_i, worker_i, row = sch.split(i, [None, 2, 64])
    block_j, worker_j, column = sch.split(j, [None, 2, 64])
    slab, step = sch.split(k, 64)
    sch.reorder(block_i, block_j, worker_i, worker_j, slab, row, column, step)
    sch.bind(block_i, "blockIdx.y")
    sch.bind(block_j, "blockIdx.x")
    # threadIdx.x is left for the threads inside a worker.
    sch.bind(worker_i, "threadIdx.z")
    sch.bind(worker_j, "threadIdx.y")
    sch.reverse_compute_at(sch.cache_write("C", "C", "local"), worker_j)
    for operand in ("A", "B"):
        tile = sch.cache_read("C", operand, "shared")
        sch.compute_at(tile, slab)
        sch.vectorize(sch.split(sch.get_loops(tile)[-1], 8)[1])
    # The three inner loops become matrix instructions, and the tiles are laid out as those read them.
    sch.tensorize(row, intrinsic)
    sch.pipeline(slab, 3)
    return sch


if __name__ == "__main__":
    target = sys.argv[1] if sys.argv[1:] else "cuda-sim"
    sch = schedule()
    sch.show()
    rng = np.random.default_rng(0)
    a, b = (rng.random(shape).astype(np.float16) for shape in ((150, 200), (200, 136)))
    c = np.empty((150, 136), np.float32)
    sch.build(target)(a, b, c)
    np.testing.assert_allclose(c, a.astype(np.float32) @ b.astype(np.float32), rtol=1e-4)
    print(f"The result is right on {target}.")
