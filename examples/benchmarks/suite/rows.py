"""Kernels that pass over each row several times."""

import numpy as np

import kscript as ks
from suite.case import case

D, H, M, N = ks.sizes("D H M N")


def _numpy_softmax(x):
    e = x - x.max(-1, keepdims=True)
    np.exp(e, e)
    return np.divide(e, e.sum(-1, keepdims=True), e)


@case(sizes={"M": 4096, "N": 1024}, numpy=_numpy_softmax, torch=lambda t, x: t.softmax(x, 1))
@ks.kernel
def softmax(x: ks.float32[M, N], out: ks.float32[M, N]):
    for i in range(M):
        top = -np.inf
        for j in range(N):
            top = max(top, x[i, j])
        total = 0.0
        for j in range(N):
            out[i, j] = ks.exp(x[i, j] - top)
            total += out[i, j]
        for j in range(N):
            out[i, j] /= total


def _numpy_layer_norm(x, gain, bias):
    centred = x - x.mean(1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(1, keepdims=True) + 1e-5) * gain + bias


@case(
    sizes={"M": 4096, "N": 768},
    numpy=_numpy_layer_norm,
    torch=lambda t, x, gain, bias: t.layer_norm(x, gain.shape, gain, bias),
)
@ks.kernel
def layer_norm(x: ks.float32[M, N], gain: ks.float32[N], bias: ks.float32[N], out: ks.float32[M, N]):
    for i in range(M):
        total = 0.0
        for j in range(N):
            total += x[i, j]
        mean = total / ks.float32(N)
        squares = 0.0
        for j in range(N):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = 1.0 / ks.sqrt(squares / ks.float32(N) + 1e-5)
        for j in range(N):
            out[i, j] = (x[i, j] - mean) * scale * gain[j] + bias[j]


@case(
    sizes={"M": 2048, "N": 1024},
    numpy=lambda x, gain: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * gain,
    torch=lambda t, x, gain: t.rms_norm(x, gain.shape, gain, 1e-6),
)
@ks.kernel
def rms_norm(x: ks.float32[M, N], gain: ks.float32[N], out: ks.float32[M, N]):
    for i in range(M):
        squares = 0.0
        for j in range(N):
            squares += x[i, j] * x[i, j]
        scale = 1.0 / ks.sqrt(squares / ks.float32(N) + 1e-6)
        for j in range(N):
            out[i, j] = x[i, j] * scale * gain[j]


def _numpy_cross_entropy(logits, labels):
    top = logits.max(1)
    return np.log(np.exp(logits - top[:, None]).sum(1)) + top - logits[np.arange(len(labels)), labels]


@case(
    sizes={"M": 1024, "N": 1000},
    numpy=_numpy_cross_entropy,
    torch=lambda t, logits, labels: t.nn.functional.cross_entropy(logits, labels, reduction="none"),
    data=lambda rng, M, N: {"labels": rng.integers(0, N, M)},
)
@ks.kernel
def cross_entropy(logits: ks.float32[M, N], labels: ks.int64[M], loss: ks.float32[M]):
    for i in range(M):
        top = -np.inf
        for j in range(N):
            top = max(top, logits[i, j])
        total = 0.0
        for j in range(N):
            total += ks.exp(logits[i, j] - top)
        loss[i] = ks.log(total) + top - logits[i, labels[i]]


def _standardize_by_row(x, out):
    mean, squares = np.zeros(N), np.zeros(N)
    for i, j in ks.grid(M, N):
        mean[j] += x[i, j] / M
    for i, j in ks.grid(M, N):
        squares[j] += (x[i, j] - mean[j]) ** 2
    scale = 1.0 / np.sqrt(squares / M + 1e-5)
    for i in ks.parallel(M):
        for j in range(N):
            out[i, j] = (x[i, j] - mean[j]) * scale[j]


@case(
    sizes={"M": 4096, "N": 128},
    numpy=lambda x, out: np.divide(x - x.mean(0), np.sqrt(x.var(0) + 1e-5), out),
    torch=lambda t, x, out: t.div(x - x.mean(0), t.sqrt(x.var(0, correction=0) + 1e-5), out=out),
    numba=_standardize_by_row,
)
@ks.kernel
def standardize_columns(x: ks.float64[M, N], out: ks.float64[M, N]):
    for j in range(N):
        mean = 0.0
        for i in range(M):
            mean += x[i, j]
        mean /= M
        squares = 0.0
        for i in range(M):
            squares += (x[i, j] - mean) ** 2
        for i in range(M):
            out[i, j] = (x[i, j] - mean) / ks.sqrt(squares / M + 1e-5)


@case(
    sizes={"H": 12, "N": 512, "D": 64},
    work=lambda H, N, D: H * N * N * (4 * D + 40),
    numpy=lambda Q, K, V: _numpy_softmax(Q @ K.mT * Q.shape[2] ** -0.5) @ V,
    torch=lambda t, Q, K, V: t.nn.functional.scaled_dot_product_attention(Q[None], K[None], V[None])[0],
)
@ks.kernel
def attention(Q: ks.float32[H, N, D], K: ks.float32[H, N, D], V: ks.float32[H, N, D], out: ks.float32[H, N, D]):
    for h, i in ks.grid(H, N):
        scores = np.empty(N, np.float32)
        top = -np.inf
        for j in range(N):
            acc = 0.0
            for d in range(D):
                acc += Q[h, i, d] * K[h, j, d]
            scores[j] = acc * (1.0 / ks.sqrt(ks.float32(D)))
            top = max(top, scores[j])
        total = 0.0
        for j in range(N):
            scores[j] = ks.exp(scores[j] - top)
            total += scores[j]
        for d in range(D):
            out[h, i, d] = 0.0
        for j, d in ks.grid(N, D):
            out[h, i, d] += scores[j] * V[h, j, d]
        for d in range(D):
            out[h, i, d] /= total
