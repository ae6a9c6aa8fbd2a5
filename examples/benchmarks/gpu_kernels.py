"""The plain loops that the GPU benchmark adds to those of the suite."""

import numpy as np

import kscript as ks

H, M, N, K = ks.sizes("H M N K")
DEPTH = 128


@ks.kernel
def bfloat16_matmul(A: ks.bfloat16[M, K], B: ks.bfloat16[K, N], C: ks.bfloat16[M, N]):
    for i, j in ks.grid(M, N):
        acc = ks.float32(0)
        for k in range(K):
            acc += A[i, k] * B[k, j]
        C[i, j] = acc


Heads = ks.bfloat16[H, N, DEPTH]


@ks.kernel
def bfloat16_attention(Q: Heads, K: Heads, V: Heads, out: Heads):
    for h, i in ks.grid(H, N):
        scores = np.empty(N, np.float32)
        top = -np.inf
        for j in range(N):
            acc = ks.float32(0)
            for d in range(DEPTH):
                acc += Q[h, i, d] * K[h, j, d]
            scores[j] = acc * DEPTH**-0.5
            top = max(top, scores[j])
        total = 0.0
        mixed = np.zeros(DEPTH, np.float32)
        for j in range(N):
            weight = ks.exp(scores[j] - top)
            total += weight
            for d in range(DEPTH):
                mixed[d] += ks.bfloat16(weight) * V[h, j, d]
        for d in range(DEPTH):
            out[h, i, d] = mixed[d] / total
