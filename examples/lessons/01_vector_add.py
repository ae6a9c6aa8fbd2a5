"""Lesson 1: split a loop, then give the outer part to threads and the inner part to vector instructions."""

import numpy as np

import kscript as ks

(N,) = ks.sizes("N")


@ks.kernel
def add(a: ks.float32[N], b: ks.float32[N], out: ks.float32[N]):
    for i in range(N):
        out[i] = a[i] + b[i]


def schedule():
    sch = ks.Schedule(add)
    (i,) = sch.get_loops("out")
    # N need not be a multiple of 64: the last piece is shorter, and the others do not pay for that.
    outer, inner = sch.split(i, 64)
    sch.parallel(outer)
    sch.vectorize(inner)
    return sch


if __name__ == "__main__":
    sch = schedule()
    sch.show()
    a, b, out = np.random.default_rng(0).random((3, 1_000_003), np.float32)
    fast = sch.build()
    fast(a, b, out)
    np.testing.assert_array_equal(out, a + b)
    print(ks.benchmark(fast, a, b, out))
