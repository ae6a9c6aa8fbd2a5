"""Lesson 3: blocking. Work on tiles that fit the cache, so that each value loaded is used many times."""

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
    io, jo, ii, ji = sch.tile(i, j, 32, 64)
    ko, ki = sch.split(k, 8)
    # The fill of C moves by itself to just before ko, the outermost loop of the sum.
    sch.reorder(ko, ii, ki, ji)
    sch.parallel(sch.fuse(io, jo))
    sch.unroll(ki)
    sch.vectorize(ji)
    return sch


if __name__ == "__main__":
    sch = schedule()
    sch.show()
    print(sch.explain({"M": 500, "N": 500, "K": 500}))
    a, b, c = np.random.default_rng(0).random((3, 500, 500), np.float32)
    fast = sch.build()
    fast(a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-4)
    print(ks.benchmark(fast, a, b, c))
