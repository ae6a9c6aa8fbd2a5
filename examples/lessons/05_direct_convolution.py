"""Lesson 5: a convolution in its own layout. The register tile is a few filters by a stretch of one row."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import kscript as ks

C, F, H, W = ks.sizes("C F H W")


@ks.kernel
def convolve(x: ks.float32[C, H + 2, W + 2], weights: ks.float32[F, C, 3, 3], out: ks.float32[F, H, W]):
    for f, i, j in ks.grid(F, H, W):
        out[f, i, j] = 0.0
        for c, r, s in ks.grid(C, 3, 3):
            out[f, i, j] += x[c, i + r, j + s] * weights[f, c, r, s]


def schedule():
    sch = ks.Schedule(convolve)
    f, i, j, c, r, s = sch.get_loops("out")
    fo, fi = sch.split(f, 4)
    jo, ji = sch.split(j, 16)
    sch.reorder(fo, i, jo, c, r, s, fi, ji)
    sch.reverse_compute_at(sch.cache_write("out", "out", "local"), jo)
    sch.parallel(sch.fuse(fo, i))
    sch.unroll(s)
    sch.unroll(fi)
    sch.vectorize(ji)
    return sch


if __name__ == "__main__":
    sch = schedule()
    sch.show()
    rng = np.random.default_rng(0)
    x, weights = rng.random((64, 58, 58), np.float32), rng.random((64, 64, 3, 3), np.float32)
    out = np.empty((64, 56, 56), np.float32)
    fast = sch.build()
    fast(x, weights, out)
    expected = np.einsum("cijrs,fcrs->fij", sliding_window_view(x, (3, 3), (1, 2)), weights, optimize=True)
    np.testing.assert_allclose(out, expected, rtol=1e-4)
    print(ks.benchmark(fast, x, weights, out))
