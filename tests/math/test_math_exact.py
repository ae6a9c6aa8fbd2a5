"""Results that people compare with `==`."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kscript as ks
import math_accuracy as accuracy

(N,) = ks.sizes("N")
floats = pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)

LANDMARKS = {
    "exp": {0: 1, -math.inf: 0},
    "expm1": {-100: -1, -math.inf: -1},
    "log": {1: 0},
    "rsqrt": {1: 1, 4: 0.5},
    "sin": {math.pi / 2: 1},
    "cos": {0: 1, math.pi: -1},
    "asin": {1: math.pi / 2},
    "acos": {1: 0, 0: math.pi / 2, -1: math.pi},
    "atan": {1: math.pi / 4, math.inf: math.pi / 2},
    "cosh": {0: 1},
    "tanh": {20: 1, -math.inf: -1},
    "erf": {6: 1, -math.inf: -1},
    "sigmoid": {0: 0.5, 50: 1, math.inf: 1},
}


@floats
@pytest.mark.parametrize("name", LANDMARKS)
def test_landmarks(name, dtype):
    x, expected = np.array(list(LANDMARKS[name].items()), dtype).T.copy()
    assert_array_equal(accuracy.apply(name, x), expected)


@floats
@pytest.mark.parametrize("name", ["expm1", "log1p", "sin", "tan", "asin", "atan", "sinh", "tanh"])
def test_tiny_arguments_pass_through(name, dtype):
    x = np.array([1e-20, -3e-30, np.finfo(dtype).smallest_subnormal], dtype)
    assert_array_equal(accuracy.apply(name, x), x)


@floats
def test_atan2_on_axes_and_diagonals(dtype):
    y, x = (grid.ravel() for grid in np.meshgrid(*[np.array([0.0, -0.0, 3, -3, np.inf, -np.inf], dtype)] * 2))
    assert_array_equal(accuracy.apply("atan2", y, x), np.array(list(map(math.atan2, y, x)), dtype))


@floats
def test_powers_of_two(dtype):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(dtype.type(1), exponents)
    assert_array_equal(accuracy.apply("exp2", exponents.astype(dtype)), powers)
    assert_array_equal(accuracy.apply("pow", np.full_like(powers, 2), exponents.astype(dtype)), powers)
    assert_array_equal(accuracy.apply("log2", powers), exponents)


@floats
def test_log10_of_powers_of_ten(dtype):
    largest = int(-np.log10(np.finfo(dtype).smallest_normal))
    exponents = range(-largest, largest + 1)
    assert_array_equal(accuracy.apply("log10", np.array([float(f"1e{n}") for n in exponents], dtype)), exponents)


@floats
def test_powers_that_the_type_holds_are_exact(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(base, n, base**n) for base in range(-1000, 1000) for n in range(54) if abs(base**n) <= limit]
    cases += [(base / 8, n, float(Fraction(base, 8) ** n)) for base, n, _ in cases]
    cases += [(root * root, n / 2, root**n) for root in range(1, 100) for n in range(20) if root**n <= limit]
    x, y, expected = np.array(cases, dtype).T.copy()
    assert_array_equal(accuracy.apply("pow", x, y), expected)


def constant_power(exponent, dtype):
    @ks.kernel(auto=False)
    def power(x: ks.Buffer((N,), dtype), out: ks.Buffer((N,), dtype)):
        for i in ks.vectorized(N):
            out[i] = ks.pow(x[i], exponent)

    return power


@floats
@pytest.mark.parametrize("exponent", [2, 3, 4, -1, 0.5, -0.5, 0, 2.5])
def test_a_constant_exponent_gives_the_same_bits_as_a_variable_one(exponent, dtype):
    drawn = accuracy.random_values(np.random.default_rng(0), dtype, 4000)
    x = np.concatenate([drawn, np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype)])
    out = np.empty_like(x)
    constant_power(exponent, dtype)(x, out)
    assert_array_equal(out, accuracy.apply("pow", x, np.full_like(x, exponent)))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint64", "int64"])
def test_integer_powers_wrap_like_numpy(dtype):
    rng, highest = np.random.default_rng(0), np.iinfo(dtype).max
    x = np.concatenate([np.arange(-10, 10).repeat(100).astype(dtype), rng.integers(0, highest, 2000, dtype)])
    y = rng.integers(0, highest, len(x), dtype) >> rng.integers(0, 8 * x.itemsize, len(x), dtype)
    assert_array_equal(accuracy.apply("pow", x, y), x**y)
    out = np.empty_like(x)
    for exponent in (0, 13):
        constant_power(exponent, dtype)(x, out)
        assert_array_equal(out, x**exponent)


def test_a_negative_integer_exponent_truncates():
    x = np.array([1, -1, -1, 2, -3, 0], np.int64)
    y = np.array([-5, -5, -(2**63), -1, -2, -1], np.int64)
    assert accuracy.apply("pow", x, y).tolist() == [1, -1, 1, 0, 0, 0]
