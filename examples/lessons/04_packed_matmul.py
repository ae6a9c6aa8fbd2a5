"""Lesson 4: a matmul as fast as a BLAS library's. A tile of C stays in registers, and B is packed into panels."""

import numpy as np

import kscript as ks

M, N, K = ks.sizes("M N K")
LANES = ks.Target("cpu").vector_bytes // 4


@ks.kernel
def matmul(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]


def schedule():
    sch = ks.Schedule(matmul)
    i, j, k = sch.get_loops("C")
    # Six rows of two vectors take 12 registers, which leaves room for a row of B and a value of A.
    io, ii = sch.split(i, 6)
    jo, ji = sch.split(j, 2 * LANES)
    sch.reorder(jo, io, k, ii, ji)
    tile = sch.cache_write("C", "C", "local")
    sch.reverse_compute_at(tile, io)
    # Inside jo only a few columns of B are needed, so their copy shrinks to a dense panel that every io reuses.
    panel = sch.cache_read("C", "B", "local")
    sch.compute_at(panel, jo)
    sch.parallel(jo)
    sch.unroll(ii)
    sch.vectorize(ji)
    return sch


if __name__ == "__main__":
    sch = schedule()
    sch.show()
    rng = np.random.default_rng(0)
    a, b = rng.random((1000, 777), np.float32), rng.random((777, 513), np.float32)
    c = np.empty((1000, 513), np.float32)
    fast = sch.build()
    fast(a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-4)
    print(ks.benchmark(fast, a, b, c))
