"""Loops in the spellings that people use get threads and vectors, and keep their results."""

import numpy as np
import pytest

import kscript as ks
from codegen.fences import agrees, parse

KINDS = {
    "time steps": """
def f(u: ks.float32[M + 1, N + 2]):
    for t, i in ks.grid(M, N):
        u[t + 1, i + 1] = u[t, i] - u[t, i + 2] + 1
""",
    "norms inside pairs": """
def f(x: ks.int32[M, 9], y: ks.int32[N, 9], out: ks.int32[M, N]):
    for i, j in ks.grid(M, N):
        dot, left, right = 0, 0, 0
        for k in range(9):
            dot += x[i, k] * y[j, k]
            left += x[i, k] * x[i, k]
            right += y[j, k] * y[j, k]
        right //= 2
        out[i, j] = dot * 4 - left - right
""",
    "a transpose of whole images": """
def f(x: ks.float32[M, 5, N], out: ks.float32[5, N, M]):
    for i, j, c in ks.grid(5, N, M):
        out[i, j, c] = x[c, i, j]
""",
    "sums by label": """
def f(x: ks.float32[M, N], labels: ks.int8[M], sums: ks.float32[9, N], counts: ks.int64[9]):
    for i in range(M):
        counts[labels[i]] += 1
        for j in range(N):
            sums[labels[i], j] += x[i, j]
""",
    "histograms of channels": """
def f(image: ks.uint8[M, N, 3], counts: ks.int64[3, 5]):
    for i, j, c in ks.grid(M, N, 3):
        counts[c, image[i, j, c]] += 1
""",
    "bins worked out": """
def f(x: ks.float64[N], counts: ks.int64[M + 1]):
    for i in range(N):
        place = int(x[i] * 3)
        if 0 <= place < M:
            counts[place] += 1
""",
    "all pairs": """
def f(points: ks.float64[N, 3], total: ks.float64[M + 1]):
    energy = 2.0
    for i in range(N):
        for j in range(i + 1, N):
            squared = 1.0
            for k in range(3):
                squared += (points[i, k] - points[j, k]) ** 2
            energy += squared * squared
    total[0] = energy
""",
    "sparse rows": """
def f(lengths: ks.uint8[M], x: ks.float32[5, N], out: ks.float32[M, N]):
    for i in range(M):
        out[i, :] = 0
        for e in range(lengths[i]):
            for j in range(N):
                out[i, j] += x[e, j]
""",
    "sizes that only the call relates": """
def f(A: ks.float32[M, N], B: ks.float32[M + 2, K], C: ks.float32[M, M]):
    for i, j in ks.grid(M, M):
        C[i, j] = 0.0
        for k in range(N):
            C[i, j] += A[i, k] * B[j, k]
""",
    "windows cut at the borders": """
def f(x: ks.float32[M, N], out: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        total = 0.0
        for y in range(max(i - 1, 0), min(i + 2, M)):
            for z in range(max(j - 3, 0), min(j + 1, N)):
                total += x[y, z]
        out[i, j] = total
""",
    "mirrored and clamped borders": """
def f(x: ks.float32[M, N + 3], out: ks.float32[M, N + 3]):
    rows = np.zeros_like(x)
    for i, j, k in ks.grid(M, N + 3, 5):
        z = abs(j + k - 2)
        if z > N + 2:
            z = 2 * N + 4 - z
        rows[i, j] += x[i, z] * k
    for i, j in ks.grid(M, N + 3):
        out[i, j] = 0.0
        for k in range(-2, 3):
            out[i, j] += rows[min(max(i + k, 0), M - 1), j]
""",
    "search with a limit": """
def f(x: ks.float32[M, N], out: ks.int32[M, N]):
    for i, j in ks.grid(M, N):
        value = x[i, j]
        for step in range(9):
            value = 2 * value + 1
            out[i, j] = step
            if value > 40:
                break
""",
    "heads side by side": """
def f(q: ks.float32[M, 3 * N], out: ks.float32[2, M, M]):
    for h, i, j in ks.grid(2, M, M):
        out[h, i, j] = 0.0
        for d in range(N):
            out[h, i, j] += q[i, h * N + d] * q[j, N + h * N + d]
""",
    "triangular product": """
def f(A: ks.float64[M, N], C: ks.float64[M, M]):
    for i in range(M):
        for j in range(i + 1):
            acc = 0.0
            for k in range(N):
                acc += A[i, k] * A[j, k]
            C[i, j] = acc
""",
}
SIZES = [{"M": rows, "N": columns, "K": columns} for rows, columns in ((0, 3), (1, 1), (3, 0), (9, 37), (70, 18))]


@pytest.mark.parametrize("name", KINDS)
def test_threads_and_vectors(name):
    sch = ks.auto_schedule(parse(KINDS[name]), sizes={"M": 4000, "N": 10**6})
    assert "ks.parallel" in sch.script()
    assert "ks.vectorized" in agrees(sch, SIZES).source("lowered")


MATMULS = {
    "scalar": "for i, j in ks.grid(M, N):\n  s = 0.0\n  for k in range(K):\n   s += A[i, k] * B[k, j]\n  C[i, j] = s",
    "in place": "for i, j in ks.grid(M, N):\n  C[i, j] = 0.0\n  for k in range(K):\n   C[i, j] += A[i, k] * B[k, j]",
    "sum outermost": "C[:] = 0\n for k, j, i in ks.grid(K, N, M):\n  C[i, j] = B[k, j] * A[i, k] + C[i, j]",
}


@pytest.mark.parametrize("spelling", MATMULS)
def test_any_spelling_of_a_product_gets_packed_register_tiles(spelling):
    kernel = parse(f"def f(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):\n {MATMULS[spelling]}")
    steps = str(ks.auto_schedule(kernel, sizes=dict.fromkeys("MNK", 1000)).trace)
    assert all(f".{step}(" in steps for step in ("cache_read", "transform_layout", "unroll", "vectorize", "parallel"))


def test_long_dot_products_are_not_packed():
    sch = ks.auto_schedule(parse(KINDS["sizes that only the call relates"]), sizes={"M": 9, "N": 900, "K": 900})
    assert "cache_read" not in str(sch.trace)
    agrees(sch, SIZES)


def test_short_rows_go_through_their_stages_in_groups():
    kernel = parse("""
def f(x: ks.float32[M, N], out: ks.float32[M, N]):
    for i in range(M):
        total = 0.0
        for j in range(N):
            total += x[i, j]
        half = total / 2
        for j in range(N):
            out[i, j] = x[i, j] - half
""")
    sch = ks.auto_schedule(kernel, sizes={"M": 9000, "N": 40})
    assert "fission" in str(sch.trace)
    agrees(sch, SIZES)


def test_a_loop_that_breaks_keeps_its_order():
    kernel = parse("""
def f(x: ks.float32[M, N], out: ks.float32[M, N]):
    for i in range(M):
        if x[i, 0] > 3:
            break
        for j in range(N):
            out[i, j] = x[i, j]
""")
    agrees(ks.auto_schedule(kernel), [{"M": 300, "N": 20}])


def test_short_rows_get_a_variant_of_their_own(rng):
    kernel = parse("""
def f(x: ks.float32[M, N], out: ks.float32[M]):
    for i in range(M):
        out[i] = 0.0
        for j in range(N):
            out[i] += x[i, j] * j
""")
    assert "ks.float32[M, 3]" in ks.auto_schedule(kernel, sizes={"M": 50_000, "N": 3}).script()
    for shape in ((50_000, 3), (50_000, 19), (5, 3), (50_000, 2), (50_000, 3)):
        x, out = rng.integers(0, 9, shape).astype(np.float32), np.empty(shape[0], np.float32)
        kernel(x, out)
        np.testing.assert_array_equal(out, x @ np.arange(shape[1]))


def test_a_long_sum_is_as_accurate_as_numpys():
    kernel = parse("def f(x: ks.float32[N]):\n total = 0.0\n for i in range(N):\n  total += x[i]\n return total")
    x = np.full(20_000_000, 0.1, np.float32)
    assert kernel(x) == pytest.approx(x.sum(dtype=np.float64), rel=2e-6)


def test_loops_marked_in_the_source_stay_as_marked():
    kernel = parse("""
def f(x: ks.float32[M, 4]):
    for i in range(M):
        for j in ks.unroll(4):
            x[i, j] += j
""")
    sch = ks.auto_schedule(kernel)
    assert "for j in ks.unroll(4)" in sch.script()
    agrees(sch, SIZES)
