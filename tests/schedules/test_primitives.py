"""Each primitive, compiled and run against numpy at sizes with and without tails."""

import numpy as np
import pytest

import kscript as ks
from kscript.ir.verify import verify

M, N, K = ks.sizes("M N K")
f32 = ks.float32


@ks.kernel
def matmul(A: f32[M, K], B: f32[K, N], C: f32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]


@ks.kernel
def matmul_acc(A: f32[:, :], B: f32[:, :], C: f32[:, :]):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            acc = 0.0
            for k in range(A.shape[1]):
                acc += A[i, k] * B[k, j]
            C[i, j] = acc


@ks.kernel
def blur(x: f32[M + 2, N + 2], out: f32[M, N]):
    rows = ks.alloc_buffer((M + 2, N))
    for i, j in ks.grid(M + 2, N):
        rows[i, j] = x[i, j] + x[i, j + 1] + x[i, j + 2]
    for y, z in ks.grid(M, N):
        out[y, z] = rows[y, z] + rows[y + 1, z] + rows[y + 2, z]


@ks.kernel
def chain(x: f32[M, N], out: f32[M, N]):
    t = ks.alloc_buffer((M, N))
    for i, j in ks.grid(M, N):
        t[i, j] = x[i, j] * 2
    for y, z in ks.grid(M, N):
        out[y, z] = t[y, z] + 1


@ks.kernel
def row_sums(x: f32[M, N], out: f32[M]):
    for i in range(M):
        out[i] = 5.0
        for j in range(1, N):
            out[i] += x[i, j]


@ks.kernel
def total(x: f32[M, N], out: f32[1]):
    acc = 0.0
    for i, j in ks.grid(M, N):
        acc += x[i, j]
    out[0] = acc


@ks.kernel
def argmax(x: f32[M, N], out: ks.int64[M]):
    for i in range(M):
        best = -np.inf
        place = 0
        for j in range(N):
            if x[i, j] > best:
                best = x[i, j]
                place = j
        out[i] = place


@ks.kernel
def pool(x: f32[2 * M, 2 * N], out: f32[M, N]):
    t = ks.alloc_buffer((2 * M, 2 * N))
    for i, j in ks.grid(2 * M, 2 * N):
        t[i, j] = x[i, j] + 1
    for y, z in ks.grid(M, N):
        out[y, z] = -np.inf
        for a, b in ks.grid(2, 2):
            out[y, z] = max(out[y, z], t[2 * y + a, 2 * z + b])


@ks.kernel
def lower_triangle(x: f32[M, M], out: f32[M]):
    for i in range(M):
        out[i] = 0.0
        for j in range(i + 1):
            out[i] += x[i, j]


@ks.kernel
def steps(x: f32[M + 2], out: f32[M]):
    a = ks.alloc_buffer((M + 2,))
    b = ks.alloc_buffer((M,))
    for p in range(M + 2):
        a[p] = x[p]
    for _t in range(3):
        for i in range(M):
            b[i] = a[i] + a[i + 2]
        for j in range(M):
            a[j + 1] = b[j]
    for q in range(M):
        out[q] = a[q + 1]


@ks.kernel
def histogram(x: f32[M, N], out: ks.int64[8]):
    for b in range(8):
        out[b] = 0
    for i, j in ks.grid(M, N):
        out[int(x[i, j]) + 4] += 1


def _steps(x):
    a = x.copy()
    for _ in range(3):
        a[1:-1] = a[:-2] + a[2:]
    return a[1:-1]


def _box(x, axis):
    return np.lib.stride_tricks.sliding_window_view(x, 3, axis).sum(-1)


# The shapes of each kernel's inputs, and its result.
REFERENCES = {
    "matmul": (lambda m, n, k: [(m, k), (k, n)], np.matmul),
    "matmul_acc": (lambda m, n, k: [(m, k), (k, n)], np.matmul),
    "blur": (lambda m, n, k: [(m + 2, n + 2)], lambda x: _box(_box(x, 1), 0)),
    "chain": (lambda m, n, k: [(m, n)], lambda x: x * 2 + 1),
    "row_sums": (lambda m, n, k: [(m, n)], lambda x: 5 + x[:, 1:].sum(1)),
    "total": (lambda m, n, k: [(m, n)], lambda x: x.sum().reshape(1)),
    "argmax": (lambda m, n, k: [(m, n)], lambda x: x.argmax(1)),
    "pool": (lambda m, n, k: [(2 * m, 2 * n)], lambda x: x.reshape(len(x) // 2, 2, -1, 2).max((1, 3)) + 1),
    "lower_triangle": (lambda m, n, k: [(m, m)], lambda x: np.tril(x).sum(1)),
    "steps": (lambda m, n, k: [(m + 2,)], _steps),
    "histogram": (lambda m, n, k: [(m, n)], lambda x: np.bincount(x.astype(int).ravel() + 4, minlength=8)),
}

CASES = [
    (matmul, "split i 6; split j 16; reorder j_o i_o k i_i j_i; cache_write C C local; reverse_compute_at C_local i_o;"
     "cache_read C B local; compute_at B_local j_o; parallel j_o; unroll i_i; vectorize j_i"),
    (matmul, "tile i j 4 8; fuse i_o j_o; parallel i_o_j_o_fused; reorder k i_i j_i; decompose_reduction C k"),
    (matmul, "fuse i j; split i_j_fused 7; reorder k i_j_fused_i; cache_write C 0 local;"
     "reverse_compute_at C_local i_j_fused_o; parallel i_j_fused_o"),
    (matmul, "fuse j k; split j_k_fused [3,None]"),
    (matmul, "split i [2,None,3]; split i_2 2; reorder i_0 k j i_2_o; cache_read C 0 local; compute_at A_local k"),
    (matmul, "split k 4; reorder k_o i j; rfactor k_o 0; reverse_compute_at C i"),
    (matmul, "split i 4; cache_read C A global; transform_layout C A_global lambda_a,b:(a//4,b,a%4);"
     "compute_at A_global i_o; storage_align A_global 0 1 8 1; set_scope A_global 0 local; prefetch C B k 2"),
    (matmul, "split i 4; reorder i_i i_o; cache_write C C local; reverse_compute_at C_local i_i; parallel i_i"),
    (matmul_acc, "split i 4; split j 8; reorder i_o j_o k i_i j_i; cache_read acc B local; compute_at B_local j_o;"
     "parallel i_o; vectorize j_i; unroll i_i"),
    (matmul_acc, "split k 4; rfactor k_i 2; vectorize k_i"),
    (matmul_acc, "fission acc i; reorder k j; reverse_compute_at C i"),
    (blur, "tile y z 4 8; compute_at rows z_o; parallel y_o; vectorize z_i"),
    (blur, "split y 8; compute_at rows y_i; store_at rows y_o; parallel y_o"),
    (blur, "compute_inline rows; fuse y z; parallel y_z_fused"),
    (blur, "reverse_compute_at out i"),
    (blur, "split y 4; compute_at rows y_o; cache_read rows x local; cache_write rows rows local; parallel y_o"),
    (chain, "merge j z; parallel i"),
    (chain, "split j 3; reverse_compute_inline out; stream t; vectorize j_i"),
    (chain, "transform_layout t t lambda_i,j:(j,i); compute_at t z"),
    (row_sums, "split j 8; rfactor j_i 1; vectorize j_i; parallel i"),
    (row_sums, "atomic out; parallel j"),
    (row_sums, "vectorize j"),
    (total, "fuse i j; split i_j_fused 16; rfactor i_j_fused_o 0; parallel i_j_fused_o"),
    (total, "reorder j i; rfactor j 0; parallel j"),
    (argmax, "split j [3,None]; rfactor j_o 0; parallel j_o; vectorize j_i"),
    (pool, "split i 4; reverse_compute_at out i_o; parallel i_o"),
    (pool, "split z 4; compute_at t z_o; unroll a; unroll b"),
    (lower_triangle, "reorder j i"),
    (lower_triangle, "split j 4; rfactor j_i 0"),
    (steps, "split i 4; cache_read b a local; compute_at a_local i_o; parallel i_o; split _t 2;"
     "cache_write a_1 a local"),
    (histogram, "split i [2,None]; rfactor i_o 0; parallel i_o"),
]  # fmt: skip


def scheduled(kernel, steps):
    sch = ks.Schedule(kernel)
    for step in steps.split(";"):
        name, *words = step.split()
        args = [word if word.isidentifier() else eval(word.replace("lambda_", "lambda ")) for word in words]
        getattr(sch, name)(*args)
        verify(sch.function)
        parsed = ks.parse(sch.script())
        assert parsed.script() == sch.script()
        assert parsed == sch.kernel
    return sch


@pytest.mark.parametrize(("kernel", "steps"), CASES, ids=[f"{k.__name__}-{n}" for n, (k, _) in enumerate(CASES)])
def test_schedule_keeps_the_result(kernel, steps, rng):
    compiled = scheduled(kernel, steps).build()
    shapes, reference = REFERENCES[kernel.__name__]
    for sizes in [(1, 1, 0), (5, 3, 2), (24, 32, 16), (37, 53, 19)]:
        inputs = [rng.integers(-4, 4, shape).astype(np.float32) for shape in shapes(*sizes)]
        expected = reference(*inputs)
        out = np.full_like(expected, 99)
        compiled(*inputs, out)
        np.testing.assert_array_equal(out, expected)


@ks.kernel
def weighted_mean(x: f32[M, N], v: f32[N, K], out: f32[M, K], norm: f32[M]):
    for i in range(M):
        top = -np.inf
        for j in range(N):
            top = max(top, x[i, j])
        norm[i] = 0.0
        for p in range(N):
            norm[i] += ks.exp(x[i, p] - top)
        for d in range(K):
            out[i, d] = 0.0
            for q in range(N):
                out[i, d] += ks.exp(x[i, q] - top) * v[q, d]


@pytest.mark.parametrize(
    "steps", ["online_reduce norm p", "split j 8; online_reduce top j_o; vectorize j_i; parallel i"]
)
def test_online_reduce_makes_one_pass(steps, rng):
    sch = scheduled(weighted_mean, steps)
    assert sch.get_loops("top")[1] == sch.get_loops("norm")[1] == sch.get_loops("out")[1]
    x, v = rng.normal(0, 5, (4, 21)).astype(np.float32), rng.random((21, 3), np.float32)
    x[1, :10] = x[2] = -np.inf
    out, norm = np.empty((4, 3), np.float32), np.empty(4, np.float32)
    sch.build()(x, v, out, norm)
    with np.errstate(invalid="ignore"):
        weights = np.exp(x - x.max(1, keepdims=True))
    np.testing.assert_allclose(norm, weights.sum(1), rtol=1e-5)
    np.testing.assert_allclose(out, weights @ v, rtol=1e-5)
