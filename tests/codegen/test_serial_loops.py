"""Loops that must run in order: searches that skip ahead, first steps, and extremes that carry a NaN."""

import numpy as np
import pytest

from codegen.fences import agrees, lengths, parse

LOOPS = {
    "the last of equal maxima": """
def f(x: ks.float32[N], out: ks.float32[3]):
    best, at = -9.0, -1
    for i in range(1, N):
        if x[i] * i >= best:
            best, at = x[i] * i, i
    out[0], out[1] = best, at
""",
    "the two greatest": """
def f(x: ks.int16[N], out: ks.int16[2]):
    for i in range(N):
        value = x[i] + x[N - 1 - i]
        if value > out[0]:
            out[0], out[1] = value, out[0]
        elif value > out[1]:
            out[1] = value
""",
    "a record that changes what follows": """
def f(x: ks.float64[N + 1], out: ks.float64[1]):
    for i in range(N):
        if x[i] > out[0]:
            out[0] = x[i] - 1
            x[i + 1] += 1
""",
    "a first step of its own": """
def f(x: ks.float32[N], out: ks.float32[N]):
    for i in range(N):
        if i == 0:
            out[i] = 7
        else:
            out[i] = x[i] - out[i - 1]
""",
}


@pytest.mark.parametrize("machine", ["host", "neon"])
@pytest.mark.parametrize("name", LOOPS)
def test_loop(like, name, machine):
    like(machine)
    agrees(parse(LOOPS[name]), lengths())


def test_a_running_extreme_keeps_a_nan():
    kernel = parse("""
def f(x: ks.float64[N], low: ks.float64[N], high: ks.float64[N]):
    least, most = np.inf, -np.inf
    for i in range(N):
        least, most = min(least, x[i]), max(x[i], most)
        low[i], high[i] = least, most
""")
    x = np.array([2, 1, 3, np.nan, 0, 9])
    low, high = np.empty((2, 6))
    kernel(x, low, high)
    np.testing.assert_array_equal([low, high], [np.minimum.accumulate(x), np.maximum.accumulate(x)])


def test_a_guarded_store_is_checked_only_where_its_test_was_not():
    kernel = parse("""
def f(x: ks.float32[N], y: ks.float32[M], out: ks.float32[K]):
    for i in range(N):
        if x[i] > y[i]:
            y[i] = out[i] = x[i]
""")
    x, y, out = np.float32([1, 0, 0]), np.float32([0, 0, 0]), np.float32([0])
    kernel(x, y, out)
    assert (y.tolist(), out.tolist()) == ([1, 0, 0], [1])
    with pytest.raises(IndexError, match="of y"):
        kernel(x, y[:2], out)
    with pytest.raises(IndexError, match="of out"):
        kernel(x + 5, y, out)
