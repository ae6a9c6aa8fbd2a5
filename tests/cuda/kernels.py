"""Kernels that several test files use."""

import functools

import kscript as ks

M, N, K = ks.sizes("M N K")


@ks.kernel
def add(a: ks.float32[N], b: ks.float32[N], c: ks.float32[N]):
    for i in range(N):
        c[i] = a[i] + b[i]


@ks.kernel
def scaled_sum(x: ks.float32[N], scale: ks.float16, negate: bool):
    total = 0.0
    for i in range(N):
        total += x[i] * scale
    return -total if negate else total


@ks.kernel
def gather(table: ks.float64[M], picks: ks.int64[N], out: ks.float64[N]):
    for i in range(N):
        out[i] = table[picks[i]]


@ks.kernel
def row_sums(x: ks.float32[M, N], sums: ks.float32[M]):
    for i in range(M):
        sums[i] = 0.0
        for j in range(N):
            sums[i] += x[i, j]


@ks.kernel
def matmul(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]


@functools.cache
def half_matmul(dtype, transposed="", result="float32"):
    """`transposed` names the operands that are stored that way."""
    a, b = (
        ("K, M", "k, i") if "A" in transposed else ("M, K", "i, k"),
        ("N, K", "j, k") if "B" in transposed else ("K, N", "k, j"),
    )
    text = f"""
def half_matmul(A: ks.{dtype}[{a[0]}], B: ks.{dtype}[{b[0]}], C: ks.{result}[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[{a[1]}] * B[{b[1]}]
"""
    return ks.parse(text, {"M": M, "N": N, "K": K})
