"""Lesson 6: change a layout. With filters packed innermost, vectors run across them, however narrow the image is."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import kscript as ks

C, F, H, W = ks.sizes("C F H W")
PACK = 2 * ks.Target("cpu").vector_bytes // 4


@ks.kernel
def convolve(x: ks.float32[C, H + 2, W + 2], weights: ks.float32[F, C, 3, 3], out: ks.float32[F, H, W]):
    for f, i, j in ks.grid(F, H, W):
        out[f, i, j] = 0.0
        for c, r, s in ks.grid(C, 3, 3):
            out[f, i, j] += x[c, i + r, j + s] * weights[f, c, r, s]


def schedule():
    sch = ks.Schedule(convolve)
    f, i, j, c, r, s = sch.get_loops("out")
    fo, fi = sch.split(f, PACK)
    jo, ji = sch.split(j, 5)
    sch.reorder(fo, i, jo, c, r, s, ji, fi)
    # The caller's arrays keep their layout. It is the copies that change.
    packed = sch.cache_read("out", "weights", "local")
    sch.transform_layout(packed, ("write", 0), lambda f, c, r, s: (f // PACK, c, r, s, f % PACK))
    sch.compute_at(packed, fo)
    tile = sch.cache_write("out", "out", "local")
    sch.transform_layout(tile, ("read", 0), lambda f, i, j: (i, j, f))
    sch.reverse_compute_at(tile, jo)
    sch.parallel(fo)
    sch.unroll(s)
    sch.unroll(ji)
    sch.vectorize(fi)
    return sch


if __name__ == "__main__":
    sch = schedule()
    sch.show()
    rng = np.random.default_rng(0)
    x, weights = rng.random((128, 17, 17), np.float32), rng.random((256, 128, 3, 3), np.float32)
    out = np.empty((256, 15, 15), np.float32)
    fast = sch.build()
    fast(x, weights, out)
    expected = np.einsum("cijrs,fcrs->fij", sliding_window_view(x, (3, 3), (1, 2)), weights, optimize=True)
    np.testing.assert_allclose(out, expected, rtol=1e-4)
    print(ks.benchmark(fast, x, weights, out))
