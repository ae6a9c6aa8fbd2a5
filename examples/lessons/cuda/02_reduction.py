"""GPU lesson 2: threads share a sum through warp shuffles, and blocks share it through a second launch."""

import sys

import numpy as np

import kscript as ks

(N,) = ks.sizes("N")


@ks.kernel
def dot(a: ks.float32[N], b: ks.float32[N], out: ks.float32[1]):
    out[0] = 0.0
    for i in range(N):
        out[0] += a[i] * b[i]


def schedule():
    sch = ks.Schedule(dot)
    (i,) = sch.get_loops("out")
    block, _, thread, lane = sch.split(i, [None, 8, 256, 4])
    # Blocks cannot wait for each other, so each leaves a partial sum of its own.
    sch.rfactor(block, 0)
    sch.bind(block, "blockIdx.x")
    # Each thread sums its own terms. Shuffles then join the threads of a warp, and shared memory joins the warps.
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    # One block adds up the partial sums.
    sch.bind(sch.split(sch.get_loops("out")[0], 256)[1], "threadIdx.x")
    return sch


def atomic_schedule():
    """With atomics no partial sums are kept, but the rounding depends on which block finishes first."""
    sch = ks.Schedule(dot)
    block, _, thread, lane = sch.split(sch.get_loops("out")[0], [None, 8, 256, 4])
    sch.atomic("out")
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    return sch


if __name__ == "__main__":
    target = sys.argv[1] if sys.argv[1:] else "cuda-sim"
    a, b = np.random.default_rng(0).random((2, 100_003), np.float32)
    for sch in (schedule(), atomic_schedule()):
        sch.show()
        out = np.empty(1, np.float32)
        sch.build(target)(a, b, out)
        np.testing.assert_allclose(out[0], a @ b, rtol=1e-5)
    print(f"The result is right on {target}.")
