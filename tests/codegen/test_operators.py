"""Every operator and cast on every type, one lane at a time and many, against numpy on edge values."""

import numpy as np
import pytest

import kscript as ks
from codegen.fences import parse
from kscript.ir.dtypes import DTYPES
from kscript.ir.scalars import convert

_ANY = ["x < y", "x <= y", "x == y", "x != y", "np.minimum(x, y)", "np.maximum(x, y)", "x + y", "x * y"]
_NUMBERS = [*_ANY, "x - y", "-x", "abs(x)", "x // y", "x % y", "x // 3", "x % 4"]
_BITS = ["x & y", "x | y", "x ^ y", "~x"]
_FORMULAS = {
    "bool": _ANY + _BITS,
    "int": [*_NUMBERS, *_BITS, "x << y", "x >> y"],
    "uint": [*_NUMBERS, *_BITS, "x << y", "x >> y"],
    "float": [
        *_NUMBERS,
        "x / y",
        "np.sqrt(x)",
        "np.floor(x)",
        "np.ceil(x)",
        "np.trunc(x)",
        "np.isnan(x)",
        "np.isinf(x)",
    ],
}


def edge_values(dtype):
    if dtype.is_float:
        sizes = [0.0, 0.1, 0.5, 1.0, 2.5, 7.0, 255.5, 65519.0, 2.0**31, 2.0**63, 1e30, 6e-8, 1e-40, 5e-324, np.inf]
        with np.errstate(all="ignore"):
            return np.array([*sizes, *(-size for size in sizes), np.nan]).astype(dtype.numpy)
    numbers = {0, 1, 2, 3, 7, -1, -2, -7, 2049, 16777217, dtype.bits - 1, dtype.bits, dtype.lowest, dtype.highest}
    return np.array(sorted(number for number in numbers if dtype.lowest <= number <= dtype.highest), dtype.numpy)


def results(formulas, expected, x, y):
    """Each formula's values from a vectorized loop, then from a loop that cannot be vectorized."""
    names = [f"out{number}" for number in range(len(formulas))]
    types = [each.dtype.name.replace("bool", "bool_") for each in (x, *expected)]
    outputs = ", ".join(f"{name}: ks.{kind}[2, N]" for name, kind in zip(names, types[1:], strict=True))

    def body(row):
        return "".join(f"        {name}[{row}, i] = {formula}\n" for name, formula in zip(names, formulas, strict=True))

    kernel = parse(
        f"def operators(xs: ks.{types[0]}[N], ys: ks.{types[0]}[N], {outputs}):\n"
        f"    for i in ks.vectorized(N):\n        x, y = xs[i], ys[i]\n{body(0)}"
        f"    for i in range(N):\n        if i == N:\n            break\n        x, y = xs[i], ys[i]\n{body(1)}"
    )
    arrays = [np.zeros((2, len(x)), each.dtype) for each in expected]
    ks.Schedule(kernel).build()(x, y, *arrays)
    return arrays


def check_operators(dtype):
    x, y = (each.ravel() for each in np.meshgrid(*[edge_values(dtype)] * 2))
    formulas = [*_FORMULAS[dtype.kind], *(f"ks.cast(x, {name!r})" for name in DTYPES)]
    with np.errstate(all="ignore"):
        expected = [eval(formula, {"np": np, "x": x, "y": y}) for formula in _FORMULAS[dtype.kind]]
    expected = [each if each.dtype == bool else each.astype(x.dtype) for each in expected]
    expected += [np.array([convert(value, other) for value in x], other.numpy) for other in DTYPES.values()]
    for formula, found, wanted in zip(formulas, results(formulas, expected, x, y), expected, strict=True):
        if wanted.dtype.kind in "fV":
            found, wanted = found.astype(np.float64), wanted.astype(np.float64)
            signed = ~np.isnan(wanted) & ("imum" not in formula)  # numpy's choice between 0 and -0 varies
            assert (np.signbit(found) == np.signbit(wanted))[:, signed].all(), formula
        np.testing.assert_array_equal(found, [wanted, wanted], formula)


@pytest.mark.parametrize("name", DTYPES)
def test_operators_and_casts(name):
    check_operators(DTYPES[name])


@pytest.mark.parametrize(
    ("machine", "name"),
    [
        ("avx512", "float64"),
        ("avx512", "int8"),
        ("sse2", "float16"),
        ("sse2", "uint64"),
        ("neon", "bfloat16"),
        ("neon", "int32"),
    ],
)
def test_operators_and_casts_for_other_machines(like, machine, name):
    like(machine)
    check_operators(DTYPES[name])
