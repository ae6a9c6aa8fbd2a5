"""Loops as people write them get the whole GPU at large sizes, by a schedule that is right at small ones too."""

import numpy as np
import pytest

import kscript as ks
from language.support import parse

LOOPS = {
    "stencil in time": """
    for step in range(2):
        for i in range(1, M - 1):
            for j in range(1, N - 1):
                y[i, j] = x[i - 1, j] + x[i, j + 1]
        for i in range(1, M - 1):
            for j in range(1, N - 1):
                x[i, j] = y[i, j] - 1
    """,
    "stencil with a residual": """
    for i in range(1, M - 1):
        for j in range(1, N - 1):
            y[i, j] = x[i - 1, j] + x[i, j + 1]
            out[0] = max(out[0], abs(y[i, j] - x[i, j]))
    """,
    "total of rows": """
    for i in range(M):
        total = 0.0
        for j in range(N):
            total += x[i, j]
        out[0] += total * total
    """,
    "few long rows": """
    for i in range(M):
        top = -np.inf
        for j in range(N):
            top = max(top, x[i, j])
        for j in range(N):
            y[i, j] = x[i, j] - top
    """,
    "computed bins": """
    for i, j in ks.grid(M, N):
        level = min(max(int(x[i, j]), 0), 3)
        out[level] += 1
    """,
    "every other cell": """
    for i in range(1, M - 1):
        for j in range(1 + i % 2, N - 1, 2):
            x[i, j] = x[i - 1, j] + x[i, j + 1]
    """,
    "long sums of products": """
    for i, j, k in ks.grid(M, M, N):
        square[i, j] += x[i, k] * y[j, k]
    """,
}
SIGNATURE = "def f(x: ks.float32[M, N], y: ks.float32[M, N], square: ks.float32[M, M], out: ks.float32[4]):"


@pytest.mark.parametrize("name", LOOPS)
def test_plain_loops_spread_over_blocks(name, target, rng):
    kernel = parse(SIGNATURE + LOOPS[name].rstrip())
    is_wide = name in ("few long rows", "long sums of products")
    sch = ks.auto_schedule(kernel, target, {"M": 16, "N": 1 << 20} if is_wide else {"M": 4096, "N": 4096})
    steps = str(sch.trace)
    assert "blockIdx.x" in steps and ("rfactor" in steps or not is_wide)
    built = sch.build(target)
    for rows, columns in ((5, 530), (1, 1)):
        shapes = (rows, columns), (rows, columns), (rows, rows), 4
        found = [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
        expected = [array.copy() for array in found]
        built(*found)
        kernel.py_func(*expected)
        np.testing.assert_equal(found, expected)
