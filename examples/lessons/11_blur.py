"""Lesson 11: two ways to keep a pipeline in the cache. Tiles recompute their overlap; a sliding window remembers it."""

import numpy as np

import kscript as ks

H, W = ks.sizes("H W")
THIRD = 1 / 3


@ks.kernel
def blur(image: ks.float32[H + 2, W + 2], out: ks.float32[H, W]):
    rows = ks.alloc_buffer((H + 2, W))
    for y, x in ks.grid(H + 2, W):
        rows[y, x] = (image[y, x] + image[y, x + 1] + image[y, x + 2]) * THIRD
    for y, x in ks.grid(H, W):
        out[y, x] = (rows[y, x] + rows[y + 1, x] + rows[y + 2, x]) * THIRD


def tiled_schedule():
    sch = ks.Schedule(blur)
    y, x = sch.get_loops("out")
    yo, xo, _, xi = sch.tile(y, x, 16, 2048)
    # Each tile of 16 rows computes the 18 rows that it needs, so tiles are independent.
    sch.compute_at("rows", xo)
    sch.parallel(yo)
    sch.vectorize(xi)
    sch.vectorize(sch.get_loops("rows")[-1])
    # A large image will not stay in the cache anyway, so write it straight to memory.
    sch.stream("out")
    return sch


def sliding_schedule():
    sch = ks.Schedule(blur)
    y, x = sch.get_loops("out")
    strip, line = sch.split(y, 64)
    sch.compute_at("rows", line)
    # Stored outside the loop that computes it, `rows` keeps two old lines and computes only the new one.
    sch.store_at("rows", strip)
    sch.parallel(strip)
    sch.vectorize(x)
    sch.vectorize(sch.get_loops("rows")[-1])
    sch.stream("out")
    return sch


if __name__ == "__main__":
    image, out = np.random.default_rng(0).random((2050, 2050), np.float32), np.empty((2048, 2048), np.float32)
    expected = sum(image[y : y + 2048, x : x + 2048] for y in range(3) for x in range(3)) / 9
    for sch in (tiled_schedule(), sliding_schedule()):
        sch.show()
        fast = sch.build()
        out.fill(np.nan)
        fast(image, out)
        np.testing.assert_allclose(out, expected, rtol=1e-5)
        print(ks.benchmark(fast, image, out))
