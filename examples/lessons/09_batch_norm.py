"""Lesson 9: stages under one loop. A channel is still in the cache when the next stage reads it."""

import numpy as np

import kscript as ks

B, C, N = ks.sizes("B C N")


@ks.kernel
def batch_norm(x: ks.float32[B, C, N], out: ks.float32[B, C, N]):
    total, squares, scale = np.zeros(C, np.float32), np.zeros(C, np.float32), np.empty(C, np.float32)
    for c, b, i in ks.grid(C, B, N):
        total[c] += x[b, c, i]
    for c, b, i in ks.grid(C, B, N):
        squares[c] += (x[b, c, i] - total[c] / (B * N)) ** 2
    for c in range(C):
        scale[c] = ks.rsqrt(squares[c] / (B * N) + 1e-5)
    for b, c, i in ks.grid(B, C, N):
        out[b, c, i] = (x[b, c, i] - total[c] / (B * N)) * scale[c]


def schedule():
    sch = ks.Schedule(batch_norm)
    b, c, _ = sch.get_loops("out")
    sch.reorder(c, b)
    # Consumers move first, so that each producer finds all of its readers inside the loop.
    for block in ("scale", "squares", "total"):
        sch.compute_at(block, c)
    sch.parallel(c)
    # A sum may be vectorised too: each lane keeps a partial sum, and they are added at the end.
    for block in ("total", "squares", "out"):
        sch.vectorize(sch.get_loops(block)[-1])
    return sch


if __name__ == "__main__":
    sch = schedule()
    sch.show()
    x, out = np.random.default_rng(0).random((2, 16, 64, 784), np.float32)
    fast = sch.build()
    fast(x, out)
    expected = (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 1e-5)
    np.testing.assert_allclose(out, expected, atol=1e-4)
    print(ks.benchmark(fast, x, out))
