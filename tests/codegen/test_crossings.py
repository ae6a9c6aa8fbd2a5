"""Vectors across rows that lie along memory, which are turned in squares."""

import numpy as np
import pytest

import kscript as ks
from codegen.fences import agrees, parse

HEADER = "def f(x: T[M, N + 1], y: T[M, N + 1], out: ks.int64[M]):\n    for i in range(M):"
ROWS = {
    "a recurrence": """
        total = T(1)
        for j in range(N):
            total = x[i, j + 1] - total
            y[i, j] = total
""",
    "stages that update in place": """
        top = T(0)
        for j in range(N):
            top = max(top, x[i, j])
        for k in range(1, N):
            y[i, k] += top
""",
    "the first of equal maxima": """
        best, at = T(2), -1
        for j in range(N):
            if x[i, j] > best:
                best, at = x[i, j], j
        out[i] = at
""",
    "maxima that are the least value": """
        best, at = T(LEAST), 1000
        for j in range(N):
            best, at = ks.greatest((best, at), (x[i, j] if x[i, j] > 3 else T(LEAST), j))
        out[i] = at
""",
    "beside stores that cannot be turned": """
        for j in range(N):
            if x[i, j] > 0:
                y[i, j] = 3
        for k in range(N):
            y[i, k + 1] = y[i, k] - x[i, k]
""",
}
SIZES = [{"M": m, "N": n} for m, n in ((16, 0), (3, 5), (16, 1), (32, 15), (16, 16), (37, 41))]


@pytest.mark.parametrize(
    ("machine", "dtype", "lanes"), [("host", ks.float32, 16), ("sse2", ks.float64, 4), ("avx512", ks.int16, 8)]
)
@pytest.mark.parametrize("name", ROWS)
def test_rows_in_lanes(like, name, machine, dtype, lanes):
    like(machine)
    sch = ks.Schedule(parse(HEADER + ROWS[name], T=dtype, LEAST=-32768 if dtype is ks.int16 else -np.inf))
    sch.vectorize(sch.split("i", lanes)[1])
    assert "_turned" in str(ks.lower(sch))
    agrees(sch, SIZES)


def test_a_plain_call_turns_short_rows(rng):
    kernel = parse(HEADER + ROWS["the first of equal maxima"], T=ks.float32)
    assert "_turned" in str(ks.lower(ks.auto_schedule(kernel, sizes={"M": 1000, "N": 10})))
    x, out = rng.integers(3, 6, (1000, 11)).astype(np.float32), np.empty(1000, np.int64)
    kernel(x, x, out)
    np.testing.assert_array_equal(out, x[:, :10].argmax(1))
