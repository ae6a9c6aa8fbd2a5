"""Reductions over whole arrays and over any axes."""

import numpy as np

import kscript as ks
from suite.case import case

B, C, M, N = ks.sizes("B C M N")


@case(
    sizes={"N": 1_000_000},
    numpy=lambda x, out: np.sum(x, keepdims=True, out=out),
    torch=lambda t, x, out: t.sum(x, 0, keepdim=True, out=out),
)
@ks.kernel
def total(x: ks.int64[N], out: ks.int64[1]):
    acc = 0
    for i in range(N):
        acc += x[i]
    out[0] = acc


@case(
    sizes={"N": 1_000_000},
    numpy=lambda a, b, out: out.fill(a @ b),
    torch=lambda t, a, b, out: out.copy_(a @ b),
    data=lambda rng, N: {"a": rng.random(N), "b": rng.random(N)},
    tolerance=2e-3,
)
@ks.kernel
def dot(a: ks.float32[N], b: ks.float32[N], out: ks.float32[1]):
    acc = 0.0
    for i in range(N):
        acc += a[i] * b[i]
    out[0] = acc


def _column_sums_by_row(x, out):
    for start in range((N + 255) // 256):
        sums = out[start * 256 : start * 256 + 256]
        sums[:] = 0.0
        for i in range(M):
            row = x[i, start * 256 : start * 256 + 256]
            for j in range(len(sums)):
                sums[j] += row[j]


@case(
    sizes={"M": 2048, "N": 1024},
    numpy=lambda x, out: np.sum(x, 0, out=out),
    torch=lambda t, x, out: t.sum(x, 0, out=out),
    numba=_column_sums_by_row,
)
@ks.kernel
def column_sums(x: ks.float32[M, N], out: ks.float32[N]):
    for j in range(N):
        out[j] = 0.0
        for i in range(M):
            out[j] += x[i, j]


@case(
    sizes={"M": 2048, "N": 1000},
    numpy=lambda x, out: np.argmax(x, 1, out),
    torch=lambda t, x, out: t.argmax(x, 1, out=out),
)
@ks.kernel
def row_argmax(x: ks.float32[M, N], out: ks.int64[M]):
    for i in range(M):
        best = -np.inf
        place = 0
        for j in range(N):
            if x[i, j] > best:
                best = x[i, j]
                place = j
        out[i] = place


@case(
    sizes={"N": 1_000_000},
    numpy=lambda x, out: np.copyto(out, [x.sum(), x @ x, x.min(), x.max()]),
    torch=lambda t, x, out: t.stack([x.sum(), x @ x, *x.aminmax()], out=out),
)
@ks.kernel
def summary(x: ks.float64[N], out: ks.float64[4]):
    first = 0.0
    second = 0.0
    low = np.inf
    high = -np.inf
    for i in range(N):
        first += x[i]
        second += x[i] * x[i]
        low = min(low, x[i])
        high = max(high, x[i])
    out[0] = first
    out[1] = second
    out[2] = low
    out[3] = high


@case(
    sizes={"B": 16, "C": 64, "N": 784},
    numpy=lambda x, out: np.mean(x, (0, 2), out=out),
    torch=lambda t, x, out: t.mean(x, (0, 2), out=out),
)
@ks.kernel
def channel_means(x: ks.float32[B, C, N], out: ks.float32[C]):
    for c in range(C):
        acc = 0.0
        for b, i in ks.grid(B, N):
            acc += x[b, c, i]
        out[c] = acc / (B * N)
