"""Matrix products and their relatives, in several layouts, types and spellings."""

import numpy as np

import kscript as ks
from suite.case import Case, case

G, M, N, K = ks.sizes("G M N K")
GELU_SCALE = 0.7978845608028654


def _products(M, K, N, G=1):
    return 2 * G * M * K * N


def _matmul_by_row(A, B, C):
    for i in range(M):
        C[i, :] = 0
        for k, j in ks.grid(K, N):
            C[i, j] += A[i, k] * B[k, j]


SQUARE = {"sizes": {"M": 512, "K": 512, "N": 512}, "work": _products}
MATMUL = SQUARE | {
    "numpy": lambda A, B, C: np.matmul(A, B, C),
    "torch": lambda t, A, B, C: t.mm(A, B, out=C),
    "numba": _matmul_by_row,
}


@case(**MATMUL)
@ks.kernel
def matmul(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]


@case(**MATMUL)
@ks.kernel
def matmul_block(A: ks.float64[M, K], B: ks.float64[K, N], C: ks.float64[M, N]):
    for i, j, k in ks.grid(M, N, K):
        with ks.block("C"):
            vi, vj, vk = ks.axis.remap("SSR", [i, j, k])
            with ks.init():
                C[vi, vj] = 0.0
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]


def _by_formula():
    A, B = ks.te.placeholder((M, K), "float32", "A"), ks.te.placeholder((K, N), "float32", "B")
    k = ks.te.reduce_axis((0, K), "k")
    C = ks.te.compute((M, N), lambda i, j: ks.te.sum(A[i, k] * B[k, j], axis=k), "C")
    return ks.te.create_kernel([A, B, C], name="matmul_formula")


matmul_formula = Case(_by_formula(), **MATMUL)


@case(**SQUARE, numpy=lambda A, B, C: np.matmul(A, B.T, C), torch=lambda t, A, B, C: t.mm(A, B.T, out=C))
@ks.kernel
def matmul_transposed(A: ks.float32[M, K], B: ks.float32[N, K], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        acc = 0.0
        for k in range(K):
            acc += A[i, k] * B[j, k]
        C[i, j] = acc


def _cross_by_row(A, B, C):
    for i in range(M):
        C[i, :] = 0
        for k, j in ks.grid(K, N):
            C[i, j] += A[k, i] * B[k, j]


@case(
    **SQUARE,
    numpy=lambda A, B, C: np.matmul(A.T, B, C),
    torch=lambda t, A, B, C: t.mm(A.T, B, out=C),
    numba=_cross_by_row,
)
@ks.kernel
def cross_product(A: ks.float64[K, M], B: ks.float64[K, N], C: ks.float64[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
    for k, i, j in ks.grid(K, M, N):
        C[i, j] += A[k, i] * B[k, j]


@case(
    sizes={"G": 32, "M": 128, "K": 64, "N": 128},
    work=_products,
    numpy=lambda A, B, C: np.matmul(A, B, C),
    torch=lambda t, A, B, C: t.bmm(A, B, out=C),
)
@ks.kernel
def batched_matmul(A: ks.float32[G, M, K], B: ks.float32[G, K, N], C: ks.float32[G, M, N]):
    for g, i in ks.grid(G, M):
        for j in range(N):
            C[g, i, j] = 0.0
        for k, j in ks.grid(K, N):
            C[g, i, j] += A[g, i, k] * B[g, k, j]


# Neither numpy nor torch has a fast integer product, and float64 holds these sums exactly.
@case(
    **SQUARE,
    numpy=lambda A, B, C: np.copyto(C, A.astype(np.float64) @ B.T.astype(np.float64), "unsafe"),
    torch=lambda t, A, B, C: C.copy_(A.double() @ B.T.double()),
)
@ks.kernel
def matmul_int8(A: ks.int8[M, K], B: ks.int8[N, K], C: ks.int32[M, N]):
    for i, j in ks.grid(M, N):
        acc = ks.int32(0)
        for k in range(K):
            acc = ks.int32(acc + ks.int32(A[i, k]) * ks.int32(B[j, k]))
        C[i, j] = acc


def _min_plus_by_row(A, B, C):
    for i in range(M):
        C[i, :] = np.inf
        for k, j in ks.grid(K, N):
            C[i, j] = min(C[i, j], A[i, k] + B[k, j])


@case(
    sizes={"M": 256, "K": 256, "N": 256},
    work=_products,
    most_work=1e8,
    numpy=lambda A, B, C: np.min(A[:, :, None] + B, 1, C),
    torch=lambda t, A, B, C: t.amin(A[:, :, None] + B, 1, out=C),
    numba=_min_plus_by_row,
)
@ks.kernel
def min_plus(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = np.inf
        for k in range(K):
            C[i, j] = min(C[i, j], A[i, k] + B[k, j])


@case(
    sizes={"M": 4096, "K": 4096},
    numpy=lambda A, x, y: np.matmul(A, x, y),
    torch=lambda t, A, x, y: t.mv(A, x, out=y),
)
@ks.kernel
def gemv(A: ks.float32[M, K], x: ks.float32[K], y: ks.float32[M]):
    for i in range(M):
        acc = 0.0
        for k in range(K):
            acc += A[i, k] * x[k]
        y[i] = acc


def _vector_matrix_by_row(x, A, y):
    y[:] = 0.0
    for k, j in ks.grid(K, N):
        y[j] += x[k] * A[k, j]


@case(
    sizes={"K": 2048, "N": 2048},
    numpy=lambda x, A, y: np.matmul(x, A, y),
    torch=lambda t, x, A, y: t.mv(A.T, x, out=y),
    numba=_vector_matrix_by_row,
    serial=True,
)
@ks.kernel
def vector_matrix(x: ks.float32[K], A: ks.float32[K, N], y: ks.float32[N]):
    for j in range(N):
        y[j] = 0.0
        for k in range(K):
            y[j] += x[k] * A[k, j]


def _numpy_dense_gelu(x, W, bias):
    h = x @ W + bias
    return 0.5 * h * (1 + np.tanh(GELU_SCALE * (h + 0.044715 * h * h * h)))


def _dense_gelu_by_row(x, W, bias, out):
    for i in range(M):
        out[i, :] = bias
        for k, j in ks.grid(K, N):
            out[i, j] += x[i, k] * W[k, j]
        for j in range(N):
            h = out[i, j]
            out[i, j] = 0.5 * h * (1.0 + ks.tanh(ks.float32(GELU_SCALE) * (h + 0.044715 * h * h * h)))


@case(
    sizes={"M": 512, "K": 768, "N": 3072},
    work=_products,
    numpy=_numpy_dense_gelu,
    torch=lambda t, x, W, bias: t.nn.functional.gelu(t.addmm(bias, x, W), approximate="tanh"),
    numba=_dense_gelu_by_row,
)
@ks.kernel
def dense_gelu(x: ks.float32[M, K], W: ks.float32[K, N], bias: ks.float32[N], out: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        acc = 0.0
        for k in range(K):
            acc += x[i, k] * W[k, j]
        h = acc + bias[j]
        out[i, j] = 0.5 * h * (1.0 + ks.tanh(GELU_SCALE * (h + 0.044715 * h * h * h)))


def _numpy_distances(X, Y, out):
    np.matmul(-2 * X, Y.T, out)
    out += (X * X).sum(1)[:, None]
    out += (Y * Y).sum(1)


@case(
    sizes={"M": 2000, "N": 2000, "K": 32},
    work=_products,
    numpy=_numpy_distances,
    torch=lambda t, X, Y, out: t.addmm((Y * Y).sum(1), X, Y.T, alpha=-2, out=out).add_((X * X).sum(1)[:, None]),
)
@ks.kernel
def distances(X: ks.float32[M, K], Y: ks.float32[N, K], out: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        acc = 0.0
        for k in range(K):
            difference = X[i, k] - Y[j, k]
            acc += difference * difference
        out[i, j] = acc


@case(
    sizes={"M": 512, "N": 512, "K": 64},
    work=_products,
    most_work=1e8,
    numpy=lambda X, Y: np.abs(X[:, None] - Y).sum(2),
    torch=lambda t, X, Y: t.cdist(X, Y, p=1),
)
@ks.kernel
def manhattan(X: ks.float32[M, K], Y: ks.float32[N, K], out: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        acc = 0.0
        for k in range(K):
            acc += abs(X[i, k] - Y[j, k])
        out[i, j] = acc


def _cosines(xp, X, Y, out):
    xp.matmul(X / xp.sqrt((X * X).sum(1))[:, None], (Y / xp.sqrt((Y * Y).sum(1))[:, None]).T, out=out)


@case(
    sizes={"M": 512, "N": 512, "K": 256},
    work=_products,
    most_work=1e9,
    numpy=lambda X, Y, out: _cosines(np, X, Y, out),
    torch=_cosines,
)
@ks.kernel
def cosines(X: ks.float32[M, K], Y: ks.float32[N, K], out: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        dot, left, right = 0.0, 0.0, 0.0
        for k in range(K):
            dot += X[i, k] * Y[j, k]
            left += X[i, k] * X[i, k]
            right += Y[j, k] * Y[j, k]
        out[i, j] = dot / (ks.sqrt(left) * ks.sqrt(right))
