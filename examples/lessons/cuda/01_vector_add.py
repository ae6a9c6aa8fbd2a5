"""GPU lesson 1: bind loops to blocks and threads. Each lesson runs on the simulator, or with `cuda` on a GPU.

python examples/lessons/cuda/01_vector_add.py [cuda]
"""

import sys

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
    # Adjacent threads take adjacent groups of four, so each access moves 128 bits and a warp's accesses coalesce.
    block, thread, lane = sch.split(i, [None, 256, 4])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    return sch


if __name__ == "__main__":
    target = sys.argv[1] if sys.argv[1:] else "cuda-sim"
    sch = schedule()
    sch.show()
    a, b = np.random.default_rng(0).random((2, 100_003), np.float32)
    # These arrays stay on the device. Numpy arrays would be copied in and out by each call.
    on_device = [ks.array(array, target) for array in (a, b, np.zeros_like(a))]
    sch.build(target)(*on_device)
    np.testing.assert_array_equal(on_device[2].numpy(), a + b)
    print(f"The result is right on {target}.")
