"""Kernels that the tests of calls share. Child processes import them too."""

import numpy as np

import kscript as ks

M, N, K = ks.sizes("M N K")


@ks.kernel
def add(a: ks.float32[N], b: ks.float32[N], c: ks.float32[N]):
    for i in range(N):
        c[i] = a[i] + b[i]


@ks.kernel
def scale(x: ks.float32[M, N], out: ks.float32[M, N], factor: ks.float32 = 2.0, *, shift: int = 0):
    for i, j in ks.grid(M, N):
        out[i, j] = x[i, j] * factor + shift


@ks.kernel
def matmul(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]


@ks.kernel
def reverse(x: ks.float32[N], out: ks.float32[N]):
    for i in range(N):
        out[i] = x[N - 1 - i]


@ks.kernel(auto=False)
def gather(x: ks.float32[M], index: ks.int64[N], out: ks.float32[N]):
    for i in ks.parallel(N):
        out[i] = x[index[i]]


@ks.kernel(auto=False)
def count_up(a: ks.int64[N]):
    for i in ks.parallel(N):
        a[i] += i


@ks.kernel
def squared(x: ks.float64[N]):
    out = np.empty(N, np.float64)
    for i in range(N):
        out[i] = x[i] * x[i]
    return out


@ks.kernel
def negated(x: ks.float32[N], out: ks.float32[N]):
    for i in range(N):
        out[i] = -x[i]
    return out


def whole_numbers(*shape, dtype=np.float32, seed=0):
    """Small enough for sums of their products to be exact."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def poison(*shape):
    return np.full(shape, np.nan, np.float32)
