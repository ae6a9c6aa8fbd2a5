"""Lesson 2: loop order. The innermost loop should walk along memory, and fused outer loops share out evenly."""

import numpy as np

import kscript as ks

B, M, N = ks.sizes("B M N")


@ks.kernel
def broadcast_add(x: ks.float32[B, M, 1], y: ks.float32[B, 1, N], out: ks.float32[B, M, N]):
    for b, j, i in ks.grid(B, N, M):
        out[b, i, j] = x[b, i, 0] + y[b, 0, j]


def schedule():
    sch = ks.Schedule(broadcast_add)
    b, j, i = sch.get_loops("out")
    sch.reorder(i, j)
    # With B = 3, two threads would get unequal shares of b alone.
    sch.parallel(sch.fuse(b, i))
    sch.vectorize(j)
    return sch


if __name__ == "__main__":
    sch = schedule()
    sch.show()
    rng = np.random.default_rng(0)
    x, y = rng.random((3, 500, 1), np.float32), rng.random((3, 1, 700), np.float32)
    out = np.empty((3, 500, 700), np.float32)
    fast = sch.build()
    fast(x, y, out)
    np.testing.assert_array_equal(out, x + y)
    print(ks.benchmark(fast, x, y, out))
