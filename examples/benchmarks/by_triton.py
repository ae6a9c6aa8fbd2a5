"""The peers' kernels in Triton, with the tile sizes that suit an H100."""

import triton
import triton.language as tl


@triton.jit
def add(a, b, out, size):
    cells = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    inside = cells < size
    tl.store(out + cells, tl.load(a + cells, inside) + tl.load(b + cells, inside), inside)


@triton.jit
def softmax(x, out, LENGTH: tl.constexpr):
    cells = tl.program_id(0) * LENGTH + tl.arange(0, LENGTH)
    row = tl.load(x + cells)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + cells, weights / tl.sum(weights))


@triton.jit
def matmul(a, b, c, size):
    """Of square matrices whose side is a multiple of 1024. Programs go down bands of eight rows of tiles."""
    tile, in_band = tl.program_id(0), 8 * (size // 256)
    rows = (tile // in_band * 8 + tile % 8) * 128 + tl.arange(0, 128)[:, None]
    columns = tile % in_band // 8 * 256 + tl.arange(0, 256)[None, :]
    total = tl.zeros((128, 256), tl.float32)
    for start in range(0, size, 64):
        k = start + tl.arange(0, 64)
        total = tl.dot(tl.load(a + rows * size + k[None, :]), tl.load(b + k[:, None] * size + columns), total)
    tl.store(c + rows * size + columns, total.to(tl.bfloat16))


@triton.jit
def attention(q, k, v, out, length, DEPTH: tl.constexpr):
    """The length is a multiple of 128."""
    tile = tl.program_id(1) * length * DEPTH + tl.arange(0, 128)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    own = tile + tl.program_id(0) * 128 * DEPTH
    queries, scale = tl.load(q + own), DEPTH**-0.5 * 1.44269504
    top, total = tl.full((128,), float("-inf"), tl.float32), tl.zeros((128,), tl.float32)
    mixed = tl.zeros((128, DEPTH), tl.float32)
    for start in range(0, length, 128):
        scores = tl.dot(queries, tl.trans(tl.load(k + tile + start * DEPTH)))
        peak = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - peak[:, None]), tl.exp2(top - peak)
        top, total = peak, total * shrink + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(tl.bfloat16), tl.load(v + tile + start * DEPTH), mixed * shrink[:, None])
    tl.store(out + own, (mixed / total[:, None]).to(tl.bfloat16))
