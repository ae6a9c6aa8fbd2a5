import numpy as np
import pytest

import kscript as ks
import math_accuracy as accuracy
from kscript.ir.intrinsics import MATH

FLOATS = [np.dtype("float32"), np.dtype("float64")]
ULP_LIMIT = 4
# The numbers of each type that lie closest to a multiple of pi / 2.
HARDEST_ANGLES = {"float32": 16367173 * 2.0**72, "float64": 6381956970095103 * 2.0**797}


def edge_values(dtype):
    """Special values, and the neighbours of each point where some function overflows, underflows or saturates."""
    info = np.finfo(dtype)
    exponents = np.array([info.maxexp, info.maxexp + 1, info.maxexp - 3, -info.minexp, info.nmant - info.minexp + 1])
    points = [0, 0.5, 1, 1.5, 2, 3, 4, 7, 2**17, 2**40, 2.0**info.nmant, np.inf, np.nan, HARDEST_ANGLES[dtype.name]]
    points += [info.max, info.smallest_normal, info.smallest_subnormal, *exponents, *(exponents * np.log(2))]
    centres = np.array(points, dtype)
    with np.errstate(all="ignore"):
        sizes = np.concatenate([centres, np.nextafter(centres, 0), np.nextafter(centres, np.inf)])
    return np.concatenate([sizes, -sizes])


def arguments(name, dtype):
    if dtype == np.float64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("the reference needs a long double that is wider than float64")
    drawn = accuracy.random_arguments(name, np.random.default_rng(3), dtype, 4000 if name == "erf" else 24000)
    edges = np.meshgrid(*[edge_values(dtype)] * len(drawn))
    return [np.concatenate([edge.ravel(), values]) for edge, values in zip(edges, drawn, strict=True)]


def assert_accurate(name, arrays, found):
    true = accuracy.reference(name, *arrays)
    errors = accuracy.ulp_errors(found, true)
    worst = errors.argmax()
    point = [array[worst] for array in arrays]
    assert errors[worst] <= ULP_LIMIT, f"{name}{point} is {found[worst]!r}, not {true[worst]!r}"
    exact = (true == 0) | np.isinf(true)
    np.testing.assert_array_equal(found[exact], true[exact])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", MATH)
def test_vectors_are_accurate_and_scalars_give_the_same_bits(name, dtype):
    arrays = arguments(name, dtype)
    found = accuracy.apply(name, *arrays)
    assert_accurate(name, arrays, found)
    scalars = accuracy.compile_function(name, dtype, loop="range")(*arrays)
    np.testing.assert_array_equal(scalars, found)
    np.testing.assert_array_equal(np.signbit(scalars[found == 0]), np.signbit(found[found == 0]))


@pytest.mark.skipif(not ks.Target("cpu").is_x86, reason="runs baseline x86-64 code")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["exp", "log10", "tanh", "erf", "tan", "pow"])
def test_accuracy_does_not_need_fused_multiply_add(name, dtype):
    arrays = arguments(name, dtype)
    function = accuracy.compile_function(name, dtype, target=ks.Target("cpu", cpu="x86-64"))
    assert_accurate(name, arrays, function(*arrays))


@pytest.mark.parametrize("name", ["exp", "log1p", "sin", "pow"])
def test_fastmath_does_not_rearrange_the_functions(name):
    arrays = arguments(name, FLOATS[0])
    assert_accurate(name, arrays, accuracy.compile_function(name, FLOATS[0], fastmath=True)(*arrays))


@pytest.mark.parametrize("type_name", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sin", "pow"])
def test_every_16_bit_value_is_within_one_step(name, type_name):
    dtype = getattr(pytest.importorskip("ml_dtypes") if type_name == "bfloat16" else np, type_name)
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    arrays = [x, np.random.default_rng(0).permutation(x)][: MATH[name]]
    with np.errstate(all="ignore"):
        rounded = accuracy.reference(name, *arrays).astype(dtype)
        found = accuracy.apply(name, *arrays)
        defined = ~np.isnan(rounded)
        np.testing.assert_array_equal(np.isnan(found), ~defined)
    steps = found.view(np.uint16).astype(int) - rounded.view(np.uint16)
    assert np.abs(steps[defined]).max() <= 1


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "sigmoid"])
def test_bounded_functions_never_pass_one(name, dtype):
    assert np.abs(accuracy.apply(name, np.linspace(-40, 40, 1_000_001, dtype=dtype))).max() <= 1


def test_the_error_measure_counts_steps():
    found = np.array([1 + 2**-22, 2.0**-149, np.inf, -0.0, np.nan, np.nan], np.float32)
    true = np.array([1, 0, 1e300, 0, np.nan, 1])
    assert accuracy.ulp_errors(found, true).tolist() == [2, 1, 0, np.inf, 0, np.inf]
