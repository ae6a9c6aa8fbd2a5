"""Lesson 10: softmax a row at a time. Whole-array temporaries shrink to what one row needs."""

import numpy as np

import kscript as ks

M, N = ks.sizes("M N")


@ks.kernel
def softmax(x: ks.float32[M, N], out: ks.float32[M, N]):
    top, powers, total = np.full(M, -np.inf, np.float32), np.empty_like(x), np.zeros(M, np.float32)
    for i, j in ks.grid(M, N):
        top[i] = max(top[i], x[i, j])
    for i, j in ks.grid(M, N):
        powers[i, j] = ks.exp(x[i, j] - top[i])
    for i, j in ks.grid(M, N):
        total[i] += powers[i, j]
    for i, j in ks.grid(M, N):
        out[i, j] = powers[i, j] / total[i]


def schedule():
    sch = ks.Schedule(softmax)
    row, column = sch.get_loops("out")
    for block in ("total", "powers", "top"):
        sch.compute_at(block, row)
    # One loop both computes the powers and sums them.
    both = sch.merge(sch.get_loops("powers")[-1], sch.get_loops("total")[-1])
    sch.parallel(row)
    for loop in (sch.get_loops("top")[-1], both, column):
        sch.vectorize(loop)
    return sch


if __name__ == "__main__":
    sch = schedule()
    sch.show()
    x, out = np.random.default_rng(0).standard_normal((2, 1024, 1000), np.float32)
    fast = sch.build()
    fast(x, out)
    np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    print(ks.benchmark(fast, x, out))
