"""Vector code may compute in fewer bits than the source says, and must still give the source's values."""

import random

import numpy as np
import pytest

from codegen.fences import agrees, parse

LEAVES = ["int(a[i])", "int(b[i])", "int(c[i])", "int(f[i])", "int(a[i] > b[i])", "s", "3", "255", "-7", "40000"]
FORMS = [
    *(f"({{}} {op} {{}})" for op in ("+", "+", "-", "*", "//", "%", "&", "|", "^")),
    *("({} >> 3)", "({} << 5)", "({} // 9)", "({} % 10)", "(-{})", "(~{})", "abs({})", "min({}, {})", "max({}, {})"),
    *("max(-9, min({}, 300))", "({} if {} < {} else 1)", "int(ks.int8({} + int(a[i])))", "int(ks.float32({}) * 0.5)"),
]


def expression(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)
    form = rng.choice(FORMS)
    return form.format(*(expression(rng, rng.randrange(depth)) for _ in range(form.count("{}"))))


def extremes(rng, dtype):
    info = np.iinfo(dtype)
    return rng.choice(np.array([info.min, info.max, 0, 1, 100, info.max - 1], dtype), 150)


@pytest.mark.parametrize("seed", range(12))
def test_random_arithmetic(seed):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    outputs = "\n".join(
        f"        {name}[i] = int(a[i]) + {expression(rng, 3)}" for name in ("wide", "byte", "real") * 2
    )
    kernel = parse(f"""
def f(a: ks.uint8[N], b: ks.int8[N], c: ks.int16[N], f: ks.float32[N],
      wide: ks.int64[N], byte: ks.uint8[N], real: ks.float64[N]):
    for i in ks.vectorized(N):
        s = int(b[i])
        for _ in range({rng.choice(["2", "9", "200", "a[i] % 5"])}):
            s {rng.choice(["+=", "-=", "=", "*=", "|="])} {expression(rng, 2)}
{outputs}
""")
    floats = values.choice(np.array([np.nan, -1e30, 3e9, -2.5, 299.9, 70000], np.float32), 150)
    results = [np.zeros(150, dtype) for dtype in (np.int64, np.uint8, np.float64)]
    agrees(kernel, [[*(extremes(values, dtype) for dtype in (np.uint8, np.int8, np.int16)), floats, *results]])


def test_a_sum_of_pixels_takes_sixteen_bits():
    kernel = parse("""
def f(x: ks.uint8[N + 8], out: ks.uint8[N]):
    for i in ks.vectorized(N):
        total = 0
        for k in range(9):
            total += x[i + k]
        out[i] = total // 9
""")
    lowered = agrees(kernel, [[np.full(108, 255, np.uint8), np.zeros(100, np.uint8)]]).source("lowered")
    assert "uint16" in lowered and "int64" not in lowered


@pytest.mark.parametrize(("wide", "narrow"), [("int32", "uint8"), ("int64", "int32"), ("float32", "bfloat16")])
@pytest.mark.parametrize("value", ["x[i]", "{narrow}(x[i]) if i % 64 == 0 else y[i]"])
def test_a_narrowing_store_of_one_lane_writes_one_cell(wide, narrow, value):
    value = value.format(narrow=f"ks.{narrow}")
    agrees(parse(f"def f(x: ks.{wide}[65], y: ks.{narrow}[65]):\n for i in ks.vectorized(65): y[i] = {value}"), [{}])
