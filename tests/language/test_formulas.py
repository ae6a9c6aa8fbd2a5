"""Kernels that `ks.te` builds from formulas."""

import math

import numpy as np
import pytest

import kscript as ks
from language.support import K, M, N, assert_same, run

te = ks.te
A, B = te.placeholder((M, K), "float32", "A"), te.placeholder((K, N), "float32", "B")
k = te.reduce_axis((0, K), "k")


def test_a_formula_gives_the_kernel_that_its_loops_would():
    @ks.kernel
    def matmul(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
        for i, j in ks.grid(M, N):
            C[i, j] = 0.0
            for k in range(K):
                C[i, j] += A[i, k] * B[k, j]

    C = te.compute((M, N), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), "C")
    assert te.create_kernel([A, B, C]) == matmul


def test_stages_reductions_and_scalars(rng):
    scale = te.scalar(float, "scale")
    top = te.compute(M, lambda i: te.max(A[i, k] * scale, axis=k), "top")
    raised = te.compute((M, K), lambda i, j: ks.exp(A[i, j] * scale - top[i]), "raised")
    out = te.compute((M, K), lambda i, j: raised[i, j] / te.sum(raised[i, k], axis=k), "out")
    a, result = rng.random((5, 9), np.float32), np.empty((5, 9), np.float32)
    run(te.create_kernel([A, scale, out]), a, 2.0, result, rtol=1e-5)
    assert_same(result, np.exp(2 * a) / np.exp(2 * a).sum(1, keepdims=True), rtol=1e-5)


def test_a_guarded_reduction_over_two_axes(rng):
    X = te.placeholder((M, N), "uint8", "X")
    r, c = te.reduce_axis((-1, 1), "r"), te.reduce_axis((0, N), "c")
    out = te.compute(M, lambda i: ks.if_then_else(i > 0, te.sum(X[i + r, N - 1 - c], axis=[r, c]), -1), "out")
    x, result = rng.integers(200, 256, (4, 5), np.uint8), np.empty(4, np.int64)
    run(te.create_kernel([X, out]), x, result)
    assert result.tolist() == [-1, *(x[:-1].sum(1) + x[1:].sum(1))]


def test_indices_and_bounds_from_data():
    starts, values = te.placeholder(M + 1, "int32", "starts"), te.placeholder(N, "int32", "values")

    def segment(i):
        at = te.reduce_axis((starts[i], starts[i + 1]), "at")
        return te.prod(values[values[at]], axis=at)

    kernel, out = te.create_kernel([starts, values, te.compute(M, segment, "out")]), np.empty(3, np.int32)
    run(kernel, np.int32([0, 2, 2, 4]), np.int32([2, -1, 3, 2]), out)
    assert out.tolist() == [6, 1, 6]
    with pytest.raises(IndexError):
        kernel(np.int32([0, 2, 2, 4]), np.int32([2, 9, 3, 2]), out)


def test_argmax_and_argmin_are_numpys():
    high, low = te.compute(M, lambda i: (te.argmax(A[i, k], k), te.argmin(A[i, k], k)), "index")
    a = np.float32([[1, 3, 3, 0], [-np.inf] * 4, [2, np.nan, 5, np.nan], [0, -1, 7, -1]])
    outputs = np.empty(4, np.int64), np.empty(4, np.int64)
    run(te.create_kernel([A, high, low]), a, *outputs)
    assert_same(outputs, (a.argmax(1), a.argmin(1)))


def test_numpy_functions_and_casts_work_on_formulas():
    out = te.compute((M, K), lambda i, j: ks.int8(np.maximum(np.float32(2) * A[i, -1], j)) // 2 == 1, "out")
    result = np.empty((2, 3), bool)
    run(te.create_kernel([A, out]), np.float32([[0, 0, 1], [0, 0, 0]]), result)
    assert result.tolist() == [[True, True, True], [False, False, True]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: te.compute(M, lambda i: A[i]), "rank 2"),
        (lambda: te.compute((M, K), lambda i: 0), "takes 2 indices"),
        (lambda: te.compute(M, lambda i: 1 if A[i, 0] > 0 else 0), "if_then_else"),
        (lambda: te.compute(M, lambda i: math.exp(A[i, 0])), "ks.exp"),
        (lambda: te.create_kernel([te.compute(M, lambda i: A[i, 0])]), "placeholder A"),
        (lambda: te.create_kernel([A, te.compute(M, lambda i: A[i, k])]), "axis k"),
        (lambda: te.create_kernel([A, A]), "twice"),
        (lambda: te.sum(A[0, k].astype("int8") * 3, k), "Cast its factors"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(ks.KernelError, match=message):
        build()
