"""Operators and casts have numpy's types and values."""

import itertools
import operator

import numpy as np
import pytest

import kscript as ks
from kscript.ir.dtypes import DTYPES
from kscript.ir.promotion import promote
from language.support import assert_round_trips, assert_same, parse, refusal, run

INT64_MIN, INT64_MAX = np.iinfo(np.int64).min, np.iinfo(np.int64).max
NAN, INF = float("nan"), float("inf")
OPERATORS = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod, "&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift,
    ">>": operator.rshift, "<": operator.lt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne,
}  # fmt: skip


def edge_values(name):
    dtype = DTYPES[name].numpy
    if name == "bool":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([n for n in (low, low + 1, -7, -1, 0, 1, 2, 7, 63, 64, high - 1, high) if n >= low], dtype)
    return np.array([-INF, -7.5, -1, -0.0, 0, 1e-7, 0.1, 1, 3, 2048, 60000, INF, NAN]).astype(dtype)


def test_promotion_is_numpys():
    for first, second in itertools.product(DTYPES.values(), repeat=2):
        assert promote(first, second).numpy == np.add.resolve_dtypes((first.numpy, second.numpy, None))[2]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        *((name, name) for name in ("bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64")),
        *[("int8", "uint8"), ("int64", "uint64"), ("int32", "float32"), ("bool", "uint32"), ("int16", "float16")],
    ],
)
def test_operators_on_edge_values(left, right):
    a, b = (grid.ravel() for grid in np.meshgrid(edge_values(left), edge_values(right)))
    expected = {}
    with np.errstate(all="ignore"):
        for symbol, apply in OPERATORS.items():
            if not (symbol == "-" and left == right == "bool") and (
                symbol in "+-*//%<>===!=" or (a[:0] + b[:0]).dtype.kind != "f"
            ):
                expected[symbol] = apply(a, b)
    made = "".join(f"    r{n} = np.empty(N, '{result.dtype}')\n" for n, result in enumerate(expected.values()))
    computed = "".join(f"        r{n}[i] = a[i] {symbol} b[i]\n" for n, symbol in enumerate(expected))
    kernel = parse(
        f"def f(a: ks.Buffer(N, '{left}'), b: ks.Buffer(N, '{right}')):\n{made}    for i in range(N):\n{computed}"
        f"    return {', '.join(f'r{n}' for n in range(len(expected)))}"
    )
    assert_same(kernel(a, b), tuple(expected.values()))
    assert_round_trips(kernel)


@pytest.mark.parametrize(
    ("formula", "args", "expected"),
    [
        ("x // y", (np.int64(7), np.int64(0)), np.int64(0)),
        ("x // y", (np.int64(INT64_MIN), np.int64(-1)), np.int64(INT64_MIN)),
        ("x // 2, 7 % y", (np.int32(-7), np.int32(-2)), (np.int32(-4), np.int32(-1))),
        ("x // 0.1", (1.0,), 9.0),
        ("x << 64", (np.int64(1),), np.int64(0)),
        ("(x * 4) // 4", (np.int64(2**62),), np.int64(0)),
        ("x + 1 > x", (np.int64(INT64_MAX),), np.False_),
        ("(x + 1e8) - 1e8", (np.float32(1),), np.float32(0)),
        ("x - x", (np.float32(INF),), np.float32(NAN)),
        ("max(x, y), max(y, x), min(x, y), np.minimum(y, x)", (NAN, 1.0), (NAN,) * 4),
        ("x + y", (np.int8(-100), np.uint8(1)), np.int16(-99)),
        ("x + y", (np.int32(16777217), np.float32(0)), np.float64(16777217)),
        ("(x + y) // 2", (np.uint8(200), np.uint8(100)), np.uint8(22)),
        ("x + y", (np.True_, np.True_), np.True_),
        ("x + y", (True, True), 2),
        ("(x + 1) - 2048", (np.float16(2048),), np.float16(0)),
        ("int(bool(x)), int(bool(y))", (np.int64(-1), np.int64(256)), (1, 1)),
        ("int(bool(x)), int(bool(y))", (NAN, 0.5), (1, 1)),
        ("x * 0.5, x * y", (np.float32(3), 0.1), (np.float32(1.5), np.float32(3) * 0.1)),
        ("ks.int8(x), ks.uint8(-x), ks.int32(y)", (1e9, NAN), (np.int8(127), np.uint8(0), np.int32(0))),
        ("round(x), int(-x), math.floor(-x), math.ceil(x)", (np.float32(2.5),), (2, -2, -3, 3)),
        ("ks.sqrt(x), math.sqrt(y)", (np.int8(4), 9), (np.float64(2), 3.0)),
        ("x ** 2, x ** 5, y ** -1", (np.int8(5), 4.0), (np.int8(25), np.int8(53), 0.25)),
        ("0 < x <= y < 9, x and y, x or y, not x", (3, 4), (True, 4, 3, False)),
        ("x < 300, x == -1", (np.uint8(255),), (np.True_, np.False_)),
        ("-x, abs(x), ~x", (np.int8(-128),), (np.int8(-128), np.int8(-128), np.int8(127))),
        ("x in (1, 2, 5), divmod(x, 3)[1], (10, 20, 30)[x - 4]", (5,), (True, 2, 20)),
        ("ks.cast(x, 'float16'), x.astype(np.int8)", (np.float32(2.5),), (np.float16(2.5), np.int8(2))),
    ],
)
def test_formula(formula, args, expected):
    kinds = [type(arg).__name__ if type(arg) in (int, float, bool) else f"np.{type(arg).__name__}" for arg in args]
    params = ", ".join(f"{name}: {kind}" for name, kind in zip("xy", kinds, strict=False))
    assert_same(run(parse(f"def f({params}):\n    return {formula}"), *args), expected)


def test_a_weak_total_takes_the_type_of_its_terms():
    text = """
    def total(x: kind[N]):
        acc = start
        for i in range(N):
            acc += x[i]
        return acc
    """
    assert_same(run(parse(text, kind=ks.float32, start=0.0), np.ones(9, np.float32)), np.float32(9))
    assert_same(run(parse(text, kind=ks.uint8, start=0), np.full(1000, 200, np.uint8)), np.int64(200_000))


def test_a_narrow_product_needs_a_cast_before_it_is_summed():
    text = """
    def dot(a: ks.int8[N], b: ks.int8[N], out: ks.int32[1]):
        for i in range(N):
            out[0] += {}
    """
    assert "ks.int32(a[i]) * b[i]" in refusal(text.format("a[i] * b[i]")).hint
    out, hundreds = np.zeros(1, np.int32), np.full(50, 100, np.int8)
    run(parse(text.format("ks.int32(a[i]) * b[i]")), hundreds, hundreds, out)
    assert out[0] == 500_000


def test_lazy_operators_do_not_evaluate_the_other_side():
    kernel = parse("""
    def padded(x: ks.float32[N], at: ks.int64[M], out: ks.float32[M, 3]):
        for i in range(M):
            out[i, 0] = x[at[i]] if at[i] < N else -1
            out[i, 1] = ks.if_then_else(at[i] >= N, -1, x[at[i]])
            out[i, 2] = at[i] < N and x[at[i]] > 0
    """)
    out = np.empty((3, 3), np.float32)
    run(kernel, np.float32([5, 6]), np.array([1, 10**12, -2]), out)
    assert out.tolist() == [[6, 6, 1], [-1, -1, 0], [5, 5, 1]]


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "uint64"])
def test_a_limit_need_not_fit_the_type_that_it_bounds(dtype):
    kernel = parse("def f(x, low, high):\n    for i in range(len(x)):\n        x[i] = max(low, min(x[i], high))")
    x = np.arange(40, dtype=dtype)
    run(kernel, x, -(2**40), 2**40)
    assert x.tolist() == list(range(40))
