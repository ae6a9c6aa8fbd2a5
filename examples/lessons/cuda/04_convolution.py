"""GPU lesson 4: a convolution, whose shared tile of the image has a halo. Virtual threads keep accesses adjacent."""

import sys

import numpy as np

import kscript as ks

C, F, H, W = ks.sizes("C F H W")


@ks.kernel
def conv2d(x: ks.float32[C, H + 2, W + 2], weights: ks.float32[F, C, 3, 3], out: ks.float32[F, H, W]):
    for f, i, j in ks.grid(F, H, W):
        out[f, i, j] = 0.0
        for c, r, s in ks.grid(C, 3, 3):
            out[f, i, j] += x[c, i + r, j + s] * weights[f, c, r, s]


def schedule():
    sch = ks.Schedule(conv2d)
    f, i, j, c, r, s = sch.get_loops("out")
    block_f, own_f = sch.split(f, 8)
    block_i, thread_i = sch.split(i, 8)
    # A thread takes two columns that are 16 apart, so adjacent threads still read adjacent cells.
    block_j, repeat, thread_j = sch.split(j, [None, 2, 16])
    slab, channel = sch.split(c, 4)
    sch.reorder(block_f, block_i, block_j, repeat, thread_i, thread_j, slab, channel, r, s, own_f)
    sch.bind(repeat, "vthread.x")
    sch.bind(thread_i, "threadIdx.y")
    sch.bind(thread_j, "threadIdx.x")
    sch.reverse_compute_at(sch.cache_write("out", "out", "local"), thread_j)
    # The image's tile comes out as 4 x 10 x 34: the block's 8 x 32 pixels and their neighbours.
    for operand in ("x", "weights"):
        sch.compute_at(sch.cache_read("out", operand, "shared"), slab)
    sch.unroll(s)
    sch.bind(sch.fuse(block_f, block_i, block_j), "blockIdx.x")
    return sch


if __name__ == "__main__":
    target = sys.argv[1] if sys.argv[1:] else "cuda-sim"
    sch = schedule()
    sch.show()
    rng = np.random.default_rng(0)
    x, weights = rng.random((6, 22, 42), np.float32), rng.random((10, 6, 3, 3), np.float32)
    out = np.empty((10, 20, 40), np.float32)
    sch.build(target)(x, weights, out)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    np.testing.assert_allclose(out, np.einsum("cijrs,fcrs->fij", windows, weights), rtol=1e-5)
    print(f"The result is right on {target}.")
