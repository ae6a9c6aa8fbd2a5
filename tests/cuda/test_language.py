"""Kernels mean on a GPU what they mean in Python: edge values, the math functions, and random programs."""

import random

import numpy as np
import pytest

import kscript as ks
from codegen.test_operators import _FORMULAS, edge_values
from cuda.random_mappings import random_mapping
from kscript.ir.dtypes import DTYPES
from kscript.ir.intrinsics import MATH
from kscript.ir.scalars import convert
from language.support import parse
from math_accuracy import reference, ulp_errors
from random_kernels import random_kernel


def evaluate(formulas, x, y, target):
    """All of them in one loop, each into an array of its own type."""
    made = "".join(f"    r{n} = np.empty(N, '{dtype}')\n" for n, dtype in enumerate(formulas.values()))
    computed = "".join(f"        r{n}[i] = {formula}\n" for n, formula in enumerate(formulas))
    kernel = parse(
        f"def f(xs: ks.Buffer(N, '{x.dtype}'), ys: ks.Buffer(N, '{x.dtype}')):\n{made}"
        f"    for i in ks.parallel(N):\n        x, y = xs[i], ys[i]\n{computed}"
        f"    return {', '.join(f'r{n}' for n in range(len(formulas)))}"
    )
    return dict(zip(formulas, ks.Schedule(kernel).build(target)(x, y), strict=True))


def check_operators(dtype, target):
    x, y = (each.ravel() for each in np.meshgrid(*[edge_values(dtype)] * 2))
    with np.errstate(all="ignore"):
        expected = {formula: eval(formula, {"np": np, "x": x, "y": y}) for formula in _FORMULAS[dtype.kind]}
    for name, other in DTYPES.items():
        expected[f"ks.cast(x, {name!r})"] = np.array([convert(value, other) for value in x], other.numpy)
    types = {
        formula: each.dtype if "cast" in formula or each.dtype == bool else x.dtype
        for formula, each in expected.items()
    }
    for formula, found in evaluate(types, x, y, target).items():
        wanted = expected[formula].astype(found.dtype)
        if wanted.dtype.kind in "fV":
            found, wanted = found.astype(np.float64), wanted.astype(np.float64)
            signed = ~np.isnan(wanted) & ("imum" not in formula)  # numpy's choice between 0 and -0 varies
            assert (np.signbit(found) == np.signbit(wanted))[signed].all(), formula
        np.testing.assert_array_equal(found, wanted, formula)


@pytest.mark.parametrize("name", DTYPES)
def test_operators_and_casts(name, target):
    check_operators(DTYPES[name], target)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_operators_and_casts_on_the_oldest_gpu(name):
    check_operators(DTYPES[name], ks.Target("cuda-sim", arch="sm_53"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_math_functions_are_within_4_ulp(dtype, target, rng):
    if dtype == "float64" and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("the reference needs a long double that is wider than float64")
    x = np.concatenate(
        [edge_values(DTYPES[dtype]), rng.standard_normal(400) * 10 ** rng.uniform(-3, 3, 400)], dtype=dtype
    )
    y = rng.permutation(x)
    arguments = {name: (x, y) if name in ("pow", "atan2") else (x,) for name in MATH}
    formulas = {f"ks.{name}({', '.join('xy'[: len(given)])})": dtype for name, given in arguments.items()}
    for (name, given), found in zip(arguments.items(), evaluate(formulas, x, y, target).values(), strict=True):
        assert ulp_errors(found, reference(name, *given)).max() <= 4, name


def test_a_product_and_a_sum_are_rounded_apart(target, rng):
    x, y = rng.standard_normal((2, 1000), np.float32)
    found = evaluate({"x * y + x": "float32", "(x + 1e8) - 1e8": "float32"}, x, y, target)
    np.testing.assert_array_equal(list(found.values()), [x * y + x, (x + 1e8) - 1e8])


@pytest.mark.parametrize("seed", range(1, 6))
def test_a_random_kernel_equals_py_func(seed, target):
    kernel = ks.parse(random_kernel(random.Random(seed), rich=seed % 3 > 0))
    ks.testing.check(kernel, target=target, max_examples=8, seed=seed)


@pytest.mark.parametrize("seed", range(100, 106))
def test_a_random_mapping_to_threads_keeps_the_result(seed, target):
    choices = random.Random(seed)
    sch = random_mapping(ks.parse(random_kernel(choices, rich=False)), choices)
    ks.testing.check(sch, target=target, max_examples=8, seed=seed)


def test_random_schedules_keep_the_result(target):
    kernel = ks.parse(random_kernel(random.Random(101), rich=False))
    assert ks.testing.check_schedules(kernel, target=target, max_examples=3, seed=0)["bind"]
