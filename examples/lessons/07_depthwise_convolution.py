"""Lesson 7: a scalar accumulator schedules like any buffer, and a padded copy need only exist a channel at a time."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import kscript as ks

C, H, W = ks.sizes("C H W")


@ks.kernel
def depthwise(x: ks.float32[C, H, W], weights: ks.float32[C, 3, 3], out: ks.float32[C, H, W]):
    padded = ks.alloc_buffer((C, H + 2, W + 2))
    for c, p, q in ks.grid(C, H + 2, W + 2):
        padded[c, p, q] = x[c, p - 1, q - 1] if 1 <= p <= H and 1 <= q <= W else 0.0
    for c, i, j in ks.grid(C, H, W):
        acc = 0.0
        for r, s in ks.grid(3, 3):
            acc += padded[c, i + r, j + s] * weights[c, r, s]
        out[c, i, j] = acc


def schedule():
    sch = ks.Schedule(depthwise)
    c, _, j, r, s = sch.get_loops("acc")
    sch.compute_at("padded", c)
    sch.vectorize(sch.get_loops("padded")[-1])
    sch.parallel(c)
    sch.unroll(r)
    sch.unroll(s)
    # A vectorised loop need not be innermost: each lane gets an `acc` of its own.
    sch.vectorize(j)
    return sch


if __name__ == "__main__":
    sch = schedule()
    sch.show()
    rng = np.random.default_rng(0)
    x, weights = rng.random((64, 56, 56), np.float32), rng.random((64, 3, 3), np.float32)
    out = np.empty_like(x)
    fast = sch.build()
    fast(x, weights, out)
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    np.testing.assert_allclose(out, np.einsum("cijrs,crs->cij", windows, weights), rtol=1e-5)
    print(ks.benchmark(fast, x, weights, out))
