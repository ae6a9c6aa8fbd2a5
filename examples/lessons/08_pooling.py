"""Lesson 8: inlining. A cheap stage costs less to recompute where it is used than to store and load."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import kscript as ks

C, H, W = ks.sizes("C H W")


@ks.kernel
def relu_pool(x: ks.float32[C, 2 * H, 2 * W], out: ks.float32[C, H, W]):
    relu = ks.alloc_buffer((C, 2 * H, 2 * W))
    for c, p, q in ks.grid(C, 2 * H, 2 * W):
        relu[c, p, q] = max(x[c, p, q], 0.0)
    for c, i, j in ks.grid(C, H, W):
        out[c, i, j] = -np.inf
        for r, s in ks.grid(2, 2):
            out[c, i, j] = max(out[c, i, j], relu[c, 2 * i + r, 2 * j + s])


def schedule():
    sch = ks.Schedule(relu_pool)
    sch.compute_inline("relu")
    c, i, j, r, s = sch.get_loops("out")
    sch.parallel(sch.fuse(c, i))
    sch.unroll(r)
    sch.unroll(s)
    # The loads have a stride of two, which vector code handles with shuffles.
    sch.vectorize(j)
    return sch


if __name__ == "__main__":
    sch = schedule()
    sch.show()
    x, out = np.random.default_rng(0).standard_normal((64, 112, 112), np.float32), np.empty((64, 56, 56), np.float32)
    fast = sch.build()
    fast(x, out)
    np.testing.assert_array_equal(out, sliding_window_view(x.clip(0), (2, 2), (1, 2))[:, ::2, ::2].max((3, 4)))
    print(ks.benchmark(fast, x, out))
