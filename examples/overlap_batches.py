"""Two queues: the next batch is decoded on one while the other computes on this batch.

python examples/overlap_batches.py [timeline.json]      open the file in Perfetto to see the overlap
"""

import sys
import time
import zlib

import numpy as np

import kscript as ks

B, F, H = ks.sizes("B F H")
BATCHES, ROWS, FEATURES, HIDDEN = 12, 512, 1024, 768


@ks.kernel
def dense_relu(x: ks.float32[B, F], weights: ks.float32[F, H], out: ks.float32[B, H]):
    for i, j in ks.grid(B, H):
        total = 0.0
        for k in range(F):
            total += x[i, k] * weights[k, j]
        out[i, j] = max(total, 0.0)


def decode(packed, batch):
    pixels = np.frombuffer(zlib.decompress(packed), np.uint8)
    np.divide(pixels.reshape(batch.shape), np.float32(255), out=batch)


def one_by_one(files, weights, outputs):
    batch = np.empty((ROWS, FEATURES), np.float32)
    for packed, out in zip(files, outputs, strict=True):
        decode(packed, batch)
        dense_relu(batch, weights, out)


def overlapped(files, weights, outputs):
    """Two buffers take turns. Each is filled again only after the kernel that last read it."""
    buffers, last_use = np.empty((2, ROWS, FEATURES), np.float32), [None, None]
    with ks.Queue() as loading, ks.Queue() as compute:
        for number, (packed, out) in enumerate(zip(files, outputs, strict=True)):
            slot = number % 2
            ready = loading.submit(decode, packed, buffers[slot], after=last_use[slot])
            last_use[slot] = compute.submit(dense_relu, buffers[slot], weights, out, after=ready)
    return loading, compute


def main(timeline=None):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 64, (BATCHES, ROWS, FEATURES), np.uint8)
    files = [zlib.compress(batch, 1) for batch in images]
    weights = rng.normal(size=(FEATURES, HIDDEN)).astype(np.float32)
    expected = np.maximum(images / np.float32(255) @ weights, 0)
    one_by_one(files[:1], weights, np.empty_like(expected[:1]))  # compiles
    for run in (one_by_one, overlapped):
        outputs, start = np.full_like(expected, np.nan), time.perf_counter()
        queues = run(files, weights, outputs)
        print(f"{run.__name__}: {(time.perf_counter() - start) * 1e3:.1f} ms")
        np.testing.assert_allclose(outputs, expected, atol=1e-3)
    if timeline:
        queues[0].save_timeline(timeline, queues[1])


if __name__ == "__main__":
    ks.set_num_threads(max(ks.get_num_threads() - 1, 1))  # leaves a core for decoding
    main(*sys.argv[1:2])
