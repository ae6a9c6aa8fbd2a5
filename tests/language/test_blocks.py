"""Explicit blocks, and the spellings that a schedule leaves."""

import numpy as np
import pytest

import kscript as ks
from language.support import K, M, N, assert_round_trips, assert_same, parse, refusal, run


@ks.kernel
def plain(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]


@ks.kernel
def explicit(A: ks.Buffer((M, K), "float32"), B: ks.Buffer((K, N), "float32"), C: ks.Buffer((M, N), "float32")):
    for i, j, k in ks.grid(M, N, K):
        with ks.block("C"):
            vi, vj, vk = ks.axis.remap("SSR", [i, j, k])
            ks.reads(A[vi, vk], B[vk, 0:N])
            ks.writes(C[vi, vj])
            with ks.init():
                C[vi, vj] = ks.float32(0)
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]


def test_both_forms_give_one_kernel():
    assert plain == explicit


@pytest.mark.parametrize("depth", [0, 5])
def test_an_init_runs_even_when_the_range_is_empty(rng, depth):
    A, B = (np.float32(rng.integers(-4, 4, shape)) for shape in ((3, depth), (depth, 4)))
    C = np.full((3, 4), np.nan, np.float32)
    run(explicit, A, B, C)
    np.testing.assert_array_equal(C, A @ B)


def test_a_false_declaration_is_an_error():
    error = refusal("""
    def f(t: ks.float32[9], out: ks.float32[8]):
        for i in range(8):
            with ks.block("out"):
                ks.reads(t[i])
                out[i] = t[i] + t[i + 1]
    """)
    assert "t[i + 1]" in str(error)


def test_scheduled_spellings(rng):
    kernel = parse("""
    @ks.kernel(auto=False)
    def f(A: ks.int32[M, N], counts: ks.int32[4], best: ks.int32[M], at: ks.int64[M]):
        t = ks.alloc_buffer((M, N), "int32", align=((0, 16, 8),))
        for fused in ks.parallel(M * ((N + 3) // 4)):
            for i, jo in ks.unravel(fused, M, (N + 3) // 4):
                for ji in ks.vectorized(4):
                    with ks.block("t", streaming=True):
                        vi = ks.axis.spatial(M, i)
                        vj = ks.axis.spatial(N, jo * 4 + ji)
                        ks.where(jo * 4 + ji < N)
                        t[vi, vj] = A[vi, vj] * 3
        for i in ks.parallel(M):
            for j in range(N):
                with ks.block("counts"):
                    vi, vj = ks.axis.remap("RR", [i, j])
                    ks.atomic()
                    counts[ks.checked(t[vi, vj] % 4, 4)] += 1
        for i, j in ks.grid(M, N):
            with ks.block("best"):
                vi, vj = ks.axis.remap("SR", [i, j])
                with ks.init():
                    best[vi] = -1
                    at[vi] = 0
                best[vi], at[vi] = ks.greatest((best[vi], at[vi]), (t[vi, vj], vj))
    """)
    A = rng.integers(0, 9, (6, 7), np.int32)
    counts, best, at = np.zeros(4, np.int32), np.empty(6, np.int32), np.empty(6, np.int64)
    run(kernel, A, counts, best, at)
    assert_same((counts, best, at), (np.int32(np.bincount(A.ravel() * 3 % 4, minlength=4)), 3 * A.max(1), A.argmax(1)))


@pytest.mark.parametrize(
    "text",
    [
        "def f(range: float, np: ks.float32[N]):\n    for i in ks.grid(N):\n        np[i] = range + math.inf",
        "def f(ks: np.int8, N: int, int: np.float32):\n    return ks + N, int",
        "def größe(längen: ks.float32[N]):\n    assert N > 1, 'a \"quoted\"\\n é'\n    längen[-1] = -0.0",
        "def f(x: ks.float32[()], y: ks.bfloat16 = 0.1, *, z: bool = True):\n    x[()] = (y if z else 1e-40) ** 3",
        "def f(x: ks.uint64[N]):\n    x[0] = x[1] & 0xFFFFFFFFFFFFFFFF if -(-N) - (N - 1) else ks.uint64(1) + 2",
        "def f(x: ks.float64[N]):\n    x[0] = np.rint(x[1]) - np.copysign(2, ks.exp(ks.float32(1)))\n    return x[0],",
        "def f():\n    pass",
    ],
)
def test_awkward_kernels_print_and_parse_back(text):
    assert_round_trips(parse(text))


def test_equality_sees_through_names_but_not_through_values():
    text = "def f(x: ks.float32[N]):\n    for {0} in range(N):\n        x[{0}] = {1}"
    assert parse(text.format("i", "0.0")) == parse(text.format("j", "0"))
    assert parse(text.format("i", "0.0")) != parse(text.format("i", "-0.0"))
