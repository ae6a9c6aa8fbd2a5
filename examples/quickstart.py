"""Write a kernel, schedule it, test it, and time it beside numpy."""

import numpy as np

import kscript as ks

M, N, K = ks.sizes("M N K")


@ks.kernel
def matmul(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]


# A schedule reshapes the loops. Each step is proved to keep the result, or is refused.
sch = ks.Schedule(matmul)
i, j, k = sch.get_loops("C")
io, ii = sch.split(i, [None, 6])
jo, ji = sch.split(j, [None, 16])
sch.reorder(jo, io, k, ii, ji)
tile = sch.cache_write("C", "C", "local")  # a 6x16 tile of sums stays in registers
sch.reverse_compute_at(tile, io)
panel = sch.cache_read("C", "B", "local")  # 16 columns of B are packed together
sch.compute_at(panel, jo)
sch.parallel(jo)
sch.unroll(ii)
sch.vectorize(ji)
sch.show()
by_hand = sch.build("cpu")

ks.testing.check(by_hand, lambda A, B: A @ B)
print("The schedule matches numpy on random sizes, layouts and values.\n")

rng = np.random.default_rng(0)
a, b = rng.random((1000, 777), np.float32), rng.random((777, 513), np.float32)
c = np.empty((1000, 513), np.float32)
expected = a @ b
print("1000x777 times 777x513:")
for name, function in {"scheduled by hand": by_hand, "scheduled by kscript": matmul, "numpy": np.matmul}.items():
    c.fill(np.nan)
    function(a, b, c)
    np.testing.assert_allclose(c, expected, rtol=1e-4)
    seconds = ks.benchmark(function, a, b, c).min
    print(f"  {name:<22}{seconds * 1e3:7.2f} ms {2 * a.size * c.shape[1] / seconds / 1e9:7.1f} GFLOP/s")
