"""`py_func` against values that were worked out by hand."""

import math
import traceback

import numpy as np
import pytest

import kscript as ks

M, N = ks.sizes("M N")
NAN, INF = math.nan, math.inf


def value_of(expression, **scalars):
    def annotation(value):
        return type(value).__name__ if type(value) in (int, float, bool) else f"ks.{type(value).__name__}"

    parameters = ", ".join(f"{name}: {annotation(value)}" for name, value in scalars.items()).replace(
        "ks.bool", "ks.bool_"
    )
    return ks.parse(f"def f({parameters}):\n    return {expression}").py_func(**scalars)


@pytest.mark.parametrize(
    ("expression", "x", "y", "expected"),
    [
        ("x // y", 7, 0, 0),
        ("x % y", np.int32(7), np.int32(0), np.int32(0)),
        ("x // y", np.int32(-(2**31)), np.int32(-1), np.int32(-(2**31))),
        ("x // y", -7, 2, -4),
        ("x % y", 7, -2, -1),
        ("x // y", 1.0, 0.1, 9.0),
        ("x / y", 1, 0, INF),
        ("x << y", 1, 64, 0),
        ("x >> y", -8, -1, -1),
        ("x * 4 // y", 2**62, 4, 0),
        ("x + y > x", 2**63 - 1, 1, False),
        ("x & (1 << 64) - 1", np.uint64(2**64 - 2), 0, np.uint64(2**64 - 2)),
        ("x + y - y", np.float32(1), 1e8, np.float32(0)),
        ("x * y", np.float32(3), 0.1, np.float32(3) * np.float32(0.1)),
        ("max(x, y)", 1.0, NAN, NAN),
        ("min(x, y)", np.uint8(200), 1000, np.uint8(200)),
        ("x + y", np.int8(-100), np.uint8(1), np.int16(-99)),
        ("x + y", np.int32(16777217), np.float32(0), np.float64(16777217)),
        ("(x + y) // 2", np.uint8(200), 100, np.uint8(22)),
        ("x + y", np.uint8(1), 256 + 3, np.uint8(4)),
        ("x + y", np.True_, np.True_, np.True_),
        ("x + y", True, True, 2),
        ("x < y", np.int64(-1), np.uint64(1), np.True_),
        ("x + 1 - y", np.float16(2048), 2048, np.float16(0)),
        ("ks.bfloat16(x) + y", 256, 1.0, ks.bfloat16(256)),
        ("int(x) + y", NAN, 0, 0),
        ("ks.int8(x) + y", 1e9, 0, np.int8(127)),
        ("np.uint8(x) + y", -3.5, 0, np.uint8(0)),
        ("round(x) + math.floor(y)", np.float32(2.5), -0.5, 1),
        ("math.sqrt(x) + y", -1.0, 0, NAN),
        ("np.sqrt(x) + y", np.int8(4), 0, np.float64(2)),
        ("x ** -1 + y", 4, 0, 0.25),
        ("x if y else 0.1", np.float32(1), False, np.float32(0.1)),
        ("ks.if_then_else(y, x, 0) - 1", np.uint8(5), False, np.uint8(255)),
        ("0 < x <= y", 2, np.int8(2), np.True_),
        ("x.astype(ks.int8) + x.dtype(y)", np.float32(2.7), 1, np.float32(3)),
    ],
)
def test_expression(expression, x, y, expected):
    got = value_of(expression, x=x, y=y)
    assert type(got) is type(expected)
    np.testing.assert_equal(got, expected)


def test_a_total_has_its_type_even_over_no_terms():
    @ks.kernel
    def totals(x: ks.float32[N], narrow: ks.uint8[M]):
        acc, count = 0.0, 0
        for i in range(N):
            acc += x[i]
        for i in range(M):
            count = count + narrow[i]
        return acc, count

    acc, count = totals.py_func(np.zeros(0, np.float32), np.full(3, 200, np.uint8))
    assert (type(acc), acc, type(count), count) == (np.float32, 0, np.int64, 600)


def test_stores_and_annotated_locals_cast():
    @ks.kernel
    def casts(x: ks.float64[3], out: ks.int8[3], total: ks.Buffer((), "int8")):
        out[0], out[1] = x[0], x[1]
        narrow: ks.float16 = 0.0
        narrow = x[2]
        out[-1] = narrow - 2048
        total += x[0]

    out, total = np.zeros(3, np.int8), np.array(-5, np.int8)
    casts.py_func(np.array([1e9, NAN, 2049]), out, total)
    assert (out.tolist(), total) == ([127, 0, 0], 127)


def test_only_literals_and_data_count_from_the_end():
    @ks.kernel
    def pick(x: ks.int32[N], at: ks.int8[1], shift: int):
        return x[-1], x[at[0]], x[N - shift]

    x, at = np.arange(4, dtype=np.int32), np.array([-2], np.int8)
    assert pick.py_func(x, at, 4) == (3, 2, 0)
    with pytest.raises(IndexError):
        pick.py_func(x, at, 5)


def test_helpers_kernels_sizes_and_defaults():
    @ks.inline
    def scaled(value, by=2):
        return value * by // N

    @ks.kernel
    def fill(row: ks.int32[M + 1], step: int = 3):
        for j in range(M):
            row[j] = j * step

    @ks.kernel
    def outer(x: ks.int32[N, 2 * M], *, bias: ks.int32 = 1):
        result = np.full(N, 1e20, ks.int8)
        for i in range(N):
            fill(x[i])
            x[i, 2 * M - 1] = scaled(x[i, 2], by=5) + bias
        return result

    x = np.zeros((2, 4), np.int32)
    assert outer.py_func(x).tolist() == [127, 127]
    assert x.tolist() == [[0, 3, 6, 16]] * 2
    with pytest.raises(ValueError, match="x must have the size"):
        outer.py_func(np.zeros((2, 3), np.int32))
    with pytest.raises(TypeError, match="x must be an array of int32"):
        outer.py_func(np.zeros((2, 4)))


def test_a_traceback_has_the_line_and_the_locals():
    @ks.kernel
    def gather(x: ks.float32[N], at: ks.int64[M], out: ks.float32[M]):
        for i in range(M):
            out[i] = x[at[i]]

    with pytest.raises(IndexError) as caught:
        gather.py_func(np.zeros(2, np.float32), np.array([0, 1, 2]), np.zeros(3, np.float32))
    frame, line = list(traceback.walk_tb(caught.tb))[-1]
    assert traceback.extract_tb(caught.tb)[-1].line == "out[i] = x[at[i]]"
    assert (frame.f_code.co_filename, frame.f_locals["i"], frame.f_locals["M"]) == (__file__, 2, 3)
    assert line == gather.source.first_line + 3


def test_the_message_of_an_assert_is_not_run():
    kernel = ks.parse("def f(n: int):\n    assert n > 0, 1 / 0")
    with pytest.raises(AssertionError, match="1 / 0"):
        kernel.py_func(0)


ROW_SUM = """
M, N = ks.sizes("M N")
def row_sum(x: ks.int32[M, N], out: ks.int32[M]):
    {loops}
            with ks.block("out"):
                {axes}
                with ks.init():
                    out[vi] = 5
                out[vi] += x[vi, vk]
"""
REMAP = 'vi, vk = ks.axis.remap("SR", [i, k])'


@pytest.mark.parametrize("columns", [0, 1, 5])
@pytest.mark.parametrize(
    ("loops", "axes"),
    [
        ("for i, k in ks.grid(M, N):", REMAP),
        ("for k, i in ks.grid(N, M):", REMAP),
        ("for i, k in ks.grid(M, N):", "vi, vk = i, k"),
        ("for f in range(M * N):\n        for i, k in ks.unravel(f, M, N):", REMAP),
        ("for a, b in ks.grid((M * N + 3) // 4, 4):\n        for k, i in ks.unravel(a * 4 + b, N, M):", REMAP),
        (
            "for ko, io, ki, ii in ks.grid((N + 1) // 2, (M + 1) // 2, 2, 2):",
            "vi = ks.axis.spatial(M, io * 2 + ii); vk = ks.axis.reduce(N, ko * 2 + ki); "
            "ks.where(io * 2 + ii < M and ko * 2 + ki < N)",
        ),
    ],
)
def test_an_init_runs_once_before_its_reduction(loops, axes, columns):
    x, out = np.arange(3 * columns, dtype=np.int32).reshape(3, columns), np.full(3, -1, np.int32)
    ks.parse(ROW_SUM.format(loops=loops, axes=axes)).py_func(x, out)
    np.testing.assert_array_equal(out, x.sum(axis=1) + 5)


def test_an_init_runs_at_the_first_step_where_one_loop_also_picks_the_cell():
    axes = "vi = ks.axis.spatial(M, f // N); vk = ks.axis.reduce(N, f % N)"
    x, out = np.arange(12, dtype=np.int32).reshape(3, 4), np.full(3, -1, np.int32)
    ks.parse(ROW_SUM.format(loops="for f in range(M * N):", axes=axes)).py_func(x, out)
    np.testing.assert_array_equal(out, x.sum(axis=1) + 5)
